-- Fixes the shard of an idempotency key's job, unless that is fixed already. Returns its number.
local id, shard, grace = unpack(ARGV)
if call('EXISTS', cell .. 'job:' .. id) == 1 then -- It may date from before the cluster.
  return 0
end
call('HSETNX', cell .. 'pins:1', id, shard)
call('ZADD', cell .. 'pins:1:due', 'GT', wall_millis() + grace, id)
return tonumber(call('HGET', cell .. 'pins:1', id))
