-- Ties each key's name to an owner, once and for good, and notes its terms under that owner.
-- For each name it takes the owner that it asks for ('' for none yet), the one that it gets if
-- another name has that, and its terms. Returns the owners, with '' for a name that has none.
local owners, terms = KEYS[2], KEYS[3]
local bound = {}
for i = 1, #ARGV, 4 do
  local name, wanted, spare, own_terms = unpack(ARGV, i, i + 3)
  local owner = call('HGET', owners, name)
  if not owner and wanted ~= '' then
    owner = call('HEXISTS', terms, wanted) == 1 and spare or wanted
    call('HSET', owners, name, owner)
  end
  if owner and call('HGET', terms, owner) ~= own_terms then
    call('HSET', terms, owner, own_terms)
  end
  bound[#bound + 1] = owner or ''
end
return bound
