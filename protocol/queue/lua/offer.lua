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
if tonumber(get(id, 'format').format) >= 3 then
  set(id, 'true_length', length, 'length', '1e18')
end
if adapter then
  set(id, 'adapter', adapter)
end
local unfit, tiers, context = {}, {}, 0
for _, offer in ipairs(offers_of(get(id, 'queue').queue)) do
  if offer.pool == pool and offer.context < tonumber(length) then
    unfit[offer.worker], context = true, math.max(context, offer.context + 1)
  elseif not has_adapter(offer, adapter) then
    unfit[offer.worker] = true
  elseif offer.pool == pool then
    tiers[offer.worker] = offer.tiers
  end
end
set(id, 'context', context)
requeue(id)

local holder, cached, folder, stored = locate_prefix(pool, prefixes, tiers)
if tiers[holder] and tiers[holder].folder ~= '' and cached > stored then -- It is about to write it.
  folder, stored = tiers[holder].folder, cached
end
cached, stored = cached * block, stored * block
local members, best, reader = call('HGETALL', cell .. 'pool:' .. pool), nil, nil
for i = 1, #members, 2 do
  local worker, slots = members[i], tonumber(members[i + 1])
  if not is_alive(worker) then
    call('HDEL', cell .. 'pool:' .. pool, worker)
  elseif not unfit[worker] then
    local reads = tiers[worker] and tiers[worker].folder == folder
    local saved = math.max(worker == holder and cached or 0, reads and STORED_WORTH * stored or 0)
    local jobs = call('SCARD', cell .. 'held:' .. worker)
    local candidate = { worker = worker, saved = saved, has_room = jobs < slots,
      load = (jobs + 1 - saved / TOKENS_PER_JOB) / slots }
    if not best or candidate.load < best.load then
      best = candidate
    end
    if reads and candidate.has_room and (not reader or candidate.load < reader.load) then
      reader = candidate
    end
  end
end
if folder and stored >= cached then -- Any worker on that folder can stand in for the holder.
  set(id, 'folder', folder)
  if reader and not best.has_room then
    best = reader
  end
end
if best then
  assign(id, best.worker)
  set(id, 'patience', patience_for(best.saved))
  note_prefixes(pool, prefixes, best.worker, ARGV[11])
end
publish()
return 1
