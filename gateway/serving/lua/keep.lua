-- Stores a job's response, once: a later replay of its log must not bring back a deleted one.
-- Returns why there is no room for it, if there is none.
local response = KEYS[2]
local id, owner, expiry, log_retention = unpack(ARGV, 1, 4)
if call('HEXISTS', cell .. 'job:' .. id, 'settled') == 1 then
  return
end
local size = 0
for i = 5, #ARGV do
  size = size + #ARGV[i]
end
local shortage = accounts.refusal(owner, size)
if shortage then
  return shortage
end
call('HSET', response, unpack(ARGV, 5))
call('PEXPIRE', response, expiry)
accounts.hold(owner, response, accounts.measure(response))
accounts.expires(response)
for i = 3, #KEYS do -- A chain's start lasts as long as its end.
  call('PEXPIRE', KEYS[i], expiry, 'GT')
end
settle(id, log_retention)
