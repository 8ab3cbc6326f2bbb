-- Precedes every batch script, after the queue's own library. docs/architecture.md lists the keys.
-- A batch with a `name` came through the inbox; one with an `owner` came from a file.

local AGENDA, TOTALS = cell .. 'agenda', cell .. 'batching'
local INBOX = 'inbox' -- The owner and the name of its tenant.
local LINE_OVERHEAD = 256 -- Bytes that a waiting line takes besides its text.

local function read(key, ...)
  local names, record = { ... }, {}
  for i, value in ipairs(call('HMGET', key, ...)) do
    record[names[i]] = value
  end
  return record
end

local function batch_key(id)
  return cell .. 'batch:' .. id
end

local function owner_of(id)
  return read(batch_key(id), 'owner').owner or INBOX
end

-- Charges a file's batch to its owner: its record, its results, and its lines that have none yet.
local function hold_batch(id)
  local key = batch_key(id)
  local batch = read(key, 'owner', 'stage', 'charged', 'total', 'left', 'output_bytes',
    'errors_bytes')
  local bytes = accounts.measure(key)
  if batch.stage ~= 'done' then
    local lines = batch.charged + (batch.total or 0) * LINE_OVERHEAD
    if batch.stage == 'run' or batch.stage == 'finalise' then
      lines = lines * (batch.left or 0) / batch.total
    end
    bytes = bytes + lines + (batch.output_bytes or 0) + (batch.errors_bytes or 0)
  end
  accounts.hold(batch.owner, key, bytes)
end

-- Keeps gateways that know only older formats away from the work; see survey.lua.
local function note_format(format)
  if tonumber(call('HGET', TOTALS, 'format') or 0) < tonumber(format) then
    call('HSET', TOTALS, 'format', format)
  end
end

-- Moves a file's batch to a stage, whose task is due at `due`.
local function enter(id, stage, due)
  call('HSET', batch_key(id), 'stage', stage)
  call('ZADD', AGENDA, due, id)
end

local function finalise_if_answered(id)
  local batch = read(batch_key(id), 'stage', 'left')
  if batch.stage == 'run' and tonumber(batch.left or 0) == 0 then
    call('HSET', batch_key(id), 'finalizing_at', call('TIME')[1])
    enter(id, 'finalise', 0)
  end
end

-- Ends a batch's jobs. Its unfinished lines then get the result that `reason` stands for.
local function halt(id, reason, verdict)
  if call('HSETNX', batch_key(id), 'halt', reason) == 1 then
    for _, job_id in ipairs(call('SMEMBERS', cell .. 'running:' .. id)) do
      abort(job_id, verdict)
    end
    call('SADD', cell .. 'halted', id)
  end
end
