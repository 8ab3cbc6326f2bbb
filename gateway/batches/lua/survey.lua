-- Lists the next work, if there is any, for one gateway at a time. The others get nothing.
-- The names of the models that are served follow the fixed arguments.
local gateway, lease, task_lease = ARGV[1], ARGV[2], ARGV[3]
local format, longest_line = tonumber(ARGV[4]), tonumber(ARGV[5])
local COUNT, BYTES, TASKS, UNSERVED = 256, 2 ^ 20, 16, 64
local READS, READERS, READERS_PAUSE = { validate = true, feed = true }, 2, 20

-- A lease that has more than its length left was given before Redis's clock went back, and is void.
local is_anothers = (call('GET', cell .. 'pump') or gateway) ~= gateway
  and call('PTTL', cell .. 'pump') <= tonumber(lease)
if is_anothers or tonumber(call('HGET', TOTALS, 'format') or 0) > format then
  return nil
end

-- Collects `describe(item)` within the budget of one call. It returns a row and its size.
local function collect(items, describe)
  local rows, bytes = {}, 0
  for _, item in ipairs(items) do
    local row, size = describe(item)
    rows[#rows + 1], bytes = row, bytes + size
    if bytes > BYTES then
      break
    end
  end
  return rows
end

local function arrivals()
  local rows, bytes, after = {}, 0, '-'
  while #rows < COUNT and bytes < BYTES do
    local entry = redis.pcall('XRANGE', cell .. 'inbox', after, '+', 'COUNT', 1)[1]
    if not entry then
      break
    end
    local fields = {}
    for i = 1, #entry[2], 2 do
      fields[entry[2][i]] = entry[2][i + 1]
    end
    local line = fields.line and fields.line:sub(1, longest_line + 1) or false
    rows[#rows + 1] = { entry[1], fields.batch or false, line, fields.cancel or false }
    bytes, after = bytes + #(line or '') + #(fields.batch or ''), '(' .. entry[1]
  end
  return rows
end

-- A log beyond the budget is left out for the gateway to fetch, and its job goes to the back.
local function endings()
  return collect(call('ZRANGE', cell .. 'ended', 0, COUNT - 1), function(id)
    local job = get(id, 'batch', 'line', 'custom_id', 'view')
    if not job.batch then
      call('ZREM', cell .. 'ended', id)
      return nil, 0
    end
    local batch = read(batch_key(job.batch), 'owner', 'halt')
    local is_large = log_length(id) > BYTES
    local log = not is_large and (call('GET', cell .. 'log:' .. id) or '')
    if is_large then
      call('ZADD', cell .. 'ended', now(), id)
    end
    return { id, job.batch, job.line, job.custom_id, job.view, log, batch.owner or INBOX,
      batch.halt }, #(log or '') + #job.view
  end)
end

local function leftovers()
  local id = call('SRANDMEMBER', cell .. 'halted')
  local keys = id and call('ZRANGE', cell .. 'waiting:' .. id, 0, COUNT - 1) or {}
  if id and #keys == 0 then
    call('SREM', cell .. 'halted', id)
  end
  return collect(keys, function(key)
    local line = call('HGET', cell .. 'lines:' .. id, key) or ''
    return { id, key, line, read(batch_key(id), 'halt').halt }, #line
  end)
end

-- Each model that has waiting lines, and for how long. No number of wrong names hides a right one.
local function demand()
  local models, rows = call('ZRANGE', cell .. 'wanted', 0, #ARGV + UNSERVED), {}
  for i = 6, #ARGV do
    models[#models + 1] = ARGV[i]
  end
  local listed = {}
  for _, model in ipairs(models) do
    local since = not listed[model] and call('ZSCORE', cell .. 'wanted', model)
    if since then
      rows[#rows + 1], listed[model] = { model, now() - since }, true
    end
  end
  return rows
end

-- Only so many of an owner's files are read at once, which leaves the tasks' slots to others.
local function may_read(id, owner)
  local reading = cell .. 'reading:' .. owner
  for _, other in ipairs(call('SMEMBERS', reading)) do
    if other == id or not READS[read(batch_key(other), 'stage').stage] then
      call('SREM', reading, other)
    end
  end
  return call('SCARD', reading) < READERS and call('SADD', reading, id)
end

-- Each is put off by a lease, so it falls due again unless its task makes progress.
local function tasks()
  local rows, time = {}, wall_millis()
  local leased = AGENDA .. ':leased' -- The batches whose time on the agenda is a lease.
  local function is_leased(stage)
    return READS[stage] or stage == 'finalise'
  end
  for _, id in ipairs(call('SMEMBERS', leased)) do
    if not is_leased(read(batch_key(id), 'stage').stage) then
      call('SREM', leased, id)
    elseif tonumber(call('ZSCORE', AGENDA, id) or 0) > time + task_lease then -- It is void.
      call('ZADD', AGENDA, time, id)
    end
  end
  for _, id in ipairs(call('ZRANGE', AGENDA, '-inf', time, 'BYSCORE', 'LIMIT', 0, TASKS)) do
    local stage, owner = unpack(call('HMGET', batch_key(id), 'stage', 'owner'))
    if is_leased(stage) then
      call('SADD', leased, id)
    end
    if READS[stage] and not may_read(id, owner) then
      call('ZADD', AGENDA, time + READERS_PAUSE, id)
    else
      call('ZADD', AGENDA, time + task_lease, id)
      rows[#rows + 1] = { id, stage, stage and call('HINCRBY', batch_key(id), 'attempt', 1) or 0 }
    end
  end
  return rows
end

local work = { arrivals(), endings(), leftovers(), demand(), tasks() }
for _, rows in ipairs(work) do
  if #rows > 0 then
    call('SET', cell .. 'pump', gateway, 'PX', lease)
    return work
  end
end
return nil
