-- Takes one job to prepare, from the owner whose turn it is. Batch lines wait for all other jobs.
local offer, token, lease = cjson.decode(ARGV[1]), ARGV[2], ARGV[3]
local RUN_AGAIN = 1 -- The reply if it has only sorted some jobs into lanes.
local passed_over = {}
for i = 4, #ARGV do
  passed_over[ARGV[i]] = true
end

-- A need that no worker meets is dropped, so that the job gets its answer: a refusal, as a rule.
local function attainable(needs, queue)
  needs.images = needs.images and call('EXISTS', cell .. 'vision:' .. queue) == 1
  needs.adapter = needs.adapter and is_offered(queue, needs.adapter) and needs.adapter
  local largest = largest_context(queue, needs)
  needs.context = math.min(needs.context, largest)
  return needs, largest
end

local function take_from(index, queue)
  local lanes = complete_lanes(index)
  for _, lane in ipairs(lanes) do
    local needs, largest = attainable(lane.needs, queue)
    local id = not passed_over[lane.owner] and meets(offer, needs) and job_at(lane, 0)
    if id then
      delist(id)
      end_turn(lane.owner, lanes)
      grant(id, 'preparing', offer.worker, token, lease)
      local job = get(id, 'batch', 'trace')
      return { id, lane.owner, job.batch or '', job.trace or '', largest, stored_job(id) }
    end
  end
end

for _, queue in ipairs(offer.queues) do
  note_vision(offer, queue)
  sort_new_jobs(queue)
end
if moves >= MOST_MOVES then
  return RUN_AGAIN
end
for _, kind in ipairs({ 'returned:', 'deferred:' }) do
  for _, queue in ipairs(offer.queues) do
    local taken = take_from(kind .. queue, queue)
    if taken then
      return taken
    end
  end
end
return moves >= MOST_MOVES and RUN_AGAIN or nil
