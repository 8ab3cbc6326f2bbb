-- Counts the dead letters, and lists some that precede an entry, newest first, without their jobs.
-- Reading an entry copies its job, so a page also ends after a budget of bytes.
local before, count = ARGV[1], tonumber(ARGV[2])
local rows, bytes = {}, 2 ^ 20
while #rows < count and bytes > 0 do
  local entry = call('XREVRANGE', cell .. 'dead', before, '-', 'COUNT', 1)[1]
  if not entry then
    break
  end
  local letter = {}
  for i = 1, #entry[2], 2 do
    letter[entry[2][i]] = entry[2][i + 1]
  end
  table.insert(rows, { entry[1], letter.id, letter.queue, letter.state or '', letter.deaths or 0 })
  before, bytes = '(' .. entry[1], bytes - #letter.job
end
return { call('XLEN', cell .. 'dead'), rows }
