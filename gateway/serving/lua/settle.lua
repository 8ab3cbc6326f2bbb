-- Follows keep.lua for a job of another shard. Returns 1 if its response has been deleted meanwhile.
local id, log_retention = unpack(ARGV)
local job = get(id, 'state', 'view')
settle(id, log_retention)
return job.state and not job.view and 1 or 0
