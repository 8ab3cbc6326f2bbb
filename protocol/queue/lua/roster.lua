-- The live workers, indexed so that no script has to look at each. Follows common.lua.
--
-- Workers whose offers differ only in their context and their tiers are of one kind, and a script's
-- work grows with the kinds alone. A group is a kind, or those of a kind that share a folder. It
-- has its workers in order of their jobs, and of their contexts.
--
-- Release 63162d4 keeps none of this. Its workers are the strangers, and a heartbeat corrects the
-- count of jobs that its scripts have changed.

local ROSTER = cell .. 'roster:1:' -- The 1 is the version of these keys' contents.
local MEMBERS, LEASES = ROSTER .. 'members', ROSTER .. 'leases'
local LEASES_ELSEWHERE = LEASES .. ':elsewhere'
local ELSEWHERE = '~' -- Follows the id of another shard's worker, which may be a visitor here too.

function roster.member(worker)
  local stored = worker and call('HGET', MEMBERS, worker)
  return stored and cjson.decode(stored)
end

local function group_of(kind, folder)
  return folder and kind .. ':' .. folder or kind
end

local function groups_of(entry)
  return { entry.kind, entry.folder and group_of(entry.kind, entry.folder) }
end

function roster.jobs_of(worker)
  return call('SCARD', cell .. 'held:' .. worker)
end

function roster.recount(worker, entry)
  entry = entry or roster.member(worker)
  if entry then
    local jobs = roster.jobs_of(worker)
    for _, group in ipairs(groups_of(entry)) do
      call('ZADD', ROSTER .. 'jobs:' .. group, jobs, worker)
    end
  end
end

local function leave_groups(entry)
  for _, group in ipairs(groups_of(entry)) do
    call('ZREM', ROSTER .. 'jobs:' .. group, entry.worker)
    call('ZREM', ROSTER .. 'contexts:' .. group, entry.worker)
  end
  if call('EXISTS', ROSTER .. 'jobs:' .. entry.kind) == 0 then
    for _, list in ipairs(entry.lists) do
      call('HDEL', ROSTER .. list, entry.kind)
    end
  end
end

local function kind_of_offer(offer, slots, lists)
  local adapters = {}
  for adapter in pairs(offer.adapters) do
    table.insert(adapters, adapter)
  end
  table.sort(adapters)
  local kind = { pool = offer.pool, text_pool = offer.text_pool, format = offer.format,
    vision = offer.vision, adapters = offer.adapters, draining = offer.draining, slots = slots,
    visiting = offer.visiting or false, has_tiers = offer.tiers ~= nil }
  kind.id = redis.sha1hex(cjson.encode({ lists, kind.pool, kind.text_pool, kind.format, kind.vision,
    adapters, kind.draining, slots, kind.visiting, kind.has_tiers })):sub(1, 16)
  return kind
end

-- Stores an offer, and puts its kind in each of the `lists`.
local function store_offer(worker, offer, slots, lists)
  local kind, tiers = kind_of_offer(offer, slots, lists), offer.tiers
  local entry = { worker = worker, kind = kind.id, pool = offer.pool, context = offer.context,
    lists = lists, folder = tiers and tiers.folder ~= '' and tiers.folder or nil,
    host_stored = tiers and string.format('%.0f', tiers.host_stored) } -- cjson would round it.
  local before = roster.member(worker) or {}
  if before.kind ~= kind.id or before.folder ~= entry.folder or before.context ~= offer.context then
    if before.kind then
      leave_groups(before)
    end
    for _, list in ipairs(lists) do
      call('HSET', ROSTER .. list, kind.id, cjson.encode(kind))
    end
    for _, group in ipairs(groups_of(entry)) do
      call('ZADD', ROSTER .. 'contexts:' .. group, offer.context, worker)
    end
  end
  call('HSET', MEMBERS, worker, cjson.encode(entry))
  roster.recount(worker, entry)
end

local function lists_of(offer, stem)
  local lists = {}
  for i, queue in ipairs(offer.queues) do
    lists[i] = stem .. queue
  end
  return lists
end

-- Notes a worker's offer. New jobs are steered to it in proportion to its `slots`.
function roster.enrol(offer, slots)
  local pool = 'pool:' .. offer.pool
  store_offer(offer.worker, offer, slots, { pool, unpack(lists_of(offer, 'queue:')) })
  if slots == 0 then
    call('HDEL', cell .. pool, offer.worker)
  else
    call('HSET', cell .. pool, offer.worker, slots)
    call('EXPIRE', cell .. pool, 60)
  end
end

-- Notes the offer of another shard's worker, which would come for a job that needs it.
function roster.enrol_elsewhere(offer)
  store_offer(offer.worker .. ELSEWHERE, offer, 0, lists_of(offer, 'elsewhere:'))
end

-- The jobs that have been kept for a worker since its last claim: see placement.lua.
local function kept_for(worker)
  return ROSTER .. 'kept:' .. worker
end

local function end_keeping_for(worker)
  for _, id in ipairs(call('LRANGE', kept_for(worker), 0, -1)) do
    local job = get(id, 'pool', 'class')
    if job.pool then
      call('ZADD', kept_key(ready_index(job.pool, job.class)), 'XX', 0, id)
    end
  end
  call('DEL', kept_for(worker))
end

local is_roster_current = false

