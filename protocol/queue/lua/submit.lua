-- Admits a job to its model's queue. protocol/queue/admission.py reads the reply.
local id, queue, format, body, images, route, gateway, gateway_lease = unpack(ARGV, 1, 8)
local owner, digest, view, timeout, retention = unpack(ARGV, 9, 13)
local max_jobs, max_bytes, max_open = tonumber(ARGV[14]), tonumber(ARGV[15]), tonumber(ARGV[16])
local request_rate, token_rate = tonumber(ARGV[17]), tonumber(ARGV[18])
local likely_tokens, storage, name, trace = unpack(ARGV, 19, 22)
local elsewhere = { unpack(ARGV, 23, 25) }
local MINUTE = accounts.MINUTE

local request_debt = request_rate > 0 and accounts.debt('rate', owner) or 0
local token_debt = token_rate > 0 and accounts.debt('token_rate', owner) or 0

local function allowance(rate, debt)
  return { rate, math.max(0, math.floor(rate * (1 - debt / MINUTE))), math.ceil(debt) }
end

local function reply(outcome, wait)
  return { outcome, math.ceil(wait), allowance(request_rate, request_debt),
    allowance(token_rate, token_debt) }
end

-- Milliseconds until a bucket has one more to give.
local function wait_for(rate, debt)
  return rate > 0 and debt + MINUTE / rate - MINUTE or 0
end

-- An id names one job and one log, whatever the outcome. Otherwise a late retry could undo a
-- cancellation, or two clients could hold different answers under one id.
local first = get(id, 'digest').digest
if first then
  return reply(first == digest and 'exists' or 'differs', 0)
end
local size = #body + #images + #view
if not accounts.has_place(queue, size, max_jobs, max_bytes, owner, elsewhere) then
  return reply('queue_full', 1000)
end
if max_open > 0 and call('SCARD', cell .. 'open:' .. owner) >= max_open then
  return reply('concurrency', 1000)
end
local request_wait = wait_for(request_rate, request_debt)
local token_wait = wait_for(token_rate, token_debt)
if request_wait > 0 or token_wait > 0 then
  return reply(request_wait > 0 and 'rate' or 'token_rate', math.max(request_wait, token_wait))
end
accounts.audit(4) -- So that refunds keep up with any rate of requests.
local shortage = accounts.job_refusal(owner, size, storage)
if shortage then
  return reply(shortage, 1000)
end

accounts.open(owner, name, storage)
enqueue(id, queue, format, body, images, view, owner, timeout)
set(id, 'routes', route, 'gateway', gateway, 'digest', digest, 'retention', retention, 'key', name)
if trace ~= '' then -- With the job's first stage, to which `note_stage` adds the others.
  set(id, 'trace', string.format('%s\n%d waiting ', trace, wall_micros()))
end
if request_rate > 0 then
  request_debt = accounts.spend('rate', owner, 1, request_rate)
end
if token_rate > 0 then
  local prepaid = math.min(likely_tokens, token_rate)
  set(id, 'token_rate', token_rate, 'prepaid', prepaid)
  token_debt = accounts.spend('token_rate', owner, prepaid, token_rate)
end
if gateway ~= '' then
  call('SADD', cell .. 'tied:' .. gateway, id)
  call('ZADD', cell .. 'gateways', now() + gateway_lease, gateway)
end
roster.wake_takers(queue, 1)
return reply('queued', 0)
