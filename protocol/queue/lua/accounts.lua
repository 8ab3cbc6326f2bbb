-- Each key's accounts: the memory that it holds, and its rates. This follows common.lua
-- in every script. The 1 in the names of its keys is the version of their contents.

local HELD = cell .. 'storage:1:held' -- Bytes, by owner.
local TOTAL = cell .. 'storage:1:total'
local TERMS = cell .. 'storage:1:terms' -- 'LIMIT NAME' of each owner that holds anything.
local CHARGES = cell .. 'storage:1:charges' -- 'BYTES OWNER', by the Redis key that they are for.
local AUDITS = cell .. 'storage:1:audits' -- When to look whether each such key is still there.

local function wall_millis()
  return math.floor(wall_micros() / 1000)
end

-- Memory ------------------------------------------------------------------------------------------

local SPARE = 1 / 8 -- Of Redis's memory, which is left to the keys that hold little.
local GRACE = 1 / 16 -- Of a bound, by which the jobs that are already running may pass it.
local HEADROOM = 1 / 8 -- Of a bound, which a key's lines leave to its online requests.
local LINES_FLOOR = 2 ^ 20 -- However full Redis is, lines run while their key holds less.
local CHARGE_OVERHEAD = 384 -- Bytes of a charge itself.
local JOB_OVERHEAD = 2048 -- Bytes of a job's hash, its places in indexes, and its log's first step.
local KEY_OVERHEAD = 128 -- More bytes than a string has besides its name and its room.
local LOG_STEP = 1024 -- A log is measured when it passes a multiple of this.
local LONGEST_AUDIT, STREAM_AUDIT = 600000, 250 -- Milliseconds.

local function held_by(owner)
  return tonumber(call('HGET', HELD, owner) or 0)
end

local function charge_for(key)
  local bytes, owner = (call('HGET', CHARGES, key) or '0'):match('^(%d+) ?(.*)$')
  return tonumber(bytes), owner
end

function accounts.measure(key)
  return call('MEMORY', 'USAGE', key, 'SAMPLES', 32) or 0
end

-- Notes a key's name and its limit on storage. Call it before the key first holds anything.
function accounts.open(owner, name, limit)
  call('HSET', TERMS, owner, limit .. ' ' .. name)
end

function accounts.terms(owner)
  local limit, name = (call('HGET', TERMS, owner) or '0'):match('^(%d+) ?(.*)$')
  return tonumber(limit), name
end

-- Says how many bytes a Redis key now stands for. Whatever deletes that key, an audit refunds them.
function accounts.hold(owner, key, bytes)
  bytes = bytes > 0 and math.ceil(bytes) + CHARGE_OVERHEAD or 0
  local before = charge_for(key)
  if bytes == before then
    return
  elseif bytes > 0 then
    call('HSET', CHARGES, key, string.format('%d %s', bytes, owner))
    call('ZADD', AUDITS, 'NX', wall_millis() + LONGEST_AUDIT, key)
  else
    call('HDEL', CHARGES, key)
    call('ZREM', AUDITS, key)
  end
  if call('HINCRBY', HELD, owner, bytes - before) <= 0 then
    call('HDEL', HELD, owner)
    call('HDEL', TERMS, owner)
  end
  if call('INCRBY', TOTAL, bytes - before) <= 0 then
    call('DEL', TOTAL)
  end
end

function accounts.release(key)
  accounts.hold(select(2, charge_for(key)), key, 0)
end

-- Follows a change to a key's expiry, so that its room comes back on time.
function accounts.expires(key)
  local left = call('PTTL', key)
  local wait = left == -1 and LONGEST_AUDIT or math.min(left + 1, LONGEST_AUDIT)
  call('ZADD', AUDITS, 'XX', wall_millis() + wait, key)
end

-- For a stream whose readers delete from it without a script: it is measured again at each audit.
function accounts.hold_stream(owner, key)
  local is_empty = redis.pcall('XLEN', key) == 0
  accounts.hold(owner, key, is_empty and 0 or accounts.measure(key))
  call('ZADD', AUDITS, 'XX', wall_millis() + STREAM_AUDIT, key)
