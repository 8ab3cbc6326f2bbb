-- Appends to each job's log, behind the fence, if the log is as long as its worker believes.
-- Returns each log's real length, or -1 where the claim no longer holds.
local queue, lengths, sums = ARGV[1], {}, {}

-- What the records add to the totals: see protocol/metrics/recording.py.
local function enter(id, entries)
  for name, amount in string.gmatch(entries, '(%S+) (%d+)') do
    if name == 'first' then
      observe(id, 'first_token')
    else
      sums[name] = (sums[name] or 0) + amount
    end
  end
end

for i = 2, #ARGV, 6 do
  local id, token, offset, records, entries, outcome = unpack(ARGV, i, i + 5)
  local length = -1
  if holds(id, token) then
    length = log_length(id)
    if length == tonumber(offset) and #records > 0 then
      append(id, length, records)
      length = length + #records
      enter(id, entries)
      if outcome ~= '' then
        finish(id, outcome) -- XACK ignores ownership, so it too runs behind the fence.
      end
    end
  end
  table.insert(lengths, length)
end
publish()
for name, amount in pairs(sums) do
  tally(queue, name, amount)
end
return lengths
