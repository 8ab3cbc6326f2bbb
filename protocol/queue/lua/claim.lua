-- Claims prepared jobs while they fit, each from the owner that holds the least of this worker.
-- The high class orders only its own owner's jobs, as any request may ask for it. The lowest class
-- makes way for everyone's. worker/engine/scheduler.py puts sequences in the same order.
-- Returns the claimed jobs, and a count that is 0 if no other waits that it should come back for.
local offer, token, lease = cjson.decode(ARGV[1]), ARGV[2], ARGV[3]
local prefix_lifetime, probation = ARGV[4], tonumber(ARGV[5])
local free, occupancy = cjson.decode(ARGV[6]), cjson.decode(ARGV[7]) -- As consumer.py has them.
local worker, pool = offer.worker, offer.pool
local SCAN, STRIKES_TO_RUN_ALONE = 128, 2
local LONGEST_RESERVATION = 10000 -- Milliseconds after which any worker may take a job.
local claimed, slots_taken, tokens_taken = {}, 0, 0
local all_slots, all_tokens, holdings = unpack(occupancy)

-- The slots and tokens that each owner holds in each class, and those of all owners.
local held, total = {}, {}
local known_rivals = {}

local function hold(owner, class, slots, tokens)
  held[owner], known_rivals = held[owner] or {}, {}
  for _, sums in ipairs({ held[owner], total }) do
    local before = sums[class] or { 0, 0 }
    sums[class] = { before[1] + slots, before[2] + tokens }
  end
end

-- Slots and tokens over a range of classes, and the larger of the two as a part of the worker.
local function amount(sums, first, last)
  local slots, tokens = 0, 0
  for class = first, last do
    if sums and sums[class] then
      slots, tokens = slots + sums[class][1], tokens + sums[class][2]
    end
  end
  return slots, tokens, math.max(slots / all_slots, tokens / all_tokens)
end

-- The classes among which owners share equally.
local function tier_of(class)
  if class == LOWEST_CLASS then
    return class, class
  end
  return 0, LOWEST_CLASS - 1
end

-- What the owner's jobs that come before this lane's take of the worker.
local function share(lane)
  local first = tier_of(lane.class)
  local _, _, part = amount(held[lane.owner], first, lane.class)
  return part
end

local function fits(lane, job)
  local slots, tokens = unpack(free[lane.class + 1])
  return slots_taken + job.choices <= slots and tokens_taken + job.tokens <= tokens
end

-- The owners that could give way within a tier. None gives up its first sequence.
local function rivals(first, last)
  if not known_rivals[first] then
    known_rivals[first] = {}
    for owner, sums in pairs(held) do
      local slots, tokens, part = amount(sums, first, last)
      if slots > 1 then
        known_rivals[first][owner] = { slots = slots, tokens = tokens, share = part }
      end
    end
  end
  return known_rivals[first]
end

-- Whether the job would start at once, in place of sequences that would come after it: its
-- owner's of a lower class, and what others hold beyond its owner's share.
local function displaces(lane, job)
  local first, last = tier_of(lane.class)
  local level, slots, tokens = share(lane), amount(held[lane.owner], lane.class + 1, last)
  for owner, rival in pairs(rivals(first, last)) do
    local excess = 1 - level / rival.share - 1 / rival.slots -- Of two that tie, the earlier stays.
    if owner ~= lane.owner and excess > 0 then
      slots = slots + math.floor(excess * rival.slots + 1e-6)
      tokens = tokens + excess * rival.tokens
    end
  end
  local held_slots, held_tokens = amount(total, 0, last)
  -- Holdings count a shared prefix once for each sequence, and the free tokens do not.
  local room = math.max(all_tokens - held_tokens, free[lane.class + 1][2] - tokens_taken)
  return slots > 0 and held_slots - slots < all_slots and job.tokens / job.choices <= room + tokens
end

local function is_overdue(lane, job)
  local overdue = free[lane.class + 1][3]
  return #claimed == 0 and overdue ~= cjson.null and job.waited >= 1000 * overdue
end

