-- Appends to each job's log, behind the fence, if the log is as long as its worker believes.
-- This continues append.lua. Returns the stamp, 1 if that script refused, and for each job here its
-- log's real length, or -1 where the claim no longer holds, and any permit.
local STAMP_LIFETIME = 5e6 -- Microseconds. An earlier release adds a route and leaves the stamp.
local LONGEST_PERMIT = 2 ^ 15 -- Bytes.
if not stamp then -- It names its day, and so must not outlive it.
  local start = wall_micros() -- A counter would repeat after a failover.
  local left = math.min(STAMP_LIFETIME, MICROS_A_DAY - start % MICROS_A_DAY)
  stamp = string.format('%d %s %d', start / MICROS_A_DAY, publish_command(), start)
  call('SET', permits_key(worker), stamp, 'PX', math.ceil(left / 1000))
end
local reply = { stamp, refused and 1 or 0 }
local USAGE = { requests = 'requests', prompt_tokens = 'prompt_tokens',
  cached_tokens = 'cached_tokens', generated_tokens = 'completion_tokens' }
local BATCHES = {} -- In place of a key's name. A line's usage is counted with its result.

local sums = {} -- By the name of a key, and then of a counter.

-- Adds up what the records count: see protocol/metrics/recording.py. Returns their tokens.
local function enter(id, entries, sum)
  local tokens = 0
  for name, amount in string.gmatch(entries, '(%S+) (%d+)') do
    if name == 'first' then
      observe(id, 'first_token')
    else
      sum[name] = (sum[name] or 0) + amount
      if name == 'generated_tokens' or name == 'prompt_tokens' then
        tokens = tokens + amount
      end
    end
  end
  return tokens
end

-- A last record, as `final_record` in protocol/records.py makes one of a `Failed`.
local function out_of_storage()
  local message = "The reply outgrew the share of Redis's memory that this API key may hold."
  local payload = cmsgpack.pack({ { 6, 429, 'storage', message } })
  return struct.pack('>I4I4', #payload, 0) .. payload
end

for i = 5, #ARGV, 6 do
  local id, token, offset, records, entries, outcome = unpack(ARGV, i, i + 5)
  local claim, key, batch, token_rate, routes =
    unpack(call('HMGET', cell .. 'job:' .. id, 'claim', 'key', 'batch', 'token_rate', 'routes'))
  local length = claim == token and log_length(id) or -1
  local result = { length }
  if length == tonumber(offset) and #records > 0 then
    append(id, length, records, routes)
    length = length + #records
    result[1] = length
    key = batch and BATCHES or key or UNKNOWN_KEY
    local sum = sums[key] or { requests = 0 }
    sums[key] = sum
    local tokens = enter(id, entries, sum)
    if token_rate then
      accounts.spend_tokens(id, tokens)
    end
    if outcome ~= '' then
      sum.requests = sum.requests + (outcome == 'completed' and 1 or 0)
      finish(id, outcome) -- XACK ignores ownership, so it too runs behind the fence.
    elseif accounts.must_stop(id) then
      abort(id, out_of_storage(), 'rejected')
      result[1] = -1
    elseif not token_rate then -- Each token of such a job is taken from its key's bucket.
      local limit = accounts.next_measure(id, length, LONGEST_PERMIT)
      result = { length, limit, routes or '', not batch and key }
    end
  end
  table.insert(reply, result)
end
publish()
for key, sum in pairs(sums) do
  for name, amount in pairs(sum) do
    if name ~= 'requests' then -- `finish` has counted these, by their outcome.
      tally(queue, name, amount)
    end
    if USAGE[name] and key ~= BATCHES then
      add_usage(key, queue, USAGE[name], amount)
    end
  end
end
return reply
