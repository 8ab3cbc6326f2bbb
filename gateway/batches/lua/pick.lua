-- Lists a model's next lines, as many as its queue has room for. Keys take turns, and so
-- do each key's batches. Also lists the owners that it passed over, whose lines wait for room.
-- Lines to step over follow the fixed arguments, as pairs of batch and key.
local model, queue, window, max_jobs, max_bytes = unpack(ARGV, 1, 5)
local COUNT, BYTES, TURNS = 256, 2 ^ 20, 1024
local tag = model_tag(model)
local turns = cell .. 'turns:' .. tag

local queued = call('XLEN', cell .. 'queue:' .. queue)
local fed = call('SCARD', cell .. 'open:batch:' .. queue)
local room = math.min(COUNT, window - fed, max_jobs - queued)
local bytes = math.min(BYTES, max_bytes - (call('HGET', cell .. 'bytes', queue) or 0))
if room <= 0 or bytes <= 0 then
  return { {}, {} }
end

local busy, busy_count = {}, {}
for i = 6, #ARGV, 2 do
  busy[ARGV[i] .. ' ' .. ARGV[i + 1]], busy_count[ARGV[i]] = true, (busy_count[ARGV[i]] or 0) + 1
end

local is_paused, paused, batches = {}, {}, {}

local function batch_of(id)
  if not batches[id] then
    local batch = read(batch_key(id), 'owner', 'halt')
    local owner = batch.owner or INBOX
    if is_paused[owner] == nil then
      is_paused[owner] = accounts.is_paused(owner)
      paused[#paused + 1] = is_paused[owner] and owner or nil
    end
    batch.owner, batch.after, batch.busy = owner, '[' .. tag, busy_count[id] or 0
    batch.is_idle = batch.halt or not call('ZRANGE', cell .. 'waiting:' .. id, batch.after,
      '(' .. tag .. 'g', 'BYLEX', 'LIMIT', 0, 1)[1]
    batches[id] = batch
  end
  return batches[id]
end

local function next_line(id, batch)
  local keys = call('ZRANGE', cell .. 'waiting:' .. id, batch.after, '(' .. tag .. 'g', 'BYLEX',
    'LIMIT', 0, 1 + batch.busy)
  for _, key in ipairs(keys) do
    batch.after = '(' .. key
    if not busy[id .. ' ' .. key] then
      return key
    end
    batch.busy = batch.busy - 1
  end
end

-- A miss is a turn that gave no line. After a whole round of them, no batch has one to give.
local rows, misses = {}, 0
for _ = 1, TURNS do
  if #rows == room or bytes <= 0 or misses >= math.min(COUNT, call('ZCARD', turns)) then
    break
  end
  local id = call('ZRANGE', turns, 0, 0)[1]
  local batch = batch_of(id)
  if batch.is_idle then
    call('ZREM', turns, id)
  else
    take_turn(id, tag, batch.owner)
    local key = not is_paused[batch.owner] and next_line(id, batch)
    misses = key and 0 or misses + 1
    if key then
      local line = call('HGET', cell .. 'lines:' .. id, key) or ''
      rows[#rows + 1], bytes = { id, key, line, batch.owner }, bytes - #line
    end
  end
end
if call('EXISTS', turns) == 0 then
  call('DEL', cell .. 'turned:' .. tag)
  call('ZREM', cell .. 'wanted', model)
end
return { rows, paused }
