#!lua flags=no-writes
-- What a shard adds to the counts that bound a queue: its jobs, their bytes, and an owner's jobs.
local queue, owner = unpack(ARGV)
local bytes = tonumber(call('HGET', cell .. 'bytes', queue) or 0)
return { call('XLEN', cell .. 'queue:' .. queue), bytes, call('SCARD', cell .. 'open:' .. owner) }
