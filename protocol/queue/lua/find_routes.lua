#!lua flags=no-writes
-- For each digest of a prefix, the numbers of the shards that note_route.lua has noted under it.
local newer = call('HMGET', cell .. 'routes:1:newer', unpack(ARGV))
local older = call('HMGET', cell .. 'routes:1:older', unpack(ARGV))
for i = 1, #ARGV do
  newer[i] = (newer[i] or '') .. (older[i] or '')
end
return newer