local function load(other, more)
  local slots = call('HGET', cell .. 'pool:' .. pool, other)
  return slots and (roster.jobs_of(other) + more) / slots
end

-- Whether a worker with room could read the prefix of a lane's job from this folder.
local function has_reader(lane, folder)
  lane.readers = lane.readers or {}
  if lane.readers[folder] == nil then
    lane.readers[folder] = false
    for _, kind in ipairs(roster.kinds_of('pool', pool)) do
      for _, other in ipairs(roster.least_busy(kind, lane.needs.context, folder)) do
        if meets(other, lane.needs) and other.jobs < other.slots then
          lane.readers[folder] = true
        end
      end
    end
  end
  return lane.readers[folder]
end

-- A job waits for the worker that offer.lua chose. After its patience, one that is no busier may
-- take it, and any may once the chosen one has passed it for lack of room. One that can read its
-- prefix needs no patience for that, and is also the one that a job waits for in a takeover, or
-- once the chosen one takes no jobs.
local function may_take(lane, job)
  local reads = job.folder == folder_of(offer)
  if job.worker == worker or reads and job.passed == job.worker then
    return true
  end
  local theirs = is_alive(job.worker) and load(job.worker, 0)
  if not theirs then
    return reads or not job.folder or job.waited >= patience_for(job.tokens)
      or not has_reader(lane, job.folder)
  elseif job.waited < tonumber(job.patience) then
    return false
  end
  return job.passed == job.worker or job.waited >= LONGEST_RESERVATION
    or (load(worker, 1) or 0) <= theirs
end

local function pass(id, job)
  if job.worker == worker and job.passed ~= worker then
    set(id, 'passed', worker)
    wake_claimers(id)
  end
end

-- Notes where this worker's part of the log begins, for protocol/queue/log_reader.py.
local function note_writer(id)
  local earlier, start = get(id, 'shifts').shifts, ' ' .. log_length(id) .. ' '
  set(id, 'shifts', (earlier or ''):gsub(start .. '%S+$', '') .. start .. worker)
  if earlier then
    append(id, 0, '')
  end
end

-- A job's first claim ends its wait, and each later one is a takeover.
local function count_claim(id)
  local job = get(id, 'queue', 'deaths', 'deaths_at_claim')
  local deaths = job.deaths or '0'
  if job.deaths_at_claim then
    tally(job.queue, 'takeovers:' .. (deaths == job.deaths_at_claim and 'handover' or 'death'), 1)
  else
    observe(id, 'queue')
  end
  set(id, 'deaths_at_claim', deaths)
end

local function take(lane, id, job, alone)
  delist(id)
  if job.worker ~= worker then
    note_prefixes(pool, get(id, 'prefixes').prefixes, worker, prefix_lifetime)
  end
  if offer.tiers then
    note_tiered(offer, get(id, 'prefixes').prefixes)
    if offer.tiers.folder ~= '' then
      set(id, 'folder', offer.tiers.folder)
    end
  end
  grant(id, 'running', worker, token, lease)
  local log = call('GET', cell .. 'log:' .. id) or ''
  note_writer(id)
  count_claim(id)
  slots_taken, tokens_taken = slots_taken + job.choices, tokens_taken + job.tokens
  hold(lane.owner, lane.class, job.choices, job.tokens)
  local images = job.pictures and select(2, stored_job(id)) or ''
  local trace = get(id, 'trace').trace or '' -- With the stage that `grant` has added.
  table.insert(claimed, { id, log, alone and 1 or 0, images, job.batch or '', trace, lane.owner })
end

-- A lane's first job that this worker may take. One that is too long moves to a lane that says so.
local function front(lane)
  while lane.place < SCAN do
    local id = job_at(lane, lane.place)
    if not id then
      return nil
    end
    local job = get(id, 'choices', 'tokens', 'worker', 'since', 'patience', 'passed', 'strikes',
      'mark', 'pictures', 'batch', 'folder')
    job.waited = job.since and now() - job.since
    if not job.waited then
      call('ZREM', cell .. lane.index, id)
    elseif length_of(id) > offer.context then
      if moves >= MOST_MOVES then
        return nil
      end
      pass(id, job)
      set(id, 'context', offer.context + 1)
      enlist(id)
      moves = moves + 1
    elseif may_take(lane, job) then
      return id, job
    else
      lane.place = lane.place + 1
    end
  end