function roster.drop_dead_workers()
  for _, leases in ipairs(is_roster_current and {} or { LEASES, LEASES_ELSEWHERE }) do
    for _, worker in ipairs(call('ZRANGE', leases, '-inf', now(), 'BYSCORE')) do
      local entry = roster.member(worker)
      leave_groups(entry)
      end_keeping_for(worker)
      call('HDEL', cell .. 'pool:' .. entry.pool, worker)
      call('HDEL', MEMBERS, worker)
      call('ZREM', leases, worker)
    end
  end
  is_roster_current = true
end

local known_kinds = {}

-- The kinds of live workers of a 'pool', of a 'queue', or of a queue 'elsewhere'.
function roster.kinds_of(list, name)
  local key = ROSTER .. list .. ':' .. name
  if not known_kinds[key] then
    roster.drop_dead_workers()
    known_kinds[key] = call('HVALS', key)
    for i, stored in ipairs(known_kinds[key]) do
      known_kinds[key][i] = cjson.decode(stored)
    end
  end
  return known_kinds[key]
end

function roster.size_of(kind)
  return call('ZCARD', ROSTER .. 'jobs:' .. kind.id)
end

-- The offer of a worker of these kinds, with its `folder` and its `host_stored`.
function roster.offer_of(worker, kinds)
  local entry = roster.member(worker)
  for _, kind in ipairs(entry and kinds or {}) do
    if kind.id == entry.kind then
      return setmetatable(entry, { __index = kind })
    end
  end
end

-- The offers of a group's workers with the largest contexts, largest first.
function roster.largest_of(kind, count, folder)
  local key, offers = ROSTER .. 'contexts:' .. group_of(kind.id, folder), {}
  local listed = call('ZRANGE', key, 0, count - 1, 'REV', 'WITHSCORES')
  for i = 1, #listed, 2 do
    local offer = { worker = listed[i]:gsub(ELSEWHERE, ''), context = tonumber(listed[i + 1]) }
    table.insert(offers, setmetatable(offer, { __index = kind }))
  end
  return offers
end

-- The largest context of a kind that is too small for this length.
function roster.context_below(kind, length)
  local key = ROSTER .. 'contexts:' .. kind.id
  local found = call('ZRANGE', key, '(' .. length, 0, 'BYSCORE', 'REV', 'LIMIT', 0, 1, 'WITHSCORES')
  return tonumber(found[2])
end

-- Up to `count` of a group's workers with at least this context, at random.
function roster.sample(group, context, count)
  local key = ROSTER .. 'contexts:' .. group
  local fit = call('ZCOUNT', key, context, '+inf')
  if fit == 0 then
    return {}
  end
  local first = math.max(0, math.min(math.random(1 - count, fit - 1), fit - count))
  return call('ZRANGE', key, first, math.min(first + count, fit) - 1, 'REV')
end

-- The offers, each with its `jobs`, among which to look for a group's least busy worker with this
-- context: the two least busy of all, and a sample of the others if either is too small.
function roster.least_busy(kind, context, folder)
  local SAMPLE = 8
  local group, offers, is_enough = group_of(kind.id, folder), {}, true
  local function consider(workers)
    for _, worker in ipairs(workers) do
      local offer = roster.offer_of(worker, { kind })
      if offer.context >= context then
        offer.jobs = roster.jobs_of(worker)
        table.insert(offers, offer)
      else
        is_enough = false
      end
    end
  end
  consider(call('ZRANGE', ROSTER .. 'jobs:' .. group, 0, 1))
  if not is_enough then
    consider(roster.sample(group, context, SAMPLE))
  end
  return offers
end

-- The slots of each stranger that takes a pool's new jobs. Only while it has any is the pool read.
function roster.strangers_in(pool)
  local key, enrolled, strangers = cell .. 'pool:' .. pool, 0, {}
  for _, kind in ipairs(roster.kinds_of('pool', pool)) do
    enrolled = enrolled + (kind.slots > 0 and roster.size_of(kind) or 0)
  end
  local listed = call('HLEN', key) == enrolled and {} or call('HGETALL', key)
  for i = 1, #listed, 2 do
    if call('HEXISTS', MEMBERS, listed[i]) == 0 then
      if is_alive(listed[i]) then
        strangers[listed[i]] = tonumber(listed[i + 1])
      else
        call('HDEL', key, listed[i])
      end
    end
  end
  return strangers
end

-- Waking ------------------------------------------------------------------------------------------

-- A job wakes a few workers. Should they be busy or gone, the others' polls find it, and the more
-- workers there are, the sooner.

local woken, has_strangers = {}, nil

local function signal_once(channel, message)
  if not woken[channel .. message] then
    woken[channel .. message] = true
    signal(channel, message)
  end
end

-- `reason` is 'queued' or 'prepared'.
function roster.wake(worker, reason)
  signal_once('wake:' .. worker, reason)
end

-- Strangers hear only the channels that wake every worker.
function roster.wake_strangers(channel)
  if has_strangers == nil then
    local live = '(' .. now()
    has_strangers = call('ZCOUNT', cell .. 'workers', live, '+inf')
      > call('ZCOUNT', LEASES, live, '+inf')
  end
  if has_strangers then
    signal_once(channel, '')
  end
end

-- For a number of `jobs` to prepare. A worker that lacks what one needs may have to refuse it, so
-- every kind has a look, through its largest if none has the `context`.
function roster.wake_takers(queue, jobs, context)
  for _, kind in ipairs(roster.kinds_of('queue', queue)) do
    if kind.slots > 0 then
      local least = context and math.min(context, roster.largest_of(kind, 1)[1].context) or 0
      for _, worker in ipairs(roster.sample(kind.id, least, jobs + 1)) do
        roster.wake(worker, 'queued')
      end
    end
  end
  roster.wake_strangers('queue:' .. queue)
end
