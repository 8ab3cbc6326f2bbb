-- What each owner has in Redis. Follows common.lua in every script, which calls these.

function accounts.enqueued(id, owner, size)
  call('SADD', cell .. 'open:' .. owner, id)
end

function accounts.appended(id, bytes)
end

function accounts.finished(id, outcome)
  call('SREM', cell .. 'open:' .. get(id, 'owner').owner, id)
end