end

-- Refunds up to `count` things that have gone.
function accounts.audit(count)
  for _, key in ipairs(call('ZRANGE', AUDITS, 0, wall_millis(), 'BYSCORE', 'LIMIT', 0, count)) do
    local kind = call('TYPE', key).ok
    if kind == 'none' then
      accounts.release(key)
    elseif kind == 'stream' then
      accounts.hold_stream(select(2, charge_for(key)), key)
    else
      accounts.expires(key)
    end
  end
end

-- An owner's part of a spare amount, which it gets whatever the others have taken.
local function share_of(spare, owner)
  return spare / math.max(2, call('HLEN', HELD) + 1 - call('HEXISTS', HELD, owner))
end

local memory

-- Redis's limit, which is 0 if it has none or will not tell, and the bytes in use.
local function redis_memory()
  if not memory then
    local info = redis.pcall('INFO', 'memory')
    local function field(name)
      return type(info) == 'string' and tonumber(info:match('\n' .. name .. ':(%d+)')) or 0
    end
    memory = { limit = field('maxmemory'), used = field('used_memory') }
  end
  return memory.limit, memory.used
end

-- Why an owner may not hold `bytes` more: 'storage', 'redis_full', or nil if it may.
--
-- A key may take whatever Redis has free but its spare part. Within its share of that part it is
-- not refused even by a Redis that is full, as another key's requests in flight can make it so.
local function shortage(owner, bytes, limit, grace, floor)
  local held = held_by(owner) + bytes
  if limit > 0 and held > limit * (1 + grace) then
    return 'storage'
  end
  local size, used = redis_memory()
  if size == 0 or held <= math.max(floor, share_of(size * SPARE, owner)) then
    return nil
  end
  -- The charges include room that is reserved, and so not yet in use.
  if math.max(used, call('GET', TOTAL) or 0) + bytes > size * (1 - SPARE + grace) then
    return used + bytes > size and 'redis_full' or 'storage'
  end
end

-- `limit` is the owner's limit on storage, if the caller knows it.
function accounts.refusal(owner, bytes, limit)
  return shortage(owner, bytes + CHARGE_OVERHEAD, tonumber(limit) or accounts.terms(owner), 0, 0)
end

function accounts.lines_refusal(owner, bytes)
  return shortage(owner, bytes, accounts.terms(owner), 0, LINES_FLOOR)
end

-- Whether an owner's batch lines have to wait for room.
function accounts.is_paused(owner)
  return shortage(owner, 0, accounts.terms(owner), -HEADROOM, LINES_FLOOR) ~= nil
end

-- No line reserves more than its key may hold, or it could take all keys' room with nothing.
function accounts.reservable(owner, bytes)
  local limit, size = accounts.terms(owner), redis_memory()
  return math.min(bytes, limit > 0 and limit or bytes, size > 0 and math.ceil(size / 4) or bytes)
end

-- Whether an owner is within its share of a quota that all keys have in common.
function accounts.is_within_share(owner, bytes, quota)
  return held_by(owner) + bytes <= share_of(quota / 2, owner)
end

local log_sizes = {}

-- A job is charged to its `tenant` if it is a batch's, and is charged at least what it `reserved`.
-- Returns the owner of a job that has outgrown that.
function accounts.hold_job(id)
  local job = get(id, 'owner', 'tenant', 'state', 'size', 'reserved')
  local key, owner = cell .. 'job:' .. id, job.tenant or job.owner
  log_sizes[id] = accounts.measure(cell .. 'log:' .. id)
  local bytes = log_sizes[id]
    + (job.state == 'ended' and accounts.measure(key) or job.size + JOB_OVERHEAD)
  local reserved = tonumber(job.reserved or 0)
  accounts.hold(owner, key, math.max(bytes, reserved))
  return bytes > reserved and owner
