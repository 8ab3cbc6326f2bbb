-- Returns 1 if a job, running or waiting, would fail if this draining worker left now.
local offer = cjson.decode(ARGV[1])

-- Before the next heartbeat, or two workers that drain together would each count on the other.
if roster.member(offer.worker) then
  roster.enrol(offer, 0)
end
if roster.member(offer.worker .. ELSEWHERE) then
  roster.enrol_elsewhere(offer)
end

local function depends_on_it(id)
  local needs = needs_of(id)
  needs.context = length_of(id)
  return depends_on(offer, needs)
end

for _, id in ipairs(call('SMEMBERS', cell .. 'held:' .. offer.worker)) do
  if get(id, 'claim').claim and depends_on_it(id) then
    return 1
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
  for _, id in ipairs(call('ZRANGE', kept_key(ready_index(offer.pool, class)), 0, -1)) do
    if call('ZSCORE', cell .. ready_index(offer.pool, class), id) and depends_on_it(id) then
      return 1
    end
  end
  for _, lane in ipairs(lanes_of(ready_index(offer.pool, class))) do
    if depends_on(offer, lane.needs) or hides_long_jobs(lane) then
      return 1
    end
  end
end
return 0
