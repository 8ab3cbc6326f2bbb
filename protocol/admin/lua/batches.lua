#!lua flags=no-writes
-- The inbox's length, the reports of runs, some inbox batches, and some batches of files: one
-- owner's, if one is given.
local count, owner = tonumber(ARGV[1]), ARGV[2]
local AGENDA = 256

local runs = {}
local reported = redis.pcall('ZRANGE', cell .. 'runs:reported', 0, count - 1, 'REV', 'WITHSCORES')
for i = 1, #reported, 2 do
  local report = redis.pcall('HGET', cell .. 'runs', reported[i])
  if type(report) == 'string' then
    table.insert(runs, { reported[i], reported[i + 1], report })
  end
end

local named, pairs_of_names = {}, call('HRANDFIELD', cell .. 'named', count, 'WITHVALUES')
for i = 1, #pairs_of_names, 2 do
  local id = pairs_of_names[i + 1]
  local counts = call('HMGET', cell .. 'batch:' .. id, 'added', 'left', 'errors_lines')
  table.insert(named, { pairs_of_names[i], id, counts[1] or 0, counts[2] or 0, counts[3] })
end

local filed, seen = {}, {}
local function add(ids)
  local limit = #filed + count
  for _, id in ipairs(ids) do
    local key = cell .. 'batch:' .. id
    local holder = not seen[id] and #filed < limit and call('HGET', key, 'owner')
    if holder and holder == (owner or holder) then
      seen[id] = true
      table.insert(filed, { id, call('HGETALL', key) })
    end
  end
end

-- No index holds every owner's batches but this one, in which those that run fall due first.
add(call('ZRANGE', cell .. 'agenda', 0, AGENDA - 1))
if owner then
  add(call('ZRANGE', cell .. 'batches:' .. owner, 0, count - 1, 'REV'))
else
  add(call('ZRANGE', cell .. 'agenda', 0, AGENDA - 1, 'REV'))
end
local inbox = redis.pcall('XLEN', cell .. 'inbox') -- A producer may have put anything there.
return { type(inbox) == 'number' and inbox or 0, wall_micros(), runs, named, filed }
