-- Leaves a job that a worker cannot continue to the others, or ends it if none is left to try.
local offer, id, token, final_record = cjson.decode(ARGV[1]), unpack(ARGV, 2)

if holds(id, token) then
  local needs = needs_of(id)
  needs.context, needs.refusers = length_of(id), needs.refusers .. ' ' .. offer.worker
  local _, refusers = needs.refusers:gsub(' ', '')
  if refusers < MOST_REFUSERS and has_heir(offer, needs) then
    set(id, 'refusers', needs.refusers)
    requeue(id)
  else
    abort(id, final_record, 'failed')
    publish()
  end
end
return 1
