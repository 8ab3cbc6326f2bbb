#!lua flags=no-writes
-- Counts the dead letters, and lists some that precede an entry, newest first, without their jobs.
-- Reading an entry copies its job, so a page also ends after a budget of bytes.
-- Also returns a stamp that changes with the letters. A reader that gives it back gets no rows.
local before, count, known = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local total = call('XLEN', cell .. 'dead')
local stamp = total .. ' ' .. call('PEXPIRETIME', cell .. 'dead') -- Each new letter renews this.
local rows, bytes = {}, 2 ^ 20
while stamp ~= known and #rows < count and bytes > 0 do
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
return { total, stamp, rows }
