-- Acts on a file, an upload or a batch whose time has come.
local id, attempt, verdict = unpack(ARGV)
local batch = read(batch_key(id), 'stage', 'attempt', 'owner')
if not batch.stage then
  if (read(file_key(id), 'expires_at').expires_at or 0) * 1000 <= wall_millis() then
    drop_file(id)
  end
elseif batch.attempt ~= attempt then
  return -- It has moved on since.
elseif batch.stage == 'run' then
  halt(id, 'expired', verdict)
  call('ZREM', AGENDA, id) -- Its last result puts it back.
elseif batch.stage == 'done' then
  call('ZREM', cell .. 'batches:' .. batch.owner, id)
  call('ZREM', AGENDA, id)
  call('DEL', batch_key(id))
  accounts.release(batch_key(id))
end
