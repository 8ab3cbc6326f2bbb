#!lua flags=no-writes
-- Lists each owner that holds memory: its name if known, its bytes, its limit, and 1 if it is full.
local rows, held = {}, call('HGETALL', HELD)
for i = 1, #held, 2 do
  local limit, name = accounts.terms(held[i])
  local is_full = accounts.is_paused(held[i]) or accounts.job_refusal(held[i], 0)
  rows[#rows + 1] = { held[i], name, tonumber(held[i + 1]), limit, is_full and 1 or 0 }
end
return rows
