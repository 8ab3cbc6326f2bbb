-- Hands jobs back, given as pairs of id and token. This counts as no death.
local context = ARGV[1] -- What they have turned out to need, if anything.
for i = 2, #ARGV, 2 do
  local id = ARGV[i]
  if holds(id, ARGV[i + 1]) then
    if context ~= '' then
      set(id, 'context', context)
    end
    requeue(id)
  end
end
