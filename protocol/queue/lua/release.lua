-- Hands jobs back, given as pairs of id and token. This counts as no death.
local refuser = ARGV[1] -- A worker that must not be given them again, if any.
for i = 2, #ARGV, 2 do
  local id = ARGV[i]
  if holds(id, ARGV[i + 1]) then
    if refuser ~= '' then
      set(id, 'refused:' .. refuser, 1)
    end
    requeue(id)
  end
end
