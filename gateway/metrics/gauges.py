"""A snapshot of the fleet, as Prometheus's gauges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric

from tailrace.protocol.fleet.snapshot import Snapshot

_STATES = ("idle", "busy", "draining")
_OF_WORKERS = {  # By field.
    "sequences": ("sequences", "Sequences in the workers' engines."),
    "max_sequences": ("max_sequences", "Sequences that the workers can run at once."),
    "kv_pages": ("kv_cache_pages", "Pages in the workers' KV caches."),
    "kv_pages_used": ("kv_cache_used_pages", "Pages that running sequences hold."),
}
_OF_QUEUES = {
    "running": ("running_jobs", "Jobs that a worker is running."),
    "oldest_online_wait": ("oldest_wait_seconds", "The age of the oldest waiting online job."),
    "backlog": ("batch_backlog_lines", "Batch lines that are not jobs yet."),
    "bytes": ("queue_bytes", "The size of the unfinished jobs."),
}


def gauges(fleet: Snapshot) -> Iterator[Metric]:
    def gauge(
        name: str, help: str, labels: list[str], rows: Iterable[tuple[list[str], float]]
    ) -> Metric:
        family = GaugeMetricFamily(f"tailrace_{name}", help, labels=["cell", *labels])
        for values, value in rows:
            family.add_metric([fleet.cell, *values], value)
        return family

    staff = {q.model: [w for w in fleet.workers if w.model == q.model] for q in fleet.queues}
    states = (
        ([model, state], sum(worker.state == state for worker in workers))
        for model, workers in staff.items()
        for state in _STATES
    )
    yield gauge("workers", "Live workers.", ["model", "state"], states)
    for field, (name, help) in _OF_WORKERS.items():
        sums = (([model], sum(getattr(w, field) for w in staff[model])) for model in staff)
        yield gauge(name, help, ["model"], sums)

    waiting = (
        ([queue.model, priority], jobs)
        for queue in fleet.queues
        for priority, jobs in msgspec.structs.asdict(queue.waiting).items()
    )
    yield gauge("waiting_jobs", "Jobs that no worker is running.", ["model", "priority"], waiting)
    for field, (name, help) in _OF_QUEUES.items():
        values = (([queue.model], getattr(queue, field) or 0) for queue in fleet.queues)
        yield gauge(name, help, ["model"], values)

    memory = fleet.memory
    for name, help, value in (
        ("gateways", "Live gateways.", len(fleet.gateways)),
        ("inbox_entries", "What producers have sent and no gateway has read.", fleet.inbox),
        ("dead_letters", "Dead letters that are stored.", fleet.dead_letter_count),
        ("redis_memory_used_bytes", "Redis's memory.", memory and memory.used),
        ("redis_memory_limit_bytes", "Redis's maxmemory.", memory and memory.limit),
    ):
        yield gauge(name, help, [], [([], value)] if isinstance(value, int) else [])
