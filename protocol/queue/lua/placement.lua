-- Who may take a job, and who is told of it. Follows lanes.lua in every script.
-- A job has needs (`needs_of`), a worker makes an offer (protocol/queue/consumer.py), and `meets`
-- is the one rule between them. A prepared job also stays within its pool.

local NO_NEEDS = { format = 0, images = false, context = 0, refusers = '' }
local MOST_REFUSERS = 3 -- Workers that try to continue a job before it fails.

local function has_adapter(offer, adapter)
  return not adapter or (offer.adapters or {})[adapter] == true
end

local function meets(offer, needs)
  return offer.format >= needs.format and offer.context >= needs.context
    and has_adapter(offer, needs.adapter)
    and (offer.vision or not needs.images) and not needs.refusers:find(offer.worker, 1, true)
end

local known_offers = {}

-- Offers that stand for all of a model's live workers, here and in other shards: of each kind, the
-- largest that is left whichever have refused a job, and whichever is asking.
local function offers_of(queue)
  if not known_offers[queue] then
    known_offers[queue] = {}
    for _, list in ipairs({ 'queue', 'elsewhere' }) do
      for _, kind in ipairs(roster.kinds_of(list, queue)) do
        for _, offer in ipairs(roster.largest_of(kind, MOST_REFUSERS + 1)) do
          offer.is_elsewhere = list == 'elsewhere'
          table.insert(known_offers[queue], offer)
        end
      end
    end
  end
  return known_offers[queue]
end

-- Whether a worker that takes new jobs has this adapter.
local function is_offered(queue, adapter)
  for _, offer in ipairs(offers_of(queue)) do
    if not offer.draining and has_adapter(offer, adapter) then
      return true
    end
  end
  return false
end

-- Workers without vision leave a job with images alone while one with vision may come for it.
local function note_vision(offer, queue)
  if offer.vision then
    call('SET', cell .. 'vision:' .. queue, '', 'EX', 30)
  end
end

-- Among the workers that take new jobs, and that meet these needs in all else.
local function largest_context(queue, needs)
  local rest, largest = setmetatable({ context = 0 }, { __index = needs }), 0
  for _, offer in ipairs(offers_of(queue)) do
    if not offer.draining and meets(offer, rest) then
      largest = math.max(largest, offer.context)
    end
  end
  return largest
end

local function length_of(id)
  local job = get(id, 'true_length', 'length')
  return tonumber(job.true_length or job.length or 0)
end

-- Whether the worker that makes this offer could leave a job to another, and whether there is any.
local function has_heir(own, needs)
  local has_others = false
  for _, offer in ipairs(offers_of(own.queues[1])) do
    if offer.worker ~= own.worker and not offer.draining then
      if offer.pool == own.pool and meets(offer, needs) then
        return true, true
      end
      has_others = true
    end
  end
  return false, has_others
end

-- A worker that drains still runs a job that would fail without it. A model's only worker does
-- not: its successor may be waiting for its device.
local function depends_on(own, needs)
  local is_provided_for, has_others = has_heir(own, needs)
  return has_others and not is_provided_for and meets(own, needs)
end

-- For a prepared job that any worker may take. Its folder's workers go first: see claim.lua.
local function wake_claimers(id)
  local job, needs, length = get(id, 'pool', 'folder'), needs_of(id), length_of(id)
  for _, kind in ipairs(roster.kinds_of('pool', job.pool)) do
    if (kind.slots > 0 or kind.draining) and has_adapter(kind, needs.adapter) then
      for _, offer in ipairs(roster.least_busy(kind, length)) do
        roster.wake(offer.worker, 'prepared')
      end
      for _, offer in ipairs(job.folder and roster.least_busy(kind, length, job.folder) or {}) do
        roster.wake(offer.worker, 'prepared')
      end
      -- The least busy would be the same for all of a dead worker's jobs.
      for _, worker in ipairs(roster.sample(kind.id, length, 1)) do
        roster.wake(worker, 'prepared')
      end
    end
  end
  roster.wake_strangers('ready:' .. job.pool)
end

-- Takes a job from its holder, and lets it wait for the next one until its queue timeout.
local function withdraw(id)
  local job = get(id, 'pool', 'timeout')
  assign(id, nil)
  if call('HDEL', cell .. 'job:' .. id, 'claim') == 1 then
    local lease_end = tonumber(call('ZSCORE', cell .. 'due', id) or 0)
    note_stage(id, lease_end <= now() and 'expired' or 'waiting')
  end
  call('ZADD', cell .. 'due', now() + job.timeout, id)
  if job.pool then
    set(id, 'state', 'ready', 'since', now())
  else
    set(id, 'state', 'queued')
  end
end

local function advertise(id)
  local job = get(id, 'queue', 'pool', 'context')
  enlist(id)
  if job.pool then
    wake_claimers(id)
  else
    roster.wake_takers(job.queue, 1, tonumber(job.context))
  end
end

local function requeue(id)
  withdraw(id)
  advertise(id)
end

-- A job that only one worker may take yet is kept: it is in its index, but in no lane until that
-- worker looks or its patience ends. So no claim has to step over all that is meant for others.
local function keep(id, worker, patience)
  local job = get(id, 'pool', 'class', 'place', 'arrival')
  local index = ready_index(job.pool, job.class)
  assign(id, worker)
  set(id, 'patience', patience)
  if not roster.member(worker) then -- A stranger would take the job, and leave it listed as kept.
    return advertise(id)
  end
  call('ZADD', cell .. 'pools', 'NX', now(), job.pool)
  call('ZADD', cell .. index, job.place or job.arrival, id)
  call('ZADD', kept_key(index), now() + patience, id)
  call('RPUSH', kept_for(worker), id)
  call('EXPIRE', kept_for(worker), 10)
  roster.wake(worker, 'prepared')
  roster.wake_strangers('ready:' .. job.pool)
end

-- Whether the job was kept, and still waits. An earlier release takes jobs from the index alone.
local function stop_keeping(index, id)
  return call('ZREM', kept_key(index), id) == 1 and call('ZSCORE', cell .. index, id)
    and get(id, 'state').state
end

-- Opens to all workers the jobs whose patience has ended.
local function open_kept(index)
  local ids = call('ZRANGE', kept_key(index), 0, now(), 'BYSCORE', 'LIMIT', 0, MOST_MOVES)
  for _, id in ipairs(ids) do
    if stop_keeping(index, id) then
      advertise(id)
    end
  end
end

-- While a pool has kept jobs, one worker claims often, so that their patience ends on time.
local function lookout_key(pool)
  return ROSTER .. 'lookout:' .. pool
end

local function lookout_of(pool)
  local worker, lease_end = (call('GET', lookout_key(pool)) or ''):match('(%S+) (%d+)')
  return worker and tonumber(lease_end) > now() and worker
end

local function appoint_lookout(pool, worker)
  local LEASE = 250 -- Milliseconds, in which a worker that is told of waiting jobs claims twice.
  call('SET', lookout_key(pool), string.format('%s %d', worker, now() + LEASE), 'EX', 10)
end
