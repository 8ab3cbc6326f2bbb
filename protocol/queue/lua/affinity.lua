-- Which worker last ran a prefix. `prefixes` is one hash per block of a prompt, end to end.
local HASH = 16

local function prefix_key(pool, prefixes, blocks)
  return cell .. 'prefix:' .. pool .. ':' .. prefixes:sub((blocks - 1) * HASH + 1, blocks * HASH)
end

-- Returns the worker with the longest known prefix, and its length in blocks.
local function prefix_holder(pool, prefixes)
  for blocks = #prefixes / HASH, 1, -1 do
    local worker = call('GET', prefix_key(pool, prefixes, blocks))
    if worker then
      return worker, blocks
    end
  end
  return nil, 0
end

-- Notes the whole prompt, for its next turn, and a few shorter prefixes, for its siblings.
local function note_prefixes(pool, prefixes, worker, lifetime)
  local blocks, back = #prefixes / HASH, 0
  while back < blocks do
    call('SET', prefix_key(pool, prefixes, blocks - back), worker, 'PX', lifetime)
    back = back * 2 + 1
  end
end
