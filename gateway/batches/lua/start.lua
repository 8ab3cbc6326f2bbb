-- Makes jobs of waiting lines. They have no route to a gateway, and an owner that no API key is.
local model, queue, timeout = unpack(ARGV, 1, 3)
local max_jobs, max_bytes = tonumber(ARGV[4]), tonumber(ARGV[5])
local started = 0

for i = 6, #ARGV, 8 do
  local batch, key, id, format, body, image_data, view, custom_id = unpack(ARGV, i, i + 7)
  if not has_room(queue, #body + #image_data + #view, max_jobs, max_bytes) then
    break
  end
  local is_halted = read(batch_key(batch), 'halt').halt
  if not is_halted and call('ZREM', cell .. 'waiting:' .. batch, key) == 1 then
    enqueue(id, queue, format, body, image_data, view, 'batch:' .. queue, timeout)
    set(id, 'gateway', '', 'batch', batch, 'line', key, 'model', model, 'custom_id', custom_id)
    set(id, 'arrival', wall_micros() + started) -- A tie would lose the order of the lines.
    call('SADD', cell .. 'running:' .. batch, id)
    started = started + 1
  end
end
if started > 0 then
  call('PUBLISH', cell .. 'queue:' .. queue, '')
end
return started
