#!lua
-- Admits a job to its model's queue. Returns why not, and the milliseconds after which to retry.
local id, queue, format, body, images, route, gateway, gateway_lease = unpack(ARGV, 1, 8)
local owner, digest, view, timeout, retention = unpack(ARGV, 9, 13)
local max_jobs, max_bytes = tonumber(ARGV[14]), tonumber(ARGV[15])
local max_open, per_minute = tonumber(ARGV[16]), tonumber(ARGV[17])

local function reply(outcome, wait)
  return ARGV[18] and { outcome, wait, { 0, 0, 0 }, { 0, 0, 0 } } or { outcome, wait }
end

-- An id names one job and one log, whatever the outcome. Otherwise a late retry could undo a
-- cancellation, or two clients could hold different answers under one id.
local first = get(id, 'digest').digest
if first then
  return reply(first == digest and 'exists' or 'differs', 0)
end
if not has_room(queue, #body + #images + #view, max_jobs, max_bytes) then
  return reply('queue_full', 1000)
end
if max_open > 0 and call('SCARD', cell .. 'open:' .. owner) >= max_open then
  return reply('concurrency', 1000)
end
if per_minute > 0 then
  -- A bucket of one minute's requests, kept as the time until it is full again.
  local bucket, cost = cell .. 'rate:' .. owner, 60000 / per_minute
  local debt = math.max(call('PTTL', bucket), 0) + cost
  if debt > 60000 then
    return reply('rate', math.ceil(debt - 60000))
  end
  call('SET', bucket, '', 'PX', math.max(1, math.floor(debt)))
end

enqueue(id, queue, format, body, images, view, owner, timeout)
set(id, 'routes', route, 'gateway', gateway, 'digest', digest, 'retention', retention)
if gateway ~= '' then
  call('SADD', cell .. 'tied:' .. gateway, id)
  call('ZADD', cell .. 'gateways', now() + gateway_lease, gateway)
end
call('PUBLISH', cell .. 'queue:' .. queue, '')
return reply('queued', 0)
