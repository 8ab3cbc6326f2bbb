-- Withdraws the names of a model that has no live worker, and ends some of its jobs.
-- Returns how many it ended and how many are left, or nil if the model has a worker.
-- With no `final_record` it only looks for a worker.
local model, queue, final_record = unpack(ARGV)
local JOBS, BYTES = 256, 2 ^ 23 -- Of one call. Reading an entry copies its job.
local stream = cell .. 'queue:' .. queue

for _, worker in ipairs(call('ZRANGE', cell .. 'workers', 0, -1)) do
  local report = cjson.decode(call('GET', cell .. 'worker:' .. worker) or 'null')
  local takes_its_jobs = roster.offer_of(worker, roster.kinds_of('queue', queue)) -- As an alias's.
  if type(report) == 'table' and (report.model == model or takes_its_jobs) then
    return nil
  end
end

if not final_record then
  return 1
end

local cards = call('HGETALL', cell .. 'models')
for i = 1, #cards, 2 do
  if cjson.decode(cards[i + 1]).card.queue == model then
    call('HDEL', cell .. 'models', cards[i])
  end
end

local ended, bytes = 0, 0
for _ = 1, JOBS do
  local entry = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  if not entry then
    call('DEL', stream)
    call('HDEL', cell .. 'bytes', queue)
    break
  end
  local id = entry[2][2]
  local job = get(id, 'entry', 'size')
  if job.entry == entry[1] then -- Or no gateway wrote it.
    abort(id, final_record, 'rejected')
    ended, bytes = ended + 1, bytes + job.size
  end
  call('XDEL', stream, entry[1])
  if bytes > BYTES then
    break
  end
end
publish()
return { ended, call('XLEN', stream) }
