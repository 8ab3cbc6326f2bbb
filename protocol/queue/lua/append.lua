-- The start of a commit: appends the records that permits cover, all or none of them. See
-- protocol/queue/commit.py. Most commits end here, before the rest of the prelude is even defined.
local queue, worker, data = ARGV[1], ARGV[2], ARGV[4]
local stamp = call('GET', permits_key(worker))

-- Returns false, having changed nothing, if any of the permits no longer holds.
local function append_permitted()
  if stamp ~= ARGV[3] then
    return false
  end
  local read, logs = struct.unpack, cell .. 'log:'
  local jobs, gateways, keys, position = read('>HHH', data)
  -- Every job's id, and then for each its new records and the length that they give its log.
  local fields = { read('>' .. ('Bc0'):rep(jobs) .. ('Hc0I'):rep(jobs), data, position) }
  position = fields[#fields]

  -- The fence. A job leaves this set with its claim, and drops the stamp if it comes back.
  local held = call('SMISMEMBER', cell .. 'held:' .. worker, unpack(fields, 1, jobs))
  for i = 1, jobs do
    if held[i] == 0 then
      return false
    end
  end

  for i = 1, jobs do
    local log, records = logs .. fields[i], fields[jobs + 2 * i - 1]
    local length = records == '' and call('STRLEN', log) or call('APPEND', log, records)
    -- The check of the offset. It seldom fails, so undoing costs less than asking first.
    if length ~= fields[jobs + 2 * i] then
      for j = 1, i do
        log, records = logs .. fields[j], fields[jobs + 2 * j - 1]
        if records ~= '' then
          call('SET', log, call('GET', log):sub(1, -#records - 1), 'KEEPTTL')
        end
      end
      return false
    end
  end

  today, publisher = stamp:match('^(%d+) (%u+)') -- This spares two commands.
  local name, frame, amount, digits
  for _ = 1, gateways do
    name, frame, position = read('>Hc0Ic0', data, position)
    signal('frames:' .. name, frame)
  end
  for _ = 1, keys do
    name, amount, digits, position = read('>Ic0IBc0', data, position)
    add_usage(name, queue, 'completion_tokens', amount, digits)
  end
  local tokens = data:sub(position)
  if tokens ~= '0' then -- The commits that go on to commit.lua renew this key.
    redis.pcall('HINCRBY', totals_key(queue), 'generated_tokens', tokens)
  end
  return true
end

local refused = data ~= '' and not append_permitted()
if data ~= '' and not (refused or ARGV[5]) then
  return 0
end
