-- Follows base.lua in every script. docs/architecture.md lists a job's states.
-- Payloads stay opaque here: Lua's JSON and MessagePack codecs do not preserve them.

local GROUP = 'workers'
local LONGEST_TICK = 750
local LARGEST_DELIVERY = 2 ^ 20 -- Redis drops a subscriber that has 32 times this pending.
local TOTALS_LIFETIME = 24 * 3600 -- As long as a model's card outlives its workers.

local accounts, roster = {}, {} -- The files of these names follow this one, and fill them.

-- Milliseconds on the clock of leases and deadlines. Heartbeats wind it twice a second, and it
-- skips any longer gap, so a Redis that stalls, restarts or fails over expires nobody.
local reading
local function now()
  if not reading then
    local wall = math.floor(wall_micros() / 1000)
    local last = call('HMGET', cell .. 'clock', 'wall', 'now')
    reading = (last[2] or 0) + math.max(0, math.min(wall - (last[1] or wall), LONGEST_TICK))
    call('HSET', cell .. 'clock', 'wall', wall, 'now', reading)
  end
  return reading
end

local function get(id, ...)
  local names, job = { ... }, {}
  for i, value in ipairs(call('HMGET', cell .. 'job:' .. id, ...)) do
    job[names[i]] = value
  end
  return job
end

local function set(id, ...)
  call('HSET', cell .. 'job:' .. id, ...)
end

local renewed = {}

-- Adds to a model's totals (protocol/metrics/). They are not worth failing a job for, so `pcall`.
local function tally(queue, field, amount)
  local key = totals_key(queue)
  redis.pcall('HINCRBY', key, field, amount)
  renewed[key] = renewed[key] or redis.pcall('EXPIRE', key, TOTALS_LIFETIME)
end

local function kind_of(job)
  return job.batch and 'batch' or 'online'
end

local function bound_of(micros)
  for power = 3, 8 do
    for _, step in ipairs({ 1, 2, 3, 5, 7 }) do
      if micros <= step * 10 ^ power then
        return string.format('%d', step * 10 ^ power)
      end
    end
  end
  return 'inf'
end

-- Puts a job's age in a histogram. Both ends are on Redis's clock, so no host's skew enters.
local function observe(id, timing)
  local job = get(id, 'queue', 'arrival', 'batch')
  local age, stem = math.max(0, wall_micros() - job.arrival), timing .. ':' .. kind_of(job) .. ':'
  tally(job.queue, stem .. bound_of(age), 1)
  tally(job.queue, stem .. 'sum', age)
end

local function log_length(id)
  return call('STRLEN', cell .. 'log:' .. id)
end

-- The fence. Every write by a worker stands behind it.
local function holds(id, token)
  return call('HGET', cell .. 'job:' .. id, 'claim') == token
end

local function is_alive(worker)
  return worker and tonumber(call('ZSCORE', cell .. 'workers', worker) or -1) > now()
end

-- Counts a job towards one worker's load, or towards nobody's.
local function assign(id, worker)
  local previous, has_run = unpack(call('HMGET', cell .. 'job:' .. id, 'worker', 'shifts'))
  if previous and previous ~= worker then
    call('SREM', cell .. 'held:' .. previous, id)
    call('HDEL', cell .. 'job:' .. id, 'worker')
    roster.recount(previous)
  end
  if worker and previous ~= worker then
    call('SADD', cell .. 'held:' .. worker, id)
    set(id, 'worker', worker)
    roster.recount(worker)
  end
  if worker and has_run then -- The worker may have a permit from an earlier claim.
    call('DEL', permits_key(worker))
  end
end

-- Adds to the history of a job that has a trace, which protocol/tracing/spans.py reads.
local function note_stage(id, stage, worker)
  local trace = get(id, 'trace').trace
  if trace then
    set(id, 'trace', string.format('%s\n%d %s %s', trace, wall_micros(), stage, worker or ''))
  end
end

local function grant(id, state, worker, token, lease)
  assign(id, worker)
  note_stage(id, state, worker)
  set(id, 'state', state, 'claim', token)
  call('ZADD', cell .. 'due', now() + lease, id)
end

-- What a job requires of a worker. `context` is as much as has been found out: see placement.lua.
-- A pool's workers all have vision, or all leave the images out. `adapter` is a name, once a worker
-- has lacked it, and then the fingerprint of the one with which the job was accepted.
local function needs_of(id)
  local job = get(id, 'format', 'pictures', 'pool', 'context', 'refusers', 'adapter')
  return { format = tonumber(job.format), images = job.pictures and not job.pool,
    context = tonumber(job.context or 0), refusers = job.refusers or '', adapter = job.adapter }
end

-- Whose share of the workers a job uses. A batch line's is that of the key that sent it.
local function owner_of(id)
  local job = get(id, 'tenant', 'owner')
  return job.tenant or job.owner
end

-- A waiting job is in one index, and in one of that index's lanes unless placement.lua keeps it for
-- a worker. A lane holds the jobs of one owner that have the same needs, so a worker looks only at
-- the front of those that it can serve.
local function lane_key(index, name)
  return cell .. 'lane:' .. index .. ':' .. name
end

local function ready_index(pool, class)
  return 'ready:' .. pool .. ':' .. class
end

-- An index's kept jobs, by the end of their patience.
local function kept_key(index)
  return cell .. 'kept:' .. index
end

