-- Drops a dead letter's retry, if that is still the given one. With `discard`, the letter goes too,
-- and any retry with it.
local entry, id, discard, final_record = unpack(ARGV)
local retry = call('GET', cell .. 'retry:' .. entry)
if retry and (retry == id or discard == '1') then
  abort(retry, final_record)
  call('UNLINK', cell .. 'retry:' .. entry)
  -- Another operator may be following the same retry.
  call('EXPIRE', cell .. 'job:' .. retry, 10)
  call('EXPIRE', cell .. 'log:' .. retry, 10)
end
if discard == '1' then
  call('XDEL', cell .. 'dead', entry)
  call('UNLINK', cell .. 'album:' .. entry)
end
