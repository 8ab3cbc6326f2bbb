-- Adding a job to its model's queue. The caller sets the job's other fields, and wakes the workers.

local function has_room(queue, size, max_jobs, max_bytes)
  local waiting = call('XLEN', cell .. 'queue:' .. queue)
  local bytes = call('HGET', cell .. 'bytes', queue) or 0
  return waiting < max_jobs and (waiting == 0 or bytes + size <= max_bytes)
end

local function enqueue(id, queue, format, body, album, view, owner, timeout)
  local stream, size = cell .. 'queue:' .. queue, #body + #album + #view
  local fields = { 'id', id, 'format', format, 'job', body }
  if album ~= '' then
    fields[7], fields[8] = 'pictures', album
    set(id, 'pictures', 1)
  end
  local entry = call('XADD', stream, '*', unpack(fields))
  set(id, 'state', 'queued', 'queue', queue, 'entry', entry, 'format', format, 'size', size,
    'arrival', wall_micros(), 'owner', owner, 'view', view, 'timeout', timeout)
  call('ZADD', cell .. 'due', now() + timeout, id)
  call('HINCRBY', cell .. 'bytes', queue, size)
  call('SADD', cell .. 'open:' .. owner, id)
end
