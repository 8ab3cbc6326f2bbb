-- Moves entries out of the inbox. Whoever deletes an entry is the one who acts on it.
local format, expiry, verdict = unpack(ARGV, 1, 3)
local touched = {}

local function open(name, entry)
  local id = call('HGET', cell .. 'named', name)
  if not id then
    id = 'inbox-' .. entry
    call('HSET', cell .. 'named', name, id)
    call('HSET', batch_key(id), 'format', format, 'name', name, 'errors_lines', 0)
    note_format(format)
    if call('EXISTS', cell .. 'results:' .. name) == 0 then -- The name starts afresh.
      call('UNLINK', seen_key(id, name))
    end
  end
  touched[id] = name
  return id
end

for i = 4, #ARGV, 8 do
  local entry, kind, name = unpack(ARGV, i, i + 2)
  if call('XDEL', cell .. 'inbox', entry) == 1 then
    if kind == 'line' then
      add_line(open(name, entry), name, unpack(ARGV, i + 3, i + 7))
    elseif kind == 'cancel' then
      local id = call('HGET', cell .. 'named', name)
      if id then
        halt(id, 'cancelled', verdict)
        call('HDEL', cell .. 'named', name) -- Later lines belong to a new batch.
      end
      call('UNLINK', seen_key(id, name))
    end
  end
end
for id, name in pairs(touched) do
  tidy(id, name, expiry)
end
