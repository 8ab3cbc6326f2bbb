-- Returns 1 if a job, running or waiting, would fail if this draining worker left now.
local offer = cjson.decode(ARGV[1])

-- Before the next heartbeat, or two workers that drain together would each count on the other.
call('HDEL', cell .. 'pool:' .. offer.pool, offer.worker)
for _, queue in ipairs(offer.queues) do
  if call('HEXISTS', cell .. 'offers:' .. queue, offer.worker) == 1 then
    call('HSET', cell .. 'offers:' .. queue, offer.worker, ARGV[1])
  end
end

for _, id in ipairs(call('SMEMBERS', cell .. 'held:' .. offer.worker)) do
  if get(id, 'claim').claim then
    local needs = needs_of(id)
    needs.context = length_of(id)
    if depends_on(offer, needs) then
      return 1
    end
  end
end
for class = 0, LOWEST_CLASS do
  for _, lane in ipairs(lanes_of(ready_index(offer.pool, class))) do
    if depends_on(offer, lane.needs) then
      return 1
    end
  end
end
return 0
