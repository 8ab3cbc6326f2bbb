-- Sums up the workers and the waiting jobs of each queue given, for protocol/queue/summary.py.

local function offers_in(queue)
  local offers = {}
  for i, kind in ipairs(roster.kinds_of('queue', queue)) do
    local context = roster.largest_of(kind, 1)[1].context
    local largest = call('ZCOUNT', ROSTER .. 'contexts:' .. kind.id, context, '+inf')
    offers[i] = { cjson.encode(kind), context, roster.size_of(kind), largest }
  end
  return offers
end

local function is_met(queue, pool, needs)
  for _, offer in ipairs(offers_of(queue)) do
    local is_resident = not (offer.draining or offer.visiting or offer.is_elsewhere)
    if is_resident and (pool == '' or offer.pool == pool) and meets(offer, needs) then
      return true
    end
  end
  return false
end

local pools = {}
for _, pool in ipairs(call('ZRANGE', cell .. 'pools', 0, -1)) do
  local queue = queue_of(pool) or ''
  pools[queue] = pools[queue] or {}
  table.insert(pools[queue], pool)
end

local function summarize(queue)
  local jobs = call('XLEN', cell .. 'queue:' .. queue)
  local waiting, lines, needs = 0, 0, {}
  local function add(index, pool, is_batch)
    local size = call('ZCARD', cell .. index)
    waiting, lines = waiting + (is_batch and 0 or size), lines + (is_batch and size or 0)
    for _, lane in ipairs(size > 0 and complete_lanes(index) or {}) do
      local need = lane.needs
      table.insert(needs, { pool, need.format, need.images and 1 or 0, need.context,
        need.adapter or '', is_batch and 1 or 0, is_met(queue, pool, need) and 1 or 0, lane.size })
    end
  end
  if jobs > 0 then
    sort_new_jobs(queue) -- There may be no worker here to do it.
    add('returned:' .. queue, '', false)
    add('deferred:' .. queue, '', true)
    for _, pool in ipairs(pools[queue] or {}) do
      for class = 0, LOWEST_CLASS do
        add(ready_index(pool, class), pool, class == LOWEST_CLASS)
      end
    end
  end
  local online = jobs - call('SCARD', cell .. 'open:batch:' .. queue)
  local bytes = tonumber(call('HGET', cell .. 'bytes', queue) or 0)
  return { jobs, online, bytes, waiting, lines, offers_in(queue), needs }
end

local summaries = {}
for i, queue in ipairs(ARGV) do
  summaries[i] = summarize(queue)
end
return summaries
