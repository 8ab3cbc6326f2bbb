# Every gateway reports the whole fleet, so a sum over gateways would count each event once for each.
# These rules keep one copy. `namespace`, where Kubernetes adds it, parts cells of the same name.
#
# A rate is taken before the maximum. The other way round, losing the gateway that was scraped last
# would look like a reset of the counter.
groups:
  - name: tailrace-totals
    rules:
      - record: fleet:tailrace_requests:total
        expr: max by (namespace, cell, model, kind, outcome) (tailrace_requests_total)
      - record: fleet:tailrace_prompt_tokens:total
        expr: max by (namespace, cell, model) (tailrace_prompt_tokens_total)
      - record: fleet:tailrace_cached_tokens:total
        expr: max by (namespace, cell, model) (tailrace_cached_tokens_total)
      - record: fleet:tailrace_generated_tokens:total
        expr: max by (namespace, cell, model) (tailrace_generated_tokens_total)
      - record: fleet:tailrace_takeovers:total
        expr: max by (namespace, cell, model, cause) (tailrace_takeovers_total)
  - name: tailrace-rates
    rules:
      - record: fleet:tailrace_requests:rate2m
        expr: max by (namespace, cell, model, kind, outcome) (rate(tailrace_requests_total[2m]))
      - record: fleet:tailrace_prompt_tokens:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_prompt_tokens_total[2m]))
      - record: fleet:tailrace_cached_tokens:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_cached_tokens_total[2m]))
      - record: fleet:tailrace_generated_tokens:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_generated_tokens_total[2m]))
      - record: fleet:tailrace_key_requests:rate2m
        expr: max by (namespace, cell, model, key) (rate(tailrace_key_requests_total[2m]))
      - record: fleet:tailrace_key_prompt_tokens:rate2m
        expr: max by (namespace, cell, model, key) (rate(tailrace_key_prompt_tokens_total[2m]))
      - record: fleet:tailrace_key_generated_tokens:rate2m
        expr: max by (namespace, cell, model, key) (rate(tailrace_key_generated_tokens_total[2m]))
      - record: fleet:tailrace_takeovers:rate2m
        expr: max by (namespace, cell, model, cause) (rate(tailrace_takeovers_total[2m]))
      - record: fleet:tailrace_preemptions:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_preemptions_total[2m]))
      - record: fleet:tailrace_malformed_calls:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_malformed_calls_total[2m]))
      - record: fleet:tailrace_undeclared_calls:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_undeclared_calls_total[2m]))
      - record: fleet:tailrace_drafted_tokens:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_drafted_tokens_total[2m]))
      - record: fleet:tailrace_accepted_tokens:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_accepted_tokens_total[2m]))
      - record: fleet:tailrace_expert_cache_hits:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_expert_cache_hits_total[2m]))
      - record: fleet:tailrace_expert_cache_misses:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_expert_cache_misses_total[2m]))
      - record: fleet:tailrace_tier_hit_tokens:rate2m
        expr: max by (namespace, cell, model, tier) (rate(tailrace_tier_hit_tokens_total[2m]))
      - record: fleet:tailrace_tier_evictions:rate2m
        expr: max by (namespace, cell, model, tier) (rate(tailrace_tier_evictions_total[2m]))
      - record: fleet:tailrace_tier_failures:rate2m
        expr: max by (namespace, cell, model, tier) (rate(tailrace_tier_failures_total[2m]))
      - record: fleet:tailrace_tier_dropped:rate2m
        expr: max by (namespace, cell, model, tier) (rate(tailrace_tier_dropped_total[2m]))
      - record: fleet:tailrace_out_of_memory_steps:rate2m
        expr: max by (namespace, cell, model) (rate(tailrace_out_of_memory_steps_total[2m]))
      - record: fleet:tailrace_queue_time_seconds_bucket:rate2m
        expr: max by (namespace, cell, model, kind, le) (rate(tailrace_queue_time_seconds_bucket[2m]))
      - record: fleet:tailrace_time_to_first_token_seconds_bucket:rate2m
        expr: max by (namespace, cell, model, kind, le) (rate(tailrace_time_to_first_token_seconds_bucket[2m]))
      - record: fleet:tailrace_inter_token_latency_seconds_bucket:rate2m
        expr: max by (namespace, cell, model, kind, le) (rate(tailrace_inter_token_latency_seconds_bucket[2m]))
      - record: fleet:tailrace_request_duration_seconds_bucket:rate2m
        expr: max by (namespace, cell, model, kind, le) (rate(tailrace_request_duration_seconds_bucket[2m]))
  - name: tailrace-gauges
    rules:
      # Gateways are scraped at different moments, so maxima could count a worker in two states.
      - record: fleet:tailrace_workers:now
        expr: avg by (namespace, cell, model, state) (tailrace_workers)
      - record: fleet:tailrace_running_jobs:now
        expr: max by (namespace, cell, model) (tailrace_running_jobs)
      - record: fleet:tailrace_waiting_jobs:now
        expr: avg by (namespace, cell, model, priority) (tailrace_waiting_jobs)
      - record: fleet:tailrace_oldest_wait_seconds:now
        expr: max by (namespace, cell, model) (tailrace_oldest_wait_seconds)
      - record: fleet:tailrace_batch_backlog_lines:now
        expr: max by (namespace, cell, model) (tailrace_batch_backlog_lines)
      - record: fleet:tailrace_kv_cache_use:ratio
        expr: max by (namespace, cell, model) (tailrace_kv_cache_used_pages / (tailrace_kv_cache_pages > 0))
      - record: fleet:tailrace_tier_used_bytes:now
        expr: max by (namespace, cell, tier) (tailrace_tier_used_bytes)
      - record: fleet:tailrace_tier_size_bytes:now
        expr: max by (namespace, cell, tier) (tailrace_tier_size_bytes)
      - record: fleet:tailrace_gateways:now
        expr: max by (namespace, cell) (tailrace_gateways)
      - record: fleet:tailrace_dead_letters:now
        expr: max by (namespace, cell) (tailrace_dead_letters)
      - record: fleet:tailrace_redis_memory_used_bytes:now
        expr: max by (namespace, cell) (tailrace_redis_memory_used_bytes)
      - record: fleet:tailrace_redis_memory_limit_bytes:now
        expr: max by (namespace, cell) (tailrace_redis_memory_limit_bytes)
