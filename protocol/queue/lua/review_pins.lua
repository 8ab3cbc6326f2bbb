-- Takes verdicts on pins: an id, its deadline, and the milliseconds to keep it for, or 0.
-- Returns a deadline, and the pins that are due for a verdict before it, each an id and a shard.
local pins, due = cell .. 'pins:1', cell .. 'pins:1:due'
local BATCH, TIME_TO_JUDGE = 256, 30000
for i = 1, #ARGV, 3 do
  local id, deadline, keep = ARGV[i], tonumber(ARGV[i + 1]), tonumber(ARGV[i + 2])
  -- A repeat moves the deadline, and its job may have been queued since the verdict.
  if tonumber(call('ZSCORE', due, id)) == deadline then
    if keep > 0 then
      call('ZADD', due, wall_millis() + keep, id)
    else
      call('ZREM', due, id)
      call('HDEL', pins, id)
    end
  end
end
local deadline, rows = wall_millis() + TIME_TO_JUDGE, {}
for i, id in ipairs(call('ZRANGE', due, 0, wall_millis(), 'BYSCORE', 'LIMIT', 0, BATCH)) do
  call('ZADD', due, deadline, id)
  rows[i] = { id, tonumber(call('HGET', pins, id)) }
end
return { deadline, rows }
