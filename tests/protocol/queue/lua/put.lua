-- Queues a job in the shard that a test chose, where a gateway would choose by itself.
local id, format, body, images, batch = unpack(ARGV)
enqueue(id, 'm', format, body, images, '', '', 60000)
set(id, 'gateway', '', 'key', '', 'retention', 60000)
if batch ~= '' then
  set(id, 'batch', batch)
end
