-- Precedes the scripts of stored responses.

-- Notes that a job's log no longer has to stand in for its response, if the job is in this shard.
local function settle(id, log_retention)
  local job = cell .. 'job:' .. id
  if call('EXISTS', job) == 1 then
    call('HSET', job, 'settled', 1)
    call('PEXPIRE', job, log_retention, 'LT')
    call('PEXPIRE', cell .. 'log:' .. id, log_retention, 'LT')
    accounts.expires(job)
  end
end
