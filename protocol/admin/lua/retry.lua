#!lua
-- Queues a dead letter's job under a new id, unless a retry is under way or has yet to be read.
-- Returns that retry's id, or nil if the letter has gone.
local entry, id, queue, format, body, timeout, lifetime = unpack(ARGV)
local ONE_LEFT, NEVER = 3, 2 ^ 40

local earlier = call('GET', cell .. 'retry:' .. entry)
if earlier and get(earlier, 'state').state then
  return earlier
elseif not call('XRANGE', cell .. 'dead', entry, entry)[1] then
  return nil
end
local images = call('GET', cell .. 'album:' .. entry) or ''
enqueue(id, queue, format, body, images, '', 'operator', timeout) -- No API key is that owner.
set(id, 'gateway', '', 'retention', lifetime, 'letter', entry)
-- It has killed workers before: it starts alone, and the next death ends it. See sweep.lua.
set(id, 'strikes', ONE_LEFT, 'mark', NEVER)
call('SET', cell .. 'retry:' .. entry, id, 'PX', lifetime)
roster.wake_takers(queue, 1)
return id