end

-- Why a job of this size may not be queued for lack of memory, if it may not.
function accounts.job_refusal(owner, size, limit)
  return accounts.refusal(owner, size + JOB_OVERHEAD, limit)
end

-- The length, at most `most` further on, at which a log has to be measured again. Redis doubles a
-- string's room as it grows, and the room that has just been charged for can be filled unwatched.
function accounts.next_measure(id, length, most)
  local room = (log_sizes[id] or 0) - #cell - #id - KEY_OVERHEAD
  local limit = math.min(math.max(room, length + LOG_STEP), length + most)
  return limit - limit % LOG_STEP
end

local outgrown = {}

-- Whether the job's log has just grown, and taken its key too far beyond its bound.
function accounts.must_stop(id)
  local owner = outgrown[id]
  return owner and shortage(owner, 0, accounts.terms(owner), GRACE, LINES_FLOOR) ~= nil
end

-- Queues ------------------------------------------------------------------------------------------

-- A queue that others have filled still takes the jobs of an `owner`, if given, that has few.
-- `elsewhere` is the sum of what queued.lua says in the other shards.
function accounts.has_place(queue, size, max_jobs, max_bytes, owner, elsewhere)
  local other_jobs, other_bytes, other_open = unpack(elsewhere or { 0, 0, 0 })
  local waiting = call('XLEN', cell .. 'queue:' .. queue) + other_jobs
  local bytes = (call('HGET', cell .. 'bytes', queue) or 0) + other_bytes
  if waiting < max_jobs and (waiting == 0 or bytes + size <= max_bytes) then
    return true
  elseif not owner then
    return false
  end
  local open = call('SCARD', cell .. 'open:' .. owner) + other_open
  return open < math.min(waiting, share_of(max_jobs / 2, owner))
    and (open + 1) * size <= share_of(max_bytes / 2, owner)
end

-- Rates -------------------------------------------------------------------------------------------

-- A bucket holds one minute of a key's rate. It is stored as the time at which it is full again.
accounts.MINUTE = 60000

-- Milliseconds until the bucket of 'rate' (requests) or 'token_rate' is full.
function accounts.debt(bucket, owner)
  local full_at = tonumber(call('GET', cell .. bucket .. ':' .. owner)) or 0
  return math.max(0, full_at - wall_micros()) / 1000
end

-- Takes from a bucket, or with a negative amount gives back. Returns the new debt.
function accounts.spend(bucket, owner, amount, per_minute)
  local debt = math.max(0, accounts.debt(bucket, owner) + amount * accounts.MINUTE / per_minute)
  local full_at = string.format('%d', wall_micros() + 1000 * debt)
  call('SET', cell .. bucket .. ':' .. owner, full_at, 'PX', math.floor(debt) + 1)
  return debt
end

-- A job's tokens come out of those that it `prepaid` when it was admitted, and then of the bucket.
function accounts.spend_tokens(id, tokens)
  local job = get(id, 'owner', 'prepaid', 'token_rate')
  local covered = math.min(tokens, job.prepaid)
  set(id, 'prepaid', job.prepaid - covered)
  if tokens > covered then
    accounts.spend('token_rate', job.owner, tokens - covered, job.token_rate)
  end
end

-- What common.lua calls ---------------------------------------------------------------------------

function accounts.enqueued(id, owner)
  call('SADD', cell .. 'open:' .. owner, id)
  accounts.hold_job(id)
end

function accounts.appended(id, bytes, offset)
  if offset % LOG_STEP + bytes >= LOG_STEP then
    outgrown[id] = accounts.hold_job(id)
  end
end

function accounts.finished(id)
  local job = get(id, 'owner', 'prepaid', 'token_rate')
  call('SREM', cell .. 'open:' .. job.owner, id)
  if job.token_rate then
    accounts.spend('token_rate', job.owner, -job.prepaid, job.token_rate)
  end
  accounts.hold_job(id)
  accounts.expires(cell .. 'job:' .. id)
end
