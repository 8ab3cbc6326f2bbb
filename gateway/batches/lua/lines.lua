-- A line is stored by `add_line`, waits in `wait`, runs as a job, and is removed by `retire`.
--
-- A line's key sorts by model, by generation, by the hashes of its prefixes, and then by arrival.
-- Generations keep a producer that never stops from holding back the lines that sort last.

local GENERATION = 4096
local DIGEST, BUCKET = 8, 160 * 8 -- With 1,024 buckets, an inbox batch recalls 100,000 ids.

local function model_tag(model)
  return redis.sha1hex(model):sub(1, 12)
end

local function seen_key(id, name)
  return cell .. 'seen:' .. (name and 'inbox:' .. name or id)
end

-- Digests lie end to end in buckets, since a set would take more room than a short line does.
local function is_repeated(id, name, digest)
  local key, bucket = seen_key(id, name), digest:byte(1) * 4 + digest:byte(2) % 4
  local known, rest = call('HGET', key, bucket) or '', digest:sub(-DIGEST)
  if known:find(rest, 1, true) then
    return true
  end
  call('HSET', key, bucket, (name and known:sub(DIGEST - BUCKET) or known) .. rest)
  return false
end

-- Puts a batch last among its owner's, but no further back, so each owner gets as many turns.
local function take_turn(id, tag, owner)
  local turns, latest = cell .. 'turns:' .. tag, cell .. 'turned:' .. tag
  call('ZREM', turns, id)
  local first = call('ZRANGE', turns, 0, 0, 'WITHSCORES')[2]
  if not first then
    call('DEL', latest)
  end
  local turn = math.max(first or 0, (call('HGET', latest, owner) or 0) + 1)
  call('ZADD', turns, turn, id)
  call('HSET', latest, owner, turn)
end

local function wait(id, key, model)
  call('ZADD', cell .. 'waiting:' .. id, 0, key)
  if call('HEXISTS', batch_key(id), 'halt') == 1 then
    call('SADD', cell .. 'halted', id)
  else
    local tag = model_tag(model)
    if not call('ZSCORE', cell .. 'turns:' .. tag, id) then
      take_turn(id, tag, owner_of(id))
    end
    call('ZADD', cell .. 'wanted', 'NX', now(), model)
  end
end

-- `side` is 'output' or 'errors'.
local function write_result(id, name, side, result)
  if name then -- A producer that has put something else under this key must not stop the others.
    redis.pcall('XADD', cell .. 'results:' .. name, '*', 'line', result)
    if side == 'errors' and call('HEXISTS', batch_key(id), 'errors_lines') == 1 then
      call('HINCRBY', batch_key(id), 'errors_lines', 1) -- Only if counted from its first line.
    end
  else
    call('XADD', cell .. side .. ':' .. id, '*', 'line', result)
    call('HINCRBY', batch_key(id), side .. '_lines', 1)
    call('HINCRBY', batch_key(id), side .. '_bytes', #result + 1)
  end
end

local function count_unfinished(id, name, change)
  call('HINCRBY', batch_key(id), 'left', change)
  if name and call('HINCRBY', cell .. 'backlog', name, change) <= 0 then
    call('HDEL', cell .. 'backlog', name)
  end
end

-- `refusal` is the result if the line is broken, which an empty `line` says, or is a duplicate.
local function add_line(id, name, model, order, digest, line, refusal)
  local count = call('HINCRBY', batch_key(id), 'added', 1)
  if line == '' or is_repeated(id, name, digest) then
    return write_result(id, name, 'errors', refusal)
  end
  local generation = string.format('%05x', name and math.floor(count / GENERATION) or 0)
  local key = model_tag(model) .. generation .. order .. string.format('%08x', count)
  call('HSET', cell .. 'lines:' .. id, key, line)
  count_unfinished(id, name, 1)
  wait(id, key, model)
end

local function retire(id, name, key, side, result)
  call('HDEL', cell .. 'lines:' .. id, key)
  count_unfinished(id, name, -1)
  write_result(id, name, side, result)
end

-- Follows any change to an inbox batch's lines. With none left, only what expires remains.
local function tidy(id, name, expiry)
  if tonumber(read(batch_key(id), 'left').left or 0) == 0 then
    call('DEL', batch_key(id))
    if call('HGET', cell .. 'named', name) == id then
      call('HDEL', cell .. 'named', name)
    end
  end
  local is_busy = call('HEXISTS', cell .. 'backlog', name) == 1
  for _, key in ipairs({ cell .. 'results:' .. name, seen_key(id, name) }) do
    if is_busy then
      call('PERSIST', key)
    else
      call('PEXPIRE', key, expiry)
    end
  end
  accounts.hold_stream(INBOX, cell .. 'results:' .. name)
end
