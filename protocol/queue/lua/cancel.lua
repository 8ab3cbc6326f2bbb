-- Ends a job, queued or running. Returns 1 if this owner has such a job, ended or not.
local id, owner, verdict = unpack(ARGV)
if get(id, 'owner').owner ~= owner then
  return 0
end
abort(id, verdict)
publish()
return 1
