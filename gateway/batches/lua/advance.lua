-- One step of a batch's task. Returns 0, having done nothing, unless this is the newest attempt at
-- the stage. Each step renews the task's lease.
local id, stage, attempt, lease, step = unpack(ARGV, 1, 5)
local key = batch_key(id)
local batch = read(key, 'format', 'stage', 'attempt', 'owner', 'file', 'added', 'expires_at',
  'lifetime')
if batch.stage ~= stage or batch.attempt ~= attempt then
  return 0
end
local steps, renewed = {}, wall_millis() + lease

local function close(record_lifetime)
  refund(key)
  call('HSET', key, 'ended_at', call('TIME')[1])
  enter(id, 'done', wall_millis() + record_lifetime)
end

local function leave_file()
  stop_reading(batch.file)
  call('SREM', cell .. 'reading:' .. batch.owner, id)
end

function steps.renew() end

function steps.accept(total, model)
  call('HSET', key, 'total', total, 'model', model, 'in_progress_at', call('TIME')[1])
  enter(id, 'feed', renewed)
end

function steps.reject(failure, record_lifetime)
  call('HSET', key, 'failure', failure)
  leave_file()
  close(record_lifetime)
end

-- `first` is how many lines precede these. Any that are already there are skipped.
function steps.add(first)
  for i = 7 + 5 * ((batch.added or 0) - first), #ARGV, 5 do
    add_line(id, false, unpack(ARGV, i, i + 4))
  end
end

-- Its argument is the number of lines.
function steps.run()
  call('UNLINK', seen_key(id, false))
  leave_file()
  enter(id, 'run', batch.expires_at * 1000)
  finalise_if_answered(id)
end

function steps.finalise(output, errors, record_lifetime)
  for side, file in pairs({ output = output, errors = errors }) do
    local bytes = call('HGET', key, side .. '_bytes')
    if bytes then
      call('RENAME', cell .. side .. ':' .. id, cell .. 'content:' .. file)
      call('HSET', file_key(file), 'format', batch.format, 'owner', batch.owner, 'bytes', bytes)
      charge_file(file, batch.owner, bytes + OVERHEAD) -- Finished work is kept, room or not.
      list_file(file, batch.owner, id .. '_' .. side .. '.jsonl', 'batch_output', batch.lifetime)
      call('HSET', key, side .. '_file', file)
    end
  end
  close(math.max(record_lifetime, batch.lifetime * 1000))
end

if (step == 'add' or step == 'run') and tonumber(ARGV[6]) > tonumber(batch.added or 0) then
  return 0 -- Redis has lost lines that it had taken.
end
call('ZADD', AGENDA, renewed, id)
steps[step](ARGV[6], ARGV[7], ARGV[8])
hold_batch(id)
return 1
