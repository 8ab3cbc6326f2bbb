-- Renews a worker's lease and offer, and the leases of its claims, given as pairs of id and token.
-- Returns the largest context among its model's workers, for each claim 1 if it still holds, and 1
-- if this worker is to run sweep.lua.
local offer = cjson.decode(ARGV[1])
local worker, lease, slots, report = offer.worker, unpack(ARGV, 2, 4)
local SWEEP_EVERY = 250 -- Milliseconds.

local function is_sweep_due()
  if now() < (call('HGET', cell .. 'clock', 'swept') or -SWEEP_EVERY) + SWEEP_EVERY then
    return lease == '0' or call('ZCOUNT', cell .. 'due', '-inf', now()) > 0
  end
  call('HSET', cell .. 'clock', 'swept', now())
  return true
end

call('ZADD', cell .. 'workers', now() + lease, worker)
call('ZADD', LEASES, now() + lease, worker)
call('SET', cell .. 'worker:' .. worker, report, 'PX', lease + 1)
roster.enrol(offer, tonumber(slots))
if offer.text_pool ~= offer.pool then -- For sweep.lua, since release 63162d4 lists no pools.
  call('ZADD', cell .. 'pools', 'NX', now(), offer.text_pool)
end
local held = {}
for i = 5, #ARGV, 2 do
  local still = holds(ARGV[i], ARGV[i + 1])
  if still then
    call('ZADD', cell .. 'due', now() + lease, ARGV[i])
  end
  table.insert(held, still and 1 or 0)
end
return { largest_context(offer.queues[1], NO_NEEDS), held, is_sweep_due() and 1 or 0 }
