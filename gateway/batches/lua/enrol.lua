-- Brings up to date the name and the limit on storage of an owner whose lines wait for room.
local owner, name, storage = unpack(ARGV)
if held_by(owner) > 0 then
  accounts.open(owner, name, storage)
end
