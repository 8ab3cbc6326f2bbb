-- Makes jobs of waiting lines. They have no route to a gateway, and an owner that no API key is,
-- but each is charged to its batch's. Returns 1 for each line that it started, else 0.
local model, queue, timeout = unpack(ARGV, 1, 3)
local max_jobs, max_bytes = tonumber(ARGV[4]), tonumber(ARGV[5])
local started, count, is_full = {}, 0, false

for i = 6, #ARGV, 11 do
  local batch, key, id, format, body, image_data, view, reserved = unpack(ARGV, i, i + 7)
  local custom_id, name, storage = unpack(ARGV, i + 8, i + 10)
  local tenant, size = owner_of(batch), #body + #image_data + #view
  is_full = is_full or not accounts.has_place(queue, size, max_jobs, max_bytes)
  local starts = not is_full and not read(batch_key(batch), 'halt').halt
    and not accounts.is_paused(tenant) and call('ZREM', cell .. 'waiting:' .. batch, key) == 1
  if starts then
    accounts.open(tenant, name, storage)
    reserved = accounts.reservable(tenant, size + JOB_OVERHEAD + reserved)
    set(id, 'tenant', tenant, 'key', name, 'reserved', reserved)
    enqueue(id, queue, format, body, image_data, view, 'batch:' .. queue, timeout)
    set(id, 'gateway', '', 'batch', batch, 'line', key, 'model', model, 'custom_id', custom_id)
    call('SADD', cell .. 'running:' .. batch, id)
    count = count + 1
  end
  started[#started + 1] = starts and 1 or 0
end
if count > 0 then
  roster.wake_takers(queue, count)
end
return started
