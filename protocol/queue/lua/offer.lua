-- Logs a prepared job's first record, and indexes it with the worker that should run it:
-- of those that can, the one with the fewest jobs for its slots.
local id, token, record, pool, class, choices, tokens, length, prefixes = unpack(ARGV, 1, 9)
local block, adapter = tonumber(ARGV[10]), ARGV[12] ~= '' and ARGV[12]
local TOKENS_PER_JOB = 128 -- A cached prefix of this length makes up for one more job of load.
local STORED_WORTH = 0.5 -- Of a token that has yet to be read from a folder, against a cached one.

if not holds(id, token) then
  return 0
end
append(id, 0, record)
set(id, 'pool', pool, 'class', class, 'choices', choices, 'tokens', tokens, 'length', length,
  'prefixes', prefixes)
-- Workers from before format 3 claim without a look at the format, but pass what is too long.
local suits_strangers = tonumber(get(id, 'format').format) < 3
if not suits_strangers then
  set(id, 'true_length', length, 'length', '1e18')
end
if adapter then
  set(id, 'adapter', adapter)
end
length = tonumber(length)
local kinds, context = {}, 0
local function note_too_small(kind)
  context = math.max(context, (roster.context_below(kind, length) or -1) + 1)
end
for _, kind in ipairs(roster.kinds_of('pool', pool)) do
  note_too_small(kind)
  if has_adapter(kind, adapter) then
    table.insert(kinds, kind)
  end
end
for _, kind in ipairs(roster.kinds_of('elsewhere', get(id, 'queue').queue)) do
  if kind.pool == pool then
    note_too_small(kind)
  end
end
set(id, 'context', context)
withdraw(id)

local holder, cached, folder, stored = locate_prefix(pool, prefixes, kinds, length)
local holding = roster.offer_of(holder, kinds)
holding = holding and holding.context >= length and holding
if holding and holding.folder and cached > stored then -- It is about to write it.
  folder, stored = holding.folder, cached
end
cached, stored = cached * block, stored * block

local candidates = {}
local function consider(offer)
  local reads, jobs = folder and offer.folder == folder, offer.jobs or roster.jobs_of(offer.worker)
  local saved = math.max(offer.worker == holder and cached or 0,
    reads and STORED_WORTH * stored or 0)
  table.insert(candidates, { worker = offer.worker, saved = saved, reads = reads,
    has_room = jobs < offer.slots, load = (jobs + 1 - saved / TOKENS_PER_JOB) / offer.slots })
end
if holding and holding.slots > 0 then
  consider(holding)
end
for _, kind in ipairs(kinds) do
  if kind.slots > 0 then
    for _, offer in ipairs(roster.least_busy(kind, length)) do
      consider(offer)
    end
    for _, offer in ipairs(folder and roster.least_busy(kind, length, folder) or {}) do
      consider(offer)
    end
  end
end
for worker, slots in pairs(suits_strangers and roster.strangers_in(pool) or {}) do
  consider({ worker = worker, slots = slots })
end

local function least_loaded(qualifies)
  local best
  for _, candidate in ipairs(candidates) do
    if qualifies(candidate) and (not best or candidate.load < best.load) then
      best = candidate
    end
  end
  return best
end

local best = least_loaded(function() return true end)
if folder and stored >= cached then -- Any worker on that folder can stand in for the holder.
  set(id, 'folder', folder)
  if best and not best.has_room then
    best = least_loaded(function(other) return other.reads and other.has_room end) or best
  end
end
if best then
  keep(id, best.worker, patience_for(best.saved))
  note_prefixes(pool, prefixes, best.worker, ARGV[11])
  local second = least_loaded(function(other) return other.worker ~= best.worker end)
  if second and (lookout_of(pool) or best.worker) == best.worker then
    appoint_lookout(pool, second.worker)
    roster.wake(second.worker, 'prepared')
  end
else
  advertise(id)
end
publish()
return 1