end

-- Owners with equal shares take turns, and one owner's jobs go in order of arrival.
local function rank(lane)
  local arrival = call('ZRANGE', lane.key, lane.place, lane.place, 'WITHSCORES')[2]
  local tier = tier_of(lane.class)
  lane.rank = { tier, share(lane), lane.turn, lane.class, tonumber(arrival or 0) }
end

local function follows(a, b)
  for i, mine in ipairs(a.rank) do
    if mine ~= b.rank[i] then
      return mine > b.rank[i]
    end
  end
  return false
end

-- The classes in which any job waits. Those kept for this worker, or for too long, go into lanes.
local function waiting_classes()
  local classes, own = {}, call('LRANGE', kept_for(worker), 0, -1)
  if own[1] then
    call('DEL', kept_for(worker))
  end
  for class = 0, LOWEST_CLASS do
    local index = ready_index(pool, class)
    -- An earlier release empties the index alone.
    if call('EXISTS', cell .. index, cell .. 'lanes:' .. index, kept_key(index)) > 0 then
      table.insert(classes, class)
      for _, id in ipairs(own) do
        if stop_keeping(index, id) then
          enlist(id)
        end
      end
      open_kept(index)
    end
  end
  return classes
end

-- The lanes that this worker may serve. The next is the last.
local function open_lanes(classes)
  local lanes, turns = {}, {}
  for _, class in ipairs(classes) do
    for _, lane in ipairs(complete_lanes(ready_index(pool, class))) do
      lane.class, lane.place = class, 0
      if meets(offer, lane.needs) and (not offer.draining or depends_on(offer, lane.needs)) then
        table.insert(lanes, lane)
        turns[lane.owner] = math.min(turns[lane.owner] or lane.turn, lane.turn)
      end
    end
  end
  for _, lane in ipairs(lanes) do
    lane.turn = turns[lane.owner]
    rank(lane)
  end
  table.sort(lanes, follows)
  return lanes
end

local function send_back(owner, lanes)
  end_turn(owner, lanes)
  local own = {}
  for i = #lanes, 1, -1 do
    if lanes[i].owner == owner then
      table.insert(own, table.remove(lanes, i))
    end
  end
  for _, lane in ipairs(own) do
    rank(lane)
    local place = 1
    while lanes[place] and follows(lanes[place], lane) do
      place = place + 1
    end
    table.insert(lanes, place, lane)
  end
end

for _, holding in ipairs(holdings) do
  hold(unpack(holding))
end
-- No job passes an earlier one of its owner that does not fit, or a large one would never run.
local classes = waiting_classes()
local lanes, blocked = open_lanes(classes), {}
while #lanes > 0 do
  local lane = lanes[#lanes]
  local id, job = front(lane)
  if not id or blocked[lane.class .. lane.owner] then
    table.remove(lanes)
  elseif fits(lane, job) or displaces(lane, job) or is_overdue(lane, job) then
    local has_strikes = tonumber(job.strikes or 0) >= STRIKES_TO_RUN_ALONE
    if has_strikes and log_length(id) < job.mark + probation then
      if #claimed == 0 then
        take(lane, id, job, true)
      end
      break
    end
    take(lane, id, job, false)
    send_back(lane.owner, lanes)
  else
    pass(id, job)
    blocked[lane.class .. lane.owner] = true
    table.remove(lanes)
  end
end
publish()

local left, kept = 0, 0
for _, class in ipairs(classes) do
  local index = ready_index(pool, class)
  left, kept = left + call('ZCARD', cell .. index), kept + call('ZCARD', kept_key(index))
end
local lookout = lookout_of(pool)
if kept > 0 and (lookout or worker) == worker then
  appoint_lookout(pool, worker)
  return { claimed, left }
elseif lookout == worker then
  call('DEL', lookout_key(pool))
end
return { claimed, math.max(0, left - kept) }
