-- Ends a job, queued or running. Returns 1 if this owner has such a job, ended or not.
local id, owner, final_record = unpack(ARGV)
if get(id, 'owner').owner ~= owner then
  return 0
end
abort(id, final_record)
publish()
return 1
