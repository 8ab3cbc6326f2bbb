#!lua
-- Adds a chunk to an upload, and with a name completes it. `expected` bytes must still fit.
local id, owner, format, quota, timeout, offset, expected, chunk = unpack(ARGV, 1, 8)
local name, purpose, lifetime = unpack(ARGV, 9, 11)
local key = file_key(id)

local stored = read(key, 'bytes').bytes
if (stored or '0') ~= offset then
  return 'lost'
end
local bytes = #chunk + (stored and 0 or OVERHEAD)
if not fits(bytes + expected, quota) then
  return 'quota'
end
call('HSET', key, 'format', format, 'owner', owner, 'bytes', offset + #chunk)
charge(key, bytes)
if #chunk > 0 then
  call('XADD', cell .. 'content:' .. id, '*', 'data', chunk)
end
if not name then
  call('ZADD', AGENDA, wall_millis() + timeout, id) -- Should its gateway die.
  return 'added'
end
list_file(id, owner, name, purpose, lifetime)
return call('HGETALL', key)
