#!lua
-- Makes a batch of a file. Its lines will be copied, so it takes that much of the quota again.
local id, owner, format, quota, file, window, lifetime, terms = unpack(ARGV)
if not is_listed(file, owner) then
  return 'lost'
end
local key, bytes = batch_key(id), read(file_key(file), 'bytes').bytes + OVERHEAD
if not fits(bytes, quota) then
  return 'quota'
end
local created = call('TIME')[1]
call('HSET', key, 'format', format, 'owner', owner, 'file', file, 'terms', terms,
  'lifetime', lifetime, 'created_at', created, 'expires_at', created + window)
note_format(format)
charge(key, bytes)
call('HINCRBY', file_key(file), 'readers', 1)
call('ZADD', cell .. 'batches:' .. owner, 0, id)
enter(id, 'validate', 0)
return call('HGETALL', key)
