-- Which worker or folder has a prompt's prefix. Follows placement.lua in every script.
-- `prefixes` is one hash per block of a prompt, end to end.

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
