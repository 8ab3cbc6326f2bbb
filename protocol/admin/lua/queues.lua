#!lua flags=no-writes
-- Measures queues without walking them. Takes a JSON list: each queue, the names that batch lines
-- call it by, its workers, and the `first` that the last reading returned.
local SAMPLE, BATCHES = 128, 256
local BATCH_CLASS = 2
local queues = cjson.decode(ARGV[1])

-- Prepared jobs are indexed by pool. An earlier release lists no pools, so they are also learnt
-- from a sample of jobs. The jobs of a pool that it misses count as unprepared.
local pools = {}
local function learn_pools(ids)
  for _, id in ipairs(ids) do
    local job = get(id, 'queue', 'pool')
    if job.pool then
      pools[job.pool] = job.queue
    end
  end
end

for _, pool in ipairs(call('ZRANGE', cell .. 'pools', 0, -1)) do
  for class = 0, BATCH_CLASS do
    learn_pools(call('ZRANGE', cell .. ready_index(pool, class), 0, 0))
  end
end
learn_pools(call('ZRANDMEMBER', cell .. 'due', SAMPLE))
for _, queue in ipairs(queues) do
  for _, worker in ipairs(queue.workers) do
    learn_pools(call('SRANDMEMBER', cell .. 'held:' .. worker, 1))
  end
end

-- How many of a stream's entries workers have taken, and the id of the last one.
local function delivered(stream)
  for _, fields in ipairs(redis.pcall('XINFO', 'GROUPS', stream)) do
    if fields[2] == GROUP then
      return fields[6], fields[8]
    end
  end
  return 0, '0-0'
end

-- The entry and the id of the first job after `last`. Reading an entry copies its job.
local function first_after(stream, last, known)
  local after, entry, id = known:match('^(%S+) (%S+) (.+)$')
  local job = after == last and get(id, 'entry', 'state')
  if job and job.entry == entry and job.state == 'queued' then
    return entry, id
  end
  local found = call('XRANGE', stream, '(' .. last, '+', 'COUNT', 1)[1]
  if found then
    return found[1], found[2][2]
  end
end

local function backlog(names)
  local lines = 0
  for _, name in ipairs(names) do
    local tag = redis.sha1hex(name):sub(1, 12)
    for _, batch in ipairs(call('ZRANGE', cell .. 'turns:' .. tag, 0, BATCHES - 1)) do
      lines = lines + call('ZLEXCOUNT', cell .. 'waiting:' .. batch, '[' .. tag, '(' .. tag .. 'g')
    end
  end
  return lines
end

local function measure(queue)
  local stream = cell .. 'queue:' .. queue.key
  local oldest, oldest_online = false, false
  local function note(arrival, is_batch)
    oldest = math.min(oldest or arrival, arrival)
    if not is_batch then
      oldest_online = math.min(oldest_online or arrival, arrival)
    end
  end
  local function count(index, is_batch)
    local first = call('ZRANGE', cell .. index, 0, 0, 'WITHSCORES')
    if first[1] then
      note(tonumber(first[2]), is_batch or get(first[1], 'batch').batch)
    end
    return call('ZCARD', cell .. index)
  end

  local classes = { 0, 0, count('deferred:' .. queue.key, true) }
  local needs = {} -- Each row is a pool, the least context that will do, and a count of jobs.
  for pool, key in pairs(pools) do
    for class = 0, key == queue.key and BATCH_CLASS or -1 do
      local ready = count(ready_index(pool, class), class == BATCH_CLASS)
      classes[class + 1] = classes[class + 1] + ready
      for _, lane in ipairs(lanes_of(ready_index(pool, class))) do
        if lane.needs.context > 0 then
          table.insert(needs, { pool, lane.needs.context, lane.size })
          ready = ready - lane.size
        end
      end
      table.insert(needs, { pool, 0, math.max(0, ready) })
    end
  end
  local prepared, returned = classes[1] + classes[2] + classes[3], count('returned:' .. queue.key)

  local unfinished, taken, last = call('XLEN', stream), delivered(stream)
  local first = ''
  if unfinished > taken then
    local entry, id = first_after(stream, last, queue.first)
    if entry then
      note(entry:match('%d+') * 1000, get(id, 'batch').batch)
      first = last .. ' ' .. entry .. ' ' .. id
    end
  end

  -- A job whose worker has died is not running, though its lease has yet to end.
  local held = 0
  for _, worker in ipairs(queue.workers) do
    held = held + call('SCARD', cell .. 'held:' .. worker)
  end
  local running = math.max(0, math.min(held, taken - prepared - returned))
  classes[4] = math.max(0, unfinished - prepared - running)
  return { classes, running, oldest, oldest_online, backlog(queue.names), needs, first }
end

local rows = {}
for i, queue in ipairs(queues) do
  rows[i] = measure(queue)
end
return rows
