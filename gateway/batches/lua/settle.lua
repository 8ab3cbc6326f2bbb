-- Writes each result and retires its line, unless somebody has. A line with no job must be waiting.
-- The side 'again' sends a job's line back to wait.
local expiry = ARGV[1]
local USAGE = { 'input_tokens', 'cached_tokens', 'output_tokens', 'reasoning_tokens' }
local COUNTERS = { 'prompt_tokens', 'cached_tokens', 'completion_tokens' }
local touched, spent = {}, {}

-- Here, and not as its log grows, a line counts once however many jobs it has taken.
local function count_usage(job_id, side, first)
  local job = get(job_id, 'key', 'queue')
  add_usage(job.key, job.queue, 'requests', side == 'output' and 1 or 0)
  for offset, counter in ipairs(COUNTERS) do
    add_usage(job.key, job.queue, counter, tonumber(ARGV[first + offset - 1]))
  end
end

for i = 2, #ARGV, 9 do
  local id, key, job_id, side, result = unpack(ARGV, i, i + 4)
  local has_job = job_id ~= ''
  local index = cell .. (has_job and 'ended' or 'waiting:' .. id)
  if call('ZREM', index, has_job and job_id or key) == 1 then
    local name = read(batch_key(id), 'name').name
    if side == 'again' then
      wait(id, key, get(job_id, 'model').model)
    else
      retire(id, name, key, side, result)
      touched[id] = name
    end
    if side == 'output' and not name then
      for offset, field in ipairs(USAGE) do
        call('HINCRBY', batch_key(id), field, ARGV[i + 4 + offset])
      end
    end
    if has_job then
      count_usage(job_id, side, i + 5)
      spent[#spent + 1] = cell .. 'job:' .. job_id
      call('SREM', cell .. 'running:' .. id, job_id)
      call('UNLINK', cell .. 'job:' .. job_id, cell .. 'log:' .. job_id)
    end
  end
end
for id, name in pairs(touched) do
  if name then
    tidy(id, name, expiry)
  else
    finalise_if_answered(id)
    hold_batch(id)
  end
end
for _, key in ipairs(spent) do -- Last, or an owner could hold nothing between a job and its result.
  accounts.release(key)
end
