#!lua
-- Stores a job's response, once: a later replay of its log must not bring back a deleted one.
local job, log, response = unpack(KEYS, 2, 4)
local expiry, log_retention = unpack(ARGV, 1, 2)
if redis.call('HEXISTS', job, 'settled') == 1 then
  return
end
redis.call('HSET', response, unpack(ARGV, 3))
redis.call('PEXPIRE', response, expiry)
for i = 5, #KEYS do -- A chain's start lasts as long as its end.
  redis.call('PEXPIRE', KEYS[i], expiry, 'GT')
end
if redis.call('EXISTS', job) == 1 then -- Its log no longer has to stand in for the response.
  redis.call('HSET', job, 'settled', 1)
  redis.call('PEXPIRE', job, log_retention, 'LT')
  redis.call('PEXPIRE', log, log_retention, 'LT')
end
