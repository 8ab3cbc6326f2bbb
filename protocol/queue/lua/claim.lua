-- Claims prepared jobs, class by class and in order of arrival, while they fit.
-- Each class has three arguments: free slots, free tokens, and the wait after which its first job
-- is taken although it does not fit (negative for never).
-- Returns the claimed jobs, and a count that is 0 if no other waits.
local worker, token, lease, pool, prefix_lifetime = unpack(ARGV, 1, 5)
local max_length, probation = tonumber(ARGV[6]), tonumber(ARGV[7])
local newest_format = tonumber(ARGV[8])
local SCAN, STRIKES_TO_RUN_ALONE = 128, 2
local LONGEST_RESERVATION = 10000 -- Milliseconds after which any worker may take a job.
local claimed, slots_taken, tokens_taken, left = {}, 0, 0, 0

local function load(member, more)
  local slots = call('HGET', cell .. 'pool:' .. pool, member)
  return slots and (call('SCARD', cell .. 'held:' .. member) + more) / slots
end

-- A job waits for the worker that offer.lua chose. After its patience, one that is no busier may
-- take it, and any may once the chosen one has passed it for lack of room.
local function may_take(job, waited)
  if not job.worker or job.worker == worker then
    return true
  elseif waited < tonumber(job.patience) then
    return false
  end
  local theirs = is_alive(job.worker) and load(job.worker, 0)
  return not theirs or job.passed == job.worker or waited >= LONGEST_RESERVATION
    or (load(worker, 1) or 0) <= theirs
end

local function pass(id, job)
  if job.worker == worker then
    set(id, 'passed', worker)
  end
end

-- Notes where this worker's part of the log begins, for protocol/queue/log_reader.py.
local function note_writer(id)
  local earlier, start = get(id, 'shifts').shifts, ' ' .. log_length(id) .. ' '
  set(id, 'shifts', (earlier or ''):gsub(start .. '%S+$', '') .. start .. worker)
  if earlier then
    append(id, 0, '')
  end
end

-- A job's first claim ends its wait, and each later one is a takeover.
local function count_claim(id)
  local job = get(id, 'queue', 'deaths', 'deaths_at_claim')
  local deaths = job.deaths or '0'
  if job.deaths_at_claim then
    tally(job.queue, 'takeovers:' .. (deaths == job.deaths_at_claim and 'handover' or 'death'), 1)
  else
    observe(id, 'queue')
  end
  set(id, 'deaths_at_claim', deaths)
end

local function take(ready, id, job, alone)
  call('ZREM', ready, id)
  if job.worker ~= worker then
    note_prefixes(pool, get(id, 'prefixes').prefixes, worker, prefix_lifetime)
  end
  grant(id, 'running', worker, token, lease)
  local log = call('GET', cell .. 'log:' .. id) or ''
  note_writer(id)
  count_claim(id)
  slots_taken, tokens_taken = slots_taken + job.choices, tokens_taken + job.tokens
  local images = job.pictures and select(2, stored_job(id)) or ''
  local trace = get(id, 'trace').trace or '' -- With the stage that `grant` has added.
  table.insert(claimed, { id, log, alone and 1 or 0, images, job.batch or '', trace })
end

for class = 0, (#ARGV - 8) / 3 - 1 do
  local slots, tokens = tonumber(ARGV[9 + 3 * class]), tonumber(ARGV[10 + 3 * class])
  local overdue = tonumber(ARGV[11 + 3 * class])
  local ready = cell .. 'ready:' .. pool .. ':' .. class
  for _, id in ipairs(call('ZRANGE', ready, 0, SCAN - 1)) do
    local job = get(id, 'choices', 'tokens', 'length', 'true_length', 'format', 'worker', 'since',
      'patience', 'passed', 'strikes', 'mark', 'pictures', 'batch', 'refused:' .. worker)
    local waited = job.since and now() - job.since
    if not waited then
      call('ZREM', ready, id)
    elseif tonumber(job.true_length or job.length) > max_length
      or tonumber(job.format) > newest_format or job['refused:' .. worker] then
      pass(id, job)
    elseif may_take(job, waited) then
      local fits = slots_taken + job.choices <= slots and tokens_taken + job.tokens <= tokens
      if not fits and (#claimed > 0 or overdue < 0 or waited < overdue) then
        pass(id, job)
        break
      end
      local has_strikes = tonumber(job.strikes or 0) >= STRIKES_TO_RUN_ALONE
      if has_strikes and log_length(id) < job.mark + probation then
        if #claimed == 0 then
          take(ready, id, job, true)
        end
        publish()
        return { claimed, 1 }
      end
      take(ready, id, job, false)
    end
  end
  left = left + call('ZCARD', ready)
end
publish()
return { claimed, left }
