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

-- A lane says nothing of a smaller worker that came after its jobs were prepared.
local function hides_long_jobs(lane)
  local whole = setmetatable({ context = offer.context }, { __index = lane.needs })
  if not depends_on(offer, whole) then
    return false
  end
  for _, id in ipairs(call('ZRANGE', lane.key, 0, -1)) do
    whole.context = length_of(id)
    if depends_on(offer, whole) and call('ZSCORE', cell .. lane.index, id) then
      set(id, 'context', whole.context)
      enlist(id)
      return true
    end
  end
  return false
end

for class = 0, LOWEST_CLASS do
  for _, lane in ipairs(lanes_of(ready_index(offer.pool, class))) do
    if depends_on(offer, lane.needs) or hides_long_jobs(lane) then
      return 1
    end
  end
end
return 0
