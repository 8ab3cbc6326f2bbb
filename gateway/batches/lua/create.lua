-- Makes a batch of a file. Its lines will be copied, so it takes that much of the quota again.
local id, owner, key_name, storage, format, quota = unpack(ARGV, 1, 6)
local file, window, lifetime, terms = unpack(ARGV, 7, 10)
if not is_listed(file, owner) then
  return 'lost'
end
local key, bytes = batch_key(id), read(file_key(file), 'bytes').bytes + OVERHEAD
local refused = refusal(owner, bytes, quota, storage)
if refused then
  return refused
end
accounts.open(owner, key_name, storage)
local created = call('TIME')[1]
call('HSET', key, 'format', format, 'owner', owner, 'file', file, 'terms', terms,
  'lifetime', lifetime, 'created_at', created, 'expires_at', created + window)
note_format(format)
charge(key, bytes)
call('HINCRBY', file_key(file), 'readers', 1)
call('ZADD', cell .. 'batches:' .. owner, 0, id)
enter(id, 'validate', 0)
hold_batch(id)
return call('HGETALL', key)
