-- Ends a detached job, and drops what it said. Its id stays taken, so a repeat cannot run it again.
local id, owner, verdict = unpack(ARGV)
if get(id, 'owner').owner == owner then
  abort(id, verdict)
  set(id, 'settled', 1)
  call('HDEL', cell .. 'job:' .. id, 'view')
  call('UNLINK', cell .. 'log:' .. id)
  publish()
end
