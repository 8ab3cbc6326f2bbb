-- Adds a chunk to an upload, and with a name completes it. `expected` bytes must still fit.
local id, owner, key_name, storage, format, quota, timeout = unpack(ARGV, 1, 7)
local offset, expected, chunk, name, purpose, lifetime = unpack(ARGV, 8, 13)
local key = file_key(id)

local stored = read(key, 'bytes').bytes
if (stored or '0') ~= offset then
  return 'lost'
end
local bytes = #chunk + (stored and 0 or OVERHEAD)
local refused = refusal(owner, bytes + expected, quota, storage)
if refused then
  return refused
end
accounts.open(owner, key_name, storage)
call('HSET', key, 'format', format, 'owner', owner, 'bytes', offset + #chunk)
charge_file(id, owner, bytes)
if #chunk > 0 then
  call('XADD', cell .. 'content:' .. id, '*', 'data', chunk)
end
if not name then
  call('ZADD', AGENDA, wall_millis() + timeout, id) -- Should its gateway die.
  return 'added'
end
list_file(id, owner, name, purpose, lifetime)
return call('HGETALL', key)
