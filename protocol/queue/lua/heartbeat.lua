-- Renews a worker's lease and those of its claims, given as pairs of id and token.
-- Returns 1 for each claim that still holds, else 0.
local worker, lease, pool, slots, report = unpack(ARGV, 1, 5)
local members = cell .. 'pool:' .. pool

call('ZADD', cell .. 'workers', now() + lease, worker)
call('SET', cell .. 'worker:' .. worker, report, 'PX', lease + 1)
if slots == '0' then
  call('HDEL', members, worker)
else
  call('HSET', members, worker, slots)
  call('EXPIRE', members, 60)
end
local held = {}
for i = 6, #ARGV, 2 do
  local still = holds(ARGV[i], ARGV[i + 1])
  if still then
    call('ZADD', cell .. 'due', now() + lease, ARGV[i])
  end
  table.insert(held, still and 1 or 0)
end
return held
