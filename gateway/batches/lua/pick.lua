-- Lists a model's next lines, as many as its queue has room for. Batches take turns.
-- Lines to step over follow the fixed arguments, as pairs of batch and key.
local model, queue, window, max_jobs, max_bytes = unpack(ARGV, 1, 5)
local COUNT, BYTES = 256, 2 ^ 20
local tag = model_tag(model)
local turns = cell .. 'turns:' .. tag

local queued = call('XLEN', cell .. 'queue:' .. queue)
local fed = call('SCARD', cell .. 'open:batch:' .. queue)
local room = math.min(COUNT, window - fed, max_jobs - queued)
local bytes = math.min(BYTES, max_bytes - (call('HGET', cell .. 'bytes', queue) or 0))
if room <= 0 or bytes <= 0 then
  return {}
end

local busy, busy_count = {}, {}
for i = 6, #ARGV, 2 do
  busy[ARGV[i] .. ' ' .. ARGV[i + 1]], busy_count[ARGV[i]] = true, (busy_count[ARGV[i]] or 0) + 1
end

local rows, batches = {}, call('ZRANGE', turns, 0, room - 1)
for index, id in ipairs(batches) do
  local batch, keys = read(batch_key(id), 'owner', 'halt'), {}
  local share = math.ceil((room - #rows) / (#batches - index + 1))
  if not batch.halt then
    keys = call('ZRANGE', cell .. 'waiting:' .. id, '[' .. tag, '(' .. tag .. 'g', 'BYLEX',
      'LIMIT', 0, share + (busy_count[id] or 0))
  end
  if #keys == 0 then
    call('ZREM', turns, id)
  else
    call('ZADD', turns, wall_micros(), id)
  end
  for _, key in ipairs(keys) do
    if share > 0 and not busy[id .. ' ' .. key] then
      local line = call('HGET', cell .. 'lines:' .. id, key) or ''
      rows[#rows + 1], bytes, share = { id, key, line, batch.owner }, bytes - #line, share - 1
      if bytes <= 0 then
        return rows
      end
    end
  end
end
if call('EXISTS', turns) == 0 then
  call('ZREM', cell .. 'wanted', model)
end
return rows
