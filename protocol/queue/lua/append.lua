-- The start of a commit: appends the records that permits cover, all or none of them. See
-- protocol/queue/commit.py. Most commits end here, before the rest of the prelude is even defined.
local queue, worker = ARGV[1], ARGV[2]
local stamp = call('GET', permits_key(worker))

-- Returns the places of the jobs whose permits no longer hold, and then changes nothing.
local function append_permitted(ids, gateways, tokens, usage)
  local refused, data, position = {}, ARGV[5], 1
  -- The fence. A job leaves this set with its claim, and drops the stamp if it comes back.
  local held = call('SMISMEMBER', cell .. 'held:' .. worker, unpack(ids))
  local is_current = stamp == ARGV[3]
  for i = 1, #ids do
    if held[i] == 0 or not is_current then
      table.insert(refused, i)
    end
  end
  if #refused > 0 then
    return refused
  end

  local logs, read = cell .. 'log:', struct.unpack
  for i = 1, #ids do
    local expected, records
    expected, records, position = read('>I4I2c0', data, position)
    local log = logs .. ids[i]
    -- The check of the offset. It is seldom wrong, so undoing costs less than asking first.
    if (records == '' and call('STRLEN', log) or call('APPEND', log, records)) ~= expected then
      position = 1
      for j = 1, i do
        expected, records, position = read('>I4I2c0', data, position)
        log = logs .. ids[j]
        if records ~= '' then
          call('SET', log, string.sub(call('GET', log), 1, -#records - 1), 'KEEPTTL')
        end
      end
      for j = 1, #ids do
        refused[j] = j
      end
      return refused
    end
  end

  for i = 1, #gateways do
    local frame
    frame, position = read('>I4c0', data, position)
    signal('frames:' .. gateways[i], frame)
  end
  if tokens ~= '0' then -- The commits that go on to commit.lua renew this key.
    redis.pcall('HINCRBY', totals_key(queue), 'generated_tokens', tokens)
  end
  for name, amount in pairs(usage) do
    add_usage(name, queue, 'completion_tokens', amount)
  end
  return refused
end

local refused = ARGV[5] == '' and {} or append_permitted(unpack(cmsgpack.unpack(ARGV[4])))
if not ARGV[6] then
  return { stamp, refused }
end