local function leave_lane(id, index, name)
  call('ZREM', lane_key(index, name), id)
  if call('EXISTS', lane_key(index, name)) == 0 then
    call('ZREM', cell .. 'lanes:' .. index, name)
  end
end

local function delist(id)
  local job = get(id, 'queue', 'pool', 'class', 'index', 'lane')
  call('ZREM', cell .. 'returned:' .. job.queue, id)
  call('ZREM', cell .. 'deferred:' .. job.queue, id)
  if job.pool then
    call('ZREM', cell .. ready_index(job.pool, job.class), id)
    call('ZREM', kept_key(ready_index(job.pool, job.class)), id)
  end
  if job.lane then
    leave_lane(id, job.index, job.lane)
    call('HDEL', cell .. 'job:' .. id, 'index', 'lane')
  end
end

local function enlist(id)
  delist(id)
  local job, needs = get(id, 'queue', 'pool', 'class', 'place', 'arrival', 'batch'), needs_of(id)
  local place = job.place or job.arrival -- An earlier release's job has only that.
  local index = (job.batch and 'deferred:' or 'returned:') .. job.queue
  if job.pool then
    index = ready_index(job.pool, job.class)
    call('ZADD', cell .. 'pools', 'NX', now(), job.pool)
  end
  local name = cjson.encode({ owner_of(id), needs.format, needs.images, needs.context,
    needs.refusers, needs.adapter or nil })
  call('ZADD', cell .. index, place, id)
  call('ZADD', lane_key(index, name), place, id)
  call('ZADD', cell .. 'lanes:' .. index, 'NX', wall_micros(), name)
  set(id, 'index', index, 'lane', name)
end

-- Returns the job, and the bytes of its images.
local function stored_job(id)
  local job = get(id, 'queue', 'entry')
  local entry = call('XRANGE', cell .. 'queue:' .. job.queue, job.entry, job.entry)[1]
  return entry and entry[2][6] or '', entry and entry[2][8] or ''
end

local frames = {}

-- `routes` are the job's, if the caller has read them.
local function append(id, offset, records, routes)
  call('APPEND', cell .. 'log:' .. id, records)
  accounts.appended(id, #records, offset)
  if #records > LARGEST_DELIVERY then -- Show a gap instead, which its reader fills from the log.
    offset, records = offset + #records, ''
  end
  local delivery = struct.pack('>BI4I4', #id, offset, #records) .. id .. records
  routes = routes or call('HGET', cell .. 'job:' .. id, 'routes') or ''
  for gateway in string.gmatch(routes, '%S+') do
    frames[gateway] = frames[gateway] or {}
    table.insert(frames[gateway], delivery)
  end
end

-- Sends what `append` logged, as one frame per gateway.
local function publish()
  for gateway, deliveries in pairs(frames) do
    signal('frames:' .. gateway, table.concat(deliveries))
  end
end

-- Follows a job's last record. Whatever remains of the job expires.
local function finish(id, outcome)
  local job = get(id, 'queue', 'entry', 'gateway', 'size', 'retention', 'batch')
  if not (job.batch and outcome == 'queue_timeout') then -- Such a line gets another job.
    tally(job.queue, 'requests:' .. kind_of(job) .. ':' .. outcome, 1)
  end
  if outcome == 'completed' then
    observe(id, 'request')
  end
  call('XACK', cell .. 'queue:' .. job.queue, GROUP, job.entry)
  call('XDEL', cell .. 'queue:' .. job.queue, job.entry)
  delist(id)
  call('ZREM', cell .. 'due', id)
  call('SREM', cell .. 'tied:' .. job.gateway, id)
  call('HINCRBY', cell .. 'bytes', job.queue, -job.size)
  assign(id, nil)
  call('HDEL', cell .. 'job:' .. id, 'claim')
  set(id, 'state', 'ended')
  if job.retention then
    call('PEXPIRE', cell .. 'job:' .. id, job.retention)
    call('PEXPIRE', cell .. 'log:' .. id, job.retention)
  else -- A batch's job stays until a gateway has made a result of it, however long none is up.
    call('ZADD', cell .. 'ended', now(), id)
  end
  accounts.finished(id, outcome)
end

-- Ends a job from outside, whoever holds it.
local function abort(id, final_record, outcome)
  local state = get(id, 'state').state
  if state and state ~= 'ended' then
    append(id, log_length(id), final_record)
    finish(id, outcome or 'cancelled')
  end
end

-- Adds a job to its model's queue. The caller sets the job's other fields, and wakes the workers.
local function enqueue(id, queue, format, body, images, view, owner, timeout)
  local stream, size = cell .. 'queue:' .. queue, #body + #images + #view
  local fields = { 'id', id, 'format', format, 'job', body }
  if images ~= '' then
    fields[7], fields[8] = 'pictures', images
    set(id, 'pictures', 1)
  end
  -- Jobs wait in order of arrival, which neither a tie nor a clock that goes back may upset.
  local place = math.max(wall_micros(), (call('HGET', cell .. 'clock', 'place') or 0) + 1)
  call('HSET', cell .. 'clock', 'place', place)
  local entry = call('XADD', stream, '*', unpack(fields))
  set(id, 'state', 'queued', 'queue', queue, 'entry', entry, 'format', format, 'size', size,
    'arrival', wall_micros(), 'place', place, 'owner', owner, 'view', view, 'timeout', timeout)
  call('ZADD', cell .. 'due', now() + timeout, id)
  call('HINCRBY', cell .. 'bytes', queue, size)
  accounts.enqueued(id, owner, size)
end
