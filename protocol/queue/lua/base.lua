-- Begins every script. docs/architecture.md lists the keys.
-- A script defines its functions anew at each call, so this has only what append.lua needs.

local call = redis.call
local cell = KEYS[1] -- The prefix of every key. Its hash tag keeps them all in one slot.

-- A cluster would send PUBLISH to every node.
local publisher
local function publish_command()
  if not publisher then
    local sharded = string.find(cell, '#', 1, true) or call('EXISTS', cell .. 'shards:1') == 1
    publisher = sharded and 'SPUBLISH' or 'PUBLISH'
  end
  return publisher
end

-- Publishes on one of the shard's channels.
local function signal(channel, message)
  call(publish_command(), cell .. channel, message)
end

local function wall_micros()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end

local function totals_key(queue)
  return cell .. 'totals:1:' .. queue
end

-- The stamp of a worker's permits: see protocol/queue/commit.py. To delete it ends them all.
local function permits_key(worker)
  return cell .. 'permits:' .. worker
end

local MICROS_A_DAY, USAGE_DAYS, UNKNOWN_KEY = 86400e6, 400, 'unknown'
local today

-- Adds to a key's usage: see protocol/metrics/usage.py. An earlier release's job names no key.
-- Lua is slow to make `digits` of an amount, so a caller that has them passes them too.
local function add_usage(name, queue, counter, amount, digits)
  if amount == 0 then
    return
  end
  today = today or math.floor(wall_micros() / MICROS_A_DAY)
  local field = counter .. ':' .. queue .. ':' .. (name or UNKNOWN_KEY)
  local day, total = cell .. 'usage:1:' .. today, cell .. 'usage:1:total'
  call('HINCRBY', total, field, digits or amount)
  if call('HINCRBY', day, field, digits or amount) == amount then
    call('EXPIREAT', day, (today + USAGE_DAYS) * 86400)
    call('EXPIREAT', total, (today + USAGE_DAYS) * 86400)
  end
end
