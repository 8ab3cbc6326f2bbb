-- Who may take a job, and whose turn it is. Follows roster.lua in every script.
-- A job has needs (`needs_of`), a worker makes an offer (protocol/queue/consumer.py), and `meets`
-- is the one rule between them. A prepared job also stays within its pool.

local LOWEST_CLASS = 2
local NO_NEEDS = { format = 0, images = false, context = 0, refusers = '' }
local MOST_REFUSERS = 3 -- Workers that try to continue a job before it fails.
local MOST_MOVES = 256 -- Jobs that one script sorts into lanes, so that it holds up no other.
local moves = 0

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

local function first_ready(pool, count)
  for class = 0, LOWEST_CLASS do
    local ids = call('ZRANGE', cell .. ready_index(pool, class), 0, count - 1)
    if ids[1] then
      return ids
    end
  end
  return {}
end

-- The queue of a pool's waiting jobs, if it has any.
local function queue_of(pool)
  local first = first_ready(pool, 1)[1]
  return first and get(first, 'queue').queue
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
  local job = get(id, 'pool', 'class', 'arrival')
  local index = ready_index(job.pool, job.class)
  assign(id, worker)
  set(id, 'patience', patience)
  if not roster.member(worker) then -- A stranger would take the job, and leave it listed as kept.
    return advertise(id)
  end
  call('ZADD', cell .. 'pools', 'NX', now(), job.pool)
  call('ZADD', cell .. index, job.arrival, id)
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

-- An index's lanes, from the one that has waited longest for its turn.
local function lanes_of(index)
  local lanes, listed = {}, call('ZRANGE', cell .. 'lanes:' .. index, 0, -1, 'WITHSCORES')
  for i = 1, #listed, 2 do
    local name, key = listed[i], lane_key(index, listed[i])
    local owner, format, images, context, refusers, adapter = unpack(cjson.decode(name))
    table.insert(lanes, { index = index, name = name, key = key, owner = owner,
      size = call('ZCARD', key), turn = tonumber(listed[i + 1]),
      needs = { format = format, images = images, context = context, refusers = refusers,
        adapter = adapter } })
  end
  return lanes
end

