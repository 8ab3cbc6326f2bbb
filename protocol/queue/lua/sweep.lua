-- Acts on whatever is overdue. Gateways and workers all run this, so none has to stay alive.
local timed_out, stranded, replaced, poisoned, orphaned, probation = unpack(ARGV)
local BATCH, MAX_STRIKES, MAX_DEATHS = 256, 4, 12
local DEAD_LETTERS, DEAD_LETTER_LIFETIME = 1000, 7 * 24 * 3600 * 1000
local LONGEST_ABSENCE = 5000 -- Milliseconds without a worker, after which a pool counts as replaced.

local function overdue(key)
  return call('ZRANGE', cell .. key, '-inf', now(), 'BYSCORE', 'LIMIT', 0, BATCH)
end

-- A death counts against every job that the worker held; a drain or an outage of Redis is none.
-- A strike is a death with hardly any progress since the one before.
local function has_killed_too_many(id)
  local job, length = get(id, 'strikes', 'mark', 'deaths'), log_length(id)
  local strikes = job.mark and length < job.mark + probation and job.strikes + 1 or 1
  local deaths = (job.deaths or 0) + 1
  set(id, 'strikes', strikes, 'mark', length, 'deaths', deaths)
  -- Running alone is no shelter from a job that kills while it is prepared, so that one goes first.
  local allowed = length == 0 and MAX_STRIKES - 1 or MAX_STRIKES
  return strikes >= allowed or deaths >= MAX_DEATHS
end

local function dead_letter(id, job)
  local letters = cell .. 'dead'
  local record = get(id, 'deaths', 'letter')
  if not record.letter then -- An operator's retry has its letter already.
    if call('XLEN', letters) >= DEAD_LETTERS then
      call('UNLINK', cell .. 'album:' .. call('XRANGE', letters, '-', '+', 'COUNT', 1)[1][1])
    end
    local body, images = stored_job(id)
    local entry = call('XADD', letters, 'MAXLEN', DEAD_LETTERS, '*', 'id', id, 'format', job.format,
      'job', body, 'queue', job.queue, 'state', job.state, 'deaths', record.deaths)
    if images ~= '' then -- Apart, or each look at the letters would copy the images.
      call('SET', cell .. 'album:' .. entry, images, 'PX', DEAD_LETTER_LIFETIME)
    end
    call('XTRIM', letters, 'MINID', math.floor(wall_micros() / 1000) - DEAD_LETTER_LIFETIME)
    call('PEXPIRE', letters, DEAD_LETTER_LIFETIME)
  end
  abort(id, poisoned, 'dead_letter')
end

-- What no worker has may be restarting or scaled to zero, unless others serve its model.
local function is_gone(queue, has_it)
  local has_others = false
  for _, offer in ipairs(offers_of(queue)) do
    if has_it(offer) then
      return false
    end
    has_others = has_others or not offer.draining
  end
  return has_others
end

local function is_replaced(pool, queue)
  return not roster.kinds_of('pool', pool)[1] and not next(roster.strangers_in(pool))
    and is_gone(queue, function(offer) return offer.pool == pool end)
end

-- Workers with vision can continue the logs of those that lack nothing else.
local function successor_of(pool, queue)
  for _, offer in ipairs(offers_of(queue)) do
    if offer.text_pool == pool and not offer.draining then
      return offer.pool
    end
  end
end

local function hand_on(pool, successor)
  for _, id in ipairs(first_ready(pool, BATCH)) do
    delist(id)
    set(id, 'pool', successor)
    advertise(id)
  end
end

local function end_as_replaced(id)
  if get(id, 'batch').batch then
    abort(id, stranded, 'queue_timeout') -- The line gets another job, on the new weights.
  else
    abort(id, replaced, 'failed')
  end
end

local function review_adapters(pool, queue)
  for class = 0, LOWEST_CLASS do
    for _, lane in ipairs(lanes_of(ready_index(pool, class))) do
      if is_gone(queue, function(offer) return has_adapter(offer, lane.needs.adapter) end) then
        for _, id in ipairs(call('ZRANGE', lane.key, 0, BATCH - 1)) do
          local job = get(id, 'state', 'since')
          if job.state == 'ready' and now() - job.since > LONGEST_ABSENCE then
            end_as_replaced(id)
          end
        end
      end
    end
  end
end

-- A pool's score is when it was last known not to be replaced.
local function review(pool)
  for class = 0, LOWEST_CLASS do
    open_kept(ready_index(pool, class))
  end
  local queue = queue_of(pool)
  if not queue then
    call('ZREM', cell .. 'pools', pool)
  elseif not is_replaced(pool, queue) then
    call('ZADD', cell .. 'pools', now(), pool)
    review_adapters(pool, queue)
  elseif successor_of(pool, queue) then
    hand_on(pool, successor_of(pool, queue))
  elseif now() - call('ZSCORE', cell .. 'pools', pool) > LONGEST_ABSENCE then
    for _, id in ipairs(first_ready(pool, BATCH)) do
      end_as_replaced(id)
    end
  end
end

for _, id in ipairs(overdue('due')) do
  local job = get(id, 'state', 'worker', 'queue', 'format')
  if not job.state then
    call('ZREM', cell .. 'due', id)
  elseif job.state == 'queued' then
    abort(id, timed_out, 'queue_timeout')
  elseif job.state == 'ready' then
    abort(id, stranded, 'queue_timeout')
  elseif not is_alive(job.worker) and has_killed_too_many(id) then
    dead_letter(id, job)
  else
    requeue(id)
  end
end
call('ZREMRANGEBYSCORE', cell .. 'workers', '-inf', now())
roster.drop_dead_workers()
call('HSET', cell .. 'clock', 'swept', now())

for _, pool in ipairs(call('ZRANGE', cell .. 'pools', 0, -1)) do
  review(pool)
end

for _, gateway in ipairs(overdue('gateways')) do
  local ids = call('SPOP', cell .. 'tied:' .. gateway, BATCH)
  for _, id in ipairs(ids) do
    abort(id, orphaned, 'gateway_lost')
  end
  if #ids < BATCH then
    call('ZREM', cell .. 'gateways', gateway)
  end
end
accounts.audit(512)
publish()
