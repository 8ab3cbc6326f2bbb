-- Ends a detached job, and drops what it said. Its id stays taken, so a repeat cannot run it again.
-- Returns 1 if this owner has such a job.
local id, owner, final_record = unpack(ARGV)
if get(id, 'owner').owner == owner then
  abort(id, final_record)
  set(id, 'settled', 1)
  call('HDEL', cell .. 'job:' .. id, 'view')
  call('UNLINK', cell .. 'log:' .. id)
  accounts.hold_job(id)
  publish()
  return 1
end