-- The same, after finding lanes for the jobs that an earlier release has put in the index alone.
local function complete_lanes(index)
  local lanes, keys = lanes_of(index), { cell .. index, kept_key(index) }
  local unsorted = call('ZCARD', keys[1])
  unsorted = unsorted > 0 and unsorted - call('ZCARD', keys[2]) or 0
  for i, lane in ipairs(lanes) do
    keys[i + 2], unsorted = lane.key, unsorted - lane.size
  end
  if unsorted <= 0 then
    return lanes
  end
  for _, id in ipairs(call('ZDIFF', #keys, unpack(keys))) do
    if moves >= MOST_MOVES then
      break
    end
    moves = moves + 1
    call('ZREM', cell .. index, id)
    if get(id, 'state').state then
      enlist(id)
    end
  end
  return lanes_of(index)
end

local function undelivered(stream)
  local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, 'any', 'COUNT', 1, 'STREAMS', stream, '>')
  if read and read.err then
    call('XGROUP', 'CREATE', stream, GROUP, '0', 'MKSTREAM')
    return undelivered(stream)
  end
  return read and read[1] and read[1][2][1]
end

-- A stream gives its entries only in order, so all go into lanes before any is chosen.
local function sort_new_jobs(queue)
  local MOST_BYTES = 2 ^ 22
  local stream, bytes = cell .. 'queue:' .. queue, 0
  while moves < MOST_MOVES do
    local entry = undelivered(stream)
    if not entry then
      return
    end
    local id = entry[2][2]
    local job = get(id, 'entry', 'size')
    if job.entry == entry[1] then
      enlist(id)
      bytes = bytes + job.size
    else -- Not written by `enqueue`, so nobody waits for it.
      call('XACK', stream, GROUP, entry[1])
      call('XDEL', stream, entry[1])
    end
    moves = bytes > MOST_BYTES and MOST_MOVES or moves + 1
  end
end

-- The job at this place in a lane. An earlier release takes jobs from the index alone.
local function job_at(lane, place)
  repeat
    local id = call('ZRANGE', lane.key, place, place)[1]
    if not id or call('ZSCORE', cell .. lane.index, id) then
      return id
    end
    moves = moves + 1
    leave_lane(id, lane.index, lane.name)
  until moves >= MOST_MOVES
end

-- Sends all of an owner's lanes to the back.
local function end_turn(owner, lanes)
  local turn = wall_micros()
  for _, lane in ipairs(lanes) do -- Valkey's clock stands still within a script.
    turn = math.max(turn, lane.turn + 1)
  end
  for _, lane in ipairs(lanes) do
    if lane.owner == owner then
      lane.turn = turn
      call('ZADD', cell .. 'lanes:' .. lane.index, 'XX', turn, lane.name)
    end
  end
end

-- Who has a prefix. `prefixes` is one hash per block of a prompt, end to end.
local HASH = 16

-- Lengths in blocks, longest first: each power of two, and its last `count` multiples. Two prompts
-- have one of these in common near the place where they part, though each has only a few dozen.
local function probe_lengths(prefixes, count)
  local blocks, lengths, seen, step = #prefixes / HASH, {}, {}, 1
  while step <= blocks do
    local last = blocks - blocks % step
    for back = 0, count do
      local length = back == count and step or last - back * step
      if length > 0 and not seen[length] then
        seen[length] = true
        table.insert(lengths, length)
      end
    end
    step = 2 * step
  end
  table.sort(lengths, function(a, b) return a > b end)
  return lengths
end

-- The hashes at those lengths, down to the `shortest`, and the lengths.
local function probes(prefixes, count, shortest)
  local hashes, lengths = {}, probe_lengths(prefixes, count)
  for i, blocks in ipairs(lengths) do
    hashes[i] = blocks >= shortest and prefixes:sub((blocks - 1) * HASH + 1, blocks * HASH) or nil
  end
  return hashes, lengths
end

local function prefix_key(pool, hash)
  return cell .. 'prefix:' .. pool .. ':' .. hash
end

local function note_prefixes(pool, prefixes, worker, lifetime)
  for _, hash in ipairs((probes(prefixes, 2, 1))) do
    call('SET', prefix_key(pool, hash), worker, 'PX', lifetime)
  end
end

-- A tier keeps a prefix for too long to give each a key. They go into a pool's newer hash, which
-- replaces the older one once it is full.
local function tiered_keys(pool)
  local stem = cell .. 'tiered:1:' .. pool
  return stem .. ':newer', stem .. ':older'
end

-- An entry has the worker, how much its host tier will have stored by the time that it has dropped
-- the prefix, and its folder.
local function note_tiered(offer, prefixes)
  local SHORTEST, MOST_ENTRIES, LIFETIME = 8, 32768, 7 * 24 * 3600 -- In blocks, and in seconds.
  local tiers, fields = offer.tiers, {}
  local dropped = tiers.host_size > 0 and tiers.host_stored + tiers.host_size or 0
  local entry = string.format('%s %.0f %s', offer.worker, dropped, tiers.folder)
  for i, hash in ipairs((probes(prefixes, 2, SHORTEST))) do
    fields[2 * i - 1], fields[2 * i] = hash, entry
  end
  if fields[1] then
    local newer, older = tiered_keys(offer.pool)
    call('HSET', newer, unpack(fields))
    call('EXPIRE', newer, LIFETIME)
    if call('HLEN', newer) >= MOST_ENTRIES then
      call('UNLINK', older)
      call('RENAME', newer, older)
    end
  end
end

-- Returns the worker that has the longest prefix in memory, and the folder that has the longest,
-- each with that length in blocks. Only the tiers of workers of these kinds and this context count.
local function locate_prefix(pool, prefixes, kinds, context)
  local hashes, lengths = probes(prefixes, 4, 1)
  local holder, cached, folder, stored = nil, 0, nil, 0
  if not hashes[1] then
    return holder, cached, folder, stored
  end
  local keys, newer, older, has_tiers = {}, {}, {}, false
  for i, hash in ipairs(hashes) do
    keys[i] = prefix_key(pool, hash)
  end
  for _, kind in ipairs(kinds) do
    has_tiers = has_tiers or kind.has_tiers
  end
  if has_tiers then
    local newer_key, older_key = tiered_keys(pool)
    newer = call('HMGET', newer_key, unpack(hashes))
    older = call('HMGET', older_key, unpack(hashes))
  end

  local function host_has(worker, dropped)
    local offer = roster.offer_of(worker, kinds)
    return offer and offer.has_tiers and offer.context >= context
      and tonumber(offer.host_stored) < tonumber(dropped)
  end
  local function is_read(its_folder)
    for _, kind in ipairs(its_folder ~= '' and kinds or {}) do
      local largest = roster.largest_of(kind, 1, its_folder)[1]
      if largest and largest.context >= context then
        return true
      end
    end
  end

  for i, recent in ipairs(call('MGET', unpack(keys))) do
    local worker, dropped, its_folder = (newer[i] or older[i] or ''):match('(%S+) (%d+) (.*)')
    if not holder and (recent or worker and host_has(worker, dropped)) then
      holder, cached = recent or worker, lengths[i]
    end
    if not folder and worker and is_read(its_folder) then
      folder, stored = its_folder, lengths[i]
    end
  end
  return holder, cached, folder, stored
end

local function folder_of(offer)
  return offer.tiers and offer.tiers.folder
end

-- Milliseconds for which a job waits for a worker that has this many of its tokens.
local function patience_for(tokens)
  local SHORTEST, LONGEST = 100, 2000
  return math.min(SHORTEST + tokens, LONGEST)
end
