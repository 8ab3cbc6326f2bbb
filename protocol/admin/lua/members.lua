#!lua flags=no-writes
-- Who is there: the time, each worker's and gateway's report, and the names of models.
local WANTED = 64
local wall = wall_micros()

local function reported(kind, ids)
  local rows = {}
  for i, id in ipairs(ids) do
    rows[i] = { id, call('GET', cell .. kind .. ':' .. id) }
  end
  return rows
end

-- Once every process has gone, nothing winds the clock, and so no lease would ever end.
local clock = call('HMGET', cell .. 'clock', 'wall', 'now')
local reading = clock[1] and clock[2] + math.floor(wall / 1000) - clock[1] or 0

return {
  wall,
  reported('worker', call('ZRANGE', cell .. 'workers', 0, -1)),
  reported('gateway', call('ZRANGE', cell .. 'gateways', reading, '+inf', 'BYSCORE')),
  call('HVALS', cell .. 'models'),
  call('HGETALL', cell .. 'bytes'),
  call('ZRANGE', cell .. 'wanted', 0, WANTED - 1),
}
