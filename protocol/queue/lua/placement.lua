-- Who may take a job, and whose turn it is. Follows common.lua in every script.
-- A job has needs (`needs_of`), a worker makes an offer (protocol/queue/consumer.py), and `meets`
-- is the one rule between them. A prepared job also stays within its pool.

local LOWEST_CLASS = 2
local NO_NEEDS = { format = 0, images = false, context = 0, refusers = '' }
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

-- The offers of a model's live workers.
local function offers_of(queue)
  if not known_offers[queue] then
    local key, offers = cell .. 'offers:' .. queue, {}
    for _, stored in ipairs(call('HVALS', key)) do
      local offer = cjson.decode(stored)
      if is_alive(offer.worker) then
        table.insert(offers, offer)
      else
        call('HDEL', key, offer.worker)
      end
    end
    known_offers[queue] = offers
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

local function ready_index(pool, class)
  return 'ready:' .. pool .. ':' .. class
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
  local lanes, keys, unsorted = lanes_of(index), { cell .. index }, call('ZCARD', cell .. index)
  for i, lane in ipairs(lanes) do
    keys[i + 1], unsorted = lane.key, unsorted - lane.size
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
-- each with that length in blocks. `tiers` has those of the pool's workers that have any.
local function locate_prefix(pool, prefixes, tiers)
  local hashes, lengths = probes(prefixes, 4, 1)
  local holder, cached, folder, stored = nil, 0, nil, 0
  if not hashes[1] then
    return holder, cached, folder, stored
  end
  local keys, seen, newer, older = {}, {}, {}, {}
  for i, hash in ipairs(hashes) do
    keys[i] = prefix_key(pool, hash)
  end
  for _, own in pairs(tiers) do
    seen[own.folder] = own.folder ~= ''
  end
  if next(tiers) then
    local newer_key, older_key = tiered_keys(pool)
    newer = call('HMGET', newer_key, unpack(hashes))
    older = call('HMGET', older_key, unpack(hashes))
  end
  for i, recent in ipairs(call('MGET', unpack(keys))) do
    local worker, dropped, its_folder = (newer[i] or older[i] or ''):match('(%S+) (%d+) (.*)')
    local is_kept = tiers[worker] and tiers[worker].host_stored < tonumber(dropped)
    if (recent or is_kept) and not holder then
      holder, cached = recent or worker, lengths[i]
    end
    if seen[its_folder] and not folder then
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
