-- Adds a worker's own counters, given as pairs of field and value, to its model's totals.
-- The values run from the worker's start, and only their growth is added, so a repeat adds nothing.
local queue, counted = ARGV[1], cell .. 'counted:' .. ARGV[2]
local before, stored = {}, call('HGETALL', counted)
for i = 1, #stored, 2 do
  before[stored[i]] = stored[i + 1]
end
for i = 3, #ARGV, 2 do
  local growth = ARGV[i + 1] - (before[ARGV[i]] or 0)
  if growth > 0 then
    call('HSET', counted, ARGV[i], ARGV[i + 1])
    tally(queue, ARGV[i], growth)
  end
end
call('EXPIRE', counted, TOTALS_LIFETIME)
call('EXPIRE', totals_key(queue), TOTALS_LIFETIME)
return 1
