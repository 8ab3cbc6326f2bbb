#!lua
-- Notes that a shard was sent some prefixes, in a hash that replaces the older one once it is full.
local shard, digests = ' ' .. ARGV[1] .. ' ', { unpack(ARGV, 2) }
local newer, older = cell .. 'routes:1:newer', cell .. 'routes:1:older'
local MOST_ENTRIES, LIFETIME = 65536, 3600
for i, noted in ipairs(call('HMGET', newer, unpack(digests))) do
  if not (noted and noted:find(shard, 1, true)) then
    call('HSET', newer, digests[i], (noted or '') .. shard)
  end
end
call('EXPIRE', newer, LIFETIME)
if call('HLEN', newer) >= MOST_ENTRIES then
  call('UNLINK', older)
  call('RENAME', newer, older)
end
