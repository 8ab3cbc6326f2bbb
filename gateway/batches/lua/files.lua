-- A file is a record, and a stream of its content. Until it has a `name` it is still an upload.

local OVERHEAD = 1024 -- What a file or a batch counts towards the quota, besides its bytes.

local function file_key(id)
  return cell .. 'file:' .. id
end

-- Why an owner may not add `bytes` of files: 'quota', or a shortage of memory. Nil if it may.
local function refusal(owner, bytes, quota, storage)
  local is_over = (call('HGET', TOTALS, 'stored') or 0) + bytes > tonumber(quota)
  if is_over and not accounts.is_within_share(owner, bytes, quota) then
    return 'quota'
  end
  return accounts.refusal(owner, bytes, storage)
end

-- Counts bytes towards the quota, in the name of a file's record or a batch's.
local function charge(key, bytes)
  call('HINCRBY', key, 'charged', bytes)
  call('HINCRBY', TOTALS, 'stored', bytes)
end

local function charge_file(id, owner, bytes)
  charge(file_key(id), bytes)
  accounts.hold(owner, file_key(id), tonumber(read(file_key(id), 'charged').charged))
end

local function refund(key)
  charge(key, 0 - (read(key, 'charged').charged or 0))
end

local function list_file(id, owner, name, purpose, lifetime)
  local created = call('TIME')[1]
  call('HSET', file_key(id), 'name', name, 'purpose', purpose, 'created_at', created,
    'expires_at', created + lifetime)
  call('ZADD', cell .. 'files:' .. owner, 0, id)
  call('ZADD', AGENDA, (created + lifetime) * 1000, id)
end

-- The content stays for as long as a batch has yet to read it.
local function drop_file(id)
  local file = read(file_key(id), 'owner', 'readers')
  call('ZREM', AGENDA, id)
  if not file.owner then
    return
  end
  call('ZREM', cell .. 'files:' .. file.owner, id)
  if tonumber(file.readers or 0) > 0 then
    call('HSET', file_key(id), 'deleted', 1)
  else
    refund(file_key(id))
    accounts.release(file_key(id))
    call('UNLINK', file_key(id), cell .. 'content:' .. id)
  end
end

local function stop_reading(id)
  call('HINCRBY', file_key(id), 'readers', -1)
  if read(file_key(id), 'deleted').deleted then
    drop_file(id)
  end
end

local function is_listed(id, owner)
  return call('ZSCORE', cell .. 'files:' .. owner, id)
    and read(file_key(id), 'expires_at').expires_at * 1000 > wall_millis()
end
