-- Renews a gateway's lease, and looks up the jobs that it has not heard from.
-- Returns two numbers for each: its log's length, and 1 while it goes on, else 0.
local gateway, lease = ARGV[1], ARGV[2]
call('ZADD', cell .. 'gateways', now() + lease, gateway)
signal('frames:' .. gateway, '') -- A dead subscription raises nothing by itself.
local found = {}
for i = 3, #ARGV do
  local id = ARGV[i]
  local state = get(id, 'state').state
  if state == 'ended' then -- A slow client is still reading it.
    call('EXPIRE', cell .. 'job:' .. id, 10, 'GT')
    call('EXPIRE', cell .. 'log:' .. id, 10, 'GT')
  end
  table.insert(found, log_length(id))
  table.insert(found, state and state ~= 'ended' and 1 or 0)
end
return found
