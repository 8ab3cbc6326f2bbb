# These rest on rules.yml. The thresholds suit chat; change them to suit your traffic.
groups:
  - name: tailrace-alerts
    rules:
      - alert: TailraceNoGateway
        # A cell that stays silent for a day counts as removed.
        expr: |
          max by (namespace, cell) (max_over_time(tailrace_gateway_redis_up[1d]))
          unless max by (namespace, cell) (tailrace_gateway_redis_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway of cell {{ $labels.cell }} can be scraped.
          description: Check that the gateways run, and that Prometheus has a valid API key.

      - alert: TailraceRedisAway
        expr: min by (namespace, cell) (tailrace_gateway_redis_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A gateway of cell {{ $labels.cell }} cannot read Redis.
          description: It refuses requests with 503. Check Redis, and the network to it.

      - alert: TailraceShardAway
        expr: min by (namespace, cell, shard) (tailrace_shard_up) == 0
        for: 1m  # Longer than a failover.
        labels: {severity: critical}
        annotations:
          summary: A gateway of cell {{ $labels.cell }} cannot read the shard {{ $labels.shard }}.
          description: Its jobs wait, and the counters have a gap. `tailrace status` names its master.

      - alert: TailraceRedisNearlyFull
        # One master of a cluster can fill up while the others have room.
        expr: |
          max by (namespace, cell, shard)
            (tailrace_shard_memory_used_bytes / tailrace_shard_memory_limit_bytes) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis is {{ $value | humanizePercentage }} full in the shard {{ $labels.shard }}.
          description: A full Redis refuses new jobs. Delete files and results, or raise maxmemory.

      - alert: TailraceKeyStorageFull
        expr: max by (namespace, cell, key) (tailrace_key_storage_full) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The key {{ $labels.key }} holds as much of Redis as it may in cell {{ $labels.cell }}.
          description: Its work is refused or paused. Delete its files and results, or raise its limit.

      - alert: TailraceNoWorker
        expr: |
          sum by (namespace, cell, model) (fleet:tailrace_workers:now{state!="draining"}) == 0
          and sum by (namespace, cell, model) (fleet:tailrace_waiting_jobs:now)
            + fleet:tailrace_batch_backlog_lines:now > 0
        for: 4m  # Long enough for most pools to start from zero, and short of the queue timeout.
        labels: {severity: critical}
        annotations:
          summary: Work waits for {{ $labels.model }}, and no worker takes it.
          description: Start a worker, or read the log of the one that fails to start.

      - alert: TailraceQueueSlow
        expr: fleet:tailrace_oldest_wait_seconds:now > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A request for {{ $labels.model }} has waited {{ $value | humanizeDuration }}.
          description: Add workers, or send bulk work as batches.

      - alert: TailraceFirstTokenSlow
        expr: |
          histogram_quantile(0.95,
            fleet:tailrace_time_to_first_token_seconds_bucket:rate2m{kind="online"}) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 5% of {{ $labels.model }}'s first tokens take over {{ $value | humanizeDuration }}.
          description: If queue time is high too, add workers. If not, look at prefix cache hits.

      - alert: TailraceRequestsFailing
        expr: |
          sum by (namespace, cell, model)
            (fleet:tailrace_requests:rate2m{outcome=~"failed|queue_timeout|gateway_lost|dead_letter"})
          / sum by (namespace, cell, model) (fleet:tailrace_requests:rate2m) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: Their outcomes say why, and so do the lines of level error in the logs.

      - alert: TailraceRequestsRefused
        expr: |
          sum by (namespace, cell)
            (rate(tailrace_gateway_http_requests_total{status=~"429|5..", route=~"/v1/.*"}[5m]))
          / sum by (namespace, cell)
            (rate(tailrace_gateway_http_requests_total{route=~"/v1/.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Cell {{ $labels.cell }} refuses {{ $value | humanizePercentage }} of its requests.
          description: The field `error` in the gateways' logs names the limit or the fault.

      - alert: TailraceDeadLetters
        expr: fleet:tailrace_dead_letters:now > 0
        labels: {severity: warning}
        annotations:
          summary: Cell {{ $labels.cell }} has requests under which workers kept dying.
          description: "`tailrace dead` lists them, and retries or deletes them."

      - alert: TailraceWorkersDying
        # A death shows for two minutes, and a worker may take longer than that to start again.
        expr: count_over_time((fleet:tailrace_takeovers:rate2m{cause="death"} > 0)[30m:1m]) >= 5
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} keep dying under their jobs.
          description: Read their logs, and check whether the system kills them for memory.

      - alert: TailraceKvCacheTooSmall
        expr: fleet:tailrace_preemptions:rate2m > 0.1 and fleet:tailrace_kv_cache_use:ratio > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sequences of {{ $labels.model }} keep pushing each other out of the KV cache.
          description: Raise --kv-cache-size, lower --max-sequences, or add workers.

      - alert: TailraceOutOfMemory
        expr: fleet:tailrace_out_of_memory_steps:rate2m > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Steps of {{ $labels.model }} keep running out of memory.
          description: Lower --kv-cache-size or --max-step-tokens.

      - alert: TailraceMalformedCalls
        expr: |
          fleet:tailrace_malformed_calls:rate2m
          / sum by (namespace, cell, model) (fleet:tailrace_requests:rate2m{outcome="completed"})
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} often writes tool calls that cannot be read."
          description: Check --dialect and --chat-template, or have clients use strict tools.
