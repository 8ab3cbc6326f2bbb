-- Takes one job to prepare, from any of the queues that follow the fixed arguments.
local worker, token, lease, newest_format = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local has_vision = ARGV[5] == '1'
local SCAN, VISION_LIFETIME = 256, 30000

-- A worker without vision can only refuse images, so it leaves them while another may come.
local function is_for_me(job, queue)
  return tonumber(job.format) <= newest_format
    and (not job.pictures or has_vision or call('EXISTS', cell .. 'vision:' .. queue) == 0)
end

local function undelivered(stream)
  local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, 'any', 'COUNT', 1, 'STREAMS', stream, '>')
  if read and read.err then
    call('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
    return undelivered(stream)
  end
  return read and read[1] and read[1][2][1]
end

local function oldest(index, queue)
  for _, id in ipairs(call('ZRANGE', index, 0, SCAN - 1)) do
    local job = get(id, 'format', 'pictures')
    if not job.format or is_for_me(job, queue) then
      call('ZREM', index, id)
      if job.format then
        return id
      end
    end
  end
end

local function next_in_stream(queue)
  local stream = cell .. 'queue:' .. queue
  for _ = 1, SCAN do
    local entry = undelivered(stream)
    if not entry then
      return nil
    end
    local id = entry[2][2]
    local job = get(id, 'entry', 'format', 'pictures', 'batch', 'arrival')
    if job.entry ~= entry[1] then -- Not written by `submit`, so nobody waits for it.
      call('XACK', stream, GROUP, entry[1])
      call('XDEL', stream, entry[1])
    elseif job.batch then -- No other job waits while a window of these is prepared.
      call('ZADD', cell .. 'deferred:' .. queue, job.arrival, id)
    elseif not is_for_me(job, queue) then
      requeue(id)
    else
      return id
    end
  end
end

for i = 6, has_vision and #ARGV or 0 do
  call('SET', cell .. 'vision:' .. ARGV[i], '', 'PX', VISION_LIFETIME)
end
for i = 6, #ARGV do
  local queue = ARGV[i]
  local id = oldest(cell .. 'returned:' .. queue, queue)
    or next_in_stream(queue)
    or oldest(cell .. 'deferred:' .. queue, queue)
  if id then
    grant(id, 'preparing', worker, token, lease)
    return { id, get(id, 'batch').batch or '', get(id, 'trace').trace or '', stored_job(id) }
  end
end
return nil
