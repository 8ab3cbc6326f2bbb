-- Finds the waiting jobs, and whose turn it is. Follows roster.lua in every script.

local LOWEST_CLASS = 2
local MOST_MOVES = 256 -- Jobs that one script sorts into lanes, so that it holds up no other.
local moves = 0

local function first_ready(pool, count)
  for class = 0, LOWEST_CLASS do
    local ids = call('ZRANGE', cell .. ready_index(pool, class), 0, count - 1)
    if ids[1] then
      return ids
    end
  end
  return {}
end

-- The queue of a pool's waiting jobs, if it has any.
local function queue_of(pool)
  local first = first_ready(pool, 1)[1]
  return first and get(first, 'queue').queue
end

-- An index's lanes, from the one that has waited longest for its turn.
local function lanes_of(index)
  local lanes, listed = {}, call('ZRANGE', cell .. 'lanes:' .. index, 0, -1, 'WITHSCORES')
  for i = 1, #listed, 2 do
    local name, key = listed[i], lane_key(index, listed[i])
    local owner, format, images, context, refusers, adapter = unpack(cjson.decode(name))
    table.insert(lanes, { index = index, name = name, key = key, owner = owner,
      size = call('ZCARD', key), turn = tonumber(listed[i + 1]),
      needs = { format = format, images = images, context = context, refusers = refusers,
        adapter = adapter } })
  end
  return lanes
end

-- The same, after finding lanes for the jobs that an earlier release has put in the index alone.
local function complete_lanes(index)
  local lanes, keys = lanes_of(index), { cell .. index, kept_key(index) }
  local unsorted = call('ZCARD', keys[1])
  unsorted = unsorted > 0 and unsorted - call('ZCARD', keys[2]) or 0
  for i, lane in ipairs(lanes) do
    keys[i + 2], unsorted = lane.key, unsorted - lane.size
  end
  if unsorted <= 0 then
    return lanes
  end
  for _, id in ipairs(call('ZDIFF', #keys, unpack(keys))) do
    if moves >= MOST_MOVES then
      break
    end
    moves = moves + 1
    call('ZREM', cell .. index, id)
    if get(id, 'state').state then
      enlist(id)
    end
  end
  return lanes_of(index)
end

local function undelivered(stream)
  local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, 'any', 'COUNT', 1, 'STREAMS', stream, '>')
  if read and read.err then
    call('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
    return undelivered(stream)
  end
  return read and read[1] and read[1][2][1]
end

-- A stream gives its entries only in order, so all go into lanes before any is chosen.
local function sort_new_jobs(queue)
  local MOST_BYTES = 2 ^ 22
  local stream, bytes = cell .. 'queue:' .. queue, 0
  while moves < MOST_MOVES do
    local entry = undelivered(stream)
    if not entry then
      return
    end
    local id = entry[2][2]
    local job = get(id, 'entry', 'size')
    if job.entry == entry[1] then
      enlist(id)
      bytes = bytes + job.size
    else -- Not written by `enqueue`, so nobody waits for it.
      call('XACK', stream, GROUP, entry[1])
      call('XDEL', stream, entry[1])
    end
    moves = bytes > MOST_BYTES and MOST_MOVES or moves + 1
  end
end

-- The job at this place in a lane. An earlier release takes jobs from the index alone.
local function job_at(lane, place)
  repeat
    local id = call('ZRANGE', lane.key, place, place)[1]
    if not id or call('ZSCORE', cell .. lane.index, id) then
      return id
    end
    moves = moves + 1
    leave_lane(id, lane.index, lane.name)
  until moves >= MOST_MOVES
end

-- Sends all of an owner's lanes to the back.
local function end_turn(owner, lanes)
  local turn = wall_micros()
  for _, lane in ipairs(lanes) do -- Valkey's clock stands still within a script.
    turn = math.max(turn, lane.turn + 1)
  end
  for _, lane in ipairs(lanes) do
    if lane.owner == owner then
      lane.turn = turn
      call('ZADD', cell .. 'lanes:' .. lane.index, 'XX', turn, lane.name)
    end
  end
end
