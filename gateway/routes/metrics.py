"""`GET /metrics`: the whole fleet's figures, and a few of this gateway's own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.utils import floatToGoString

from tailrace.gateway.http.processes import GatewayProcess
from tailrace.gateway.routes.fleet import FleetRoutes
from tailrace.protocol.admin.client import ShardAway
from tailrace.protocol.admin.snapshot import ShardState, Snapshot
from tailrace.protocol.errors import RequestError
from tailrace.protocol.metrics.totals import (
    KINDS,
    OUTCOMES,
    SECONDS,
    TAKEOVER_CAUSES,
    TIER_COUNTERS,
    TIERS,
    Timing,
    Totals,
)
from tailrace.protocol.metrics.usage import Usage

ReadCounts = Callable[[], Mapping[tuple[str, int], int]]  # Requests, by route and status.

_HISTOGRAMS: dict[Timing, tuple[str, str]] = {
    "queue": ("queue_time", "From a job's arrival until a worker first claims it."),
    "first_token": ("time_to_first_token", "From a job's arrival to its first token."),
    "inter_token": ("inter_token_latency", "From one token of a choice to the next."),
    "request": ("request_duration", "From a job's arrival to its completion."),
}
_BOUNDS = [*map(floatToGoString, SECONDS), "+Inf"]
_STATES = ("idle", "busy", "draining")
_OF_WORKERS = {  # By field.
    "sequences": ("sequences", "Sequences in the workers' engines."),
    "max_sequences": ("max_sequences", "Sequences that the workers can run at once."),
    "kv_pages": ("kv_cache_pages", "Pages in the workers' KV caches."),
    "kv_pages_used": ("kv_cache_used_pages", "Pages that running sequences hold."),
}
_OF_TIERS = {  # With no model, since several may share a folder.
    "size": ("tier_size_bytes", "The most that a tier of the KV cache holds."),
    "used": ("tier_used_bytes", "What a tier holds. A shared folder counts once."),
}
_OF_QUEUES = {
    "running": ("running_jobs", "Jobs that a worker is running."),
    "oldest_online_wait": ("oldest_wait_seconds", "The age of the oldest waiting online job."),
    "backlog": ("batch_backlog_lines", "Batch lines that are not jobs yet."),
    "bytes": ("queue_bytes", "The size of the unfinished jobs."),
}
_OF_SHARDS: dict[str, tuple[str, Callable[[ShardState], object]]] = {
    "shard_workers": ("Workers that belong to a shard.", lambda x: x.workers),
    "shard_jobs": ("Jobs that wait or run in a shard.", lambda x: x.waiting + x.running),
    "shard_memory_used_bytes": ("Its master's memory.", lambda x: x.memory and x.memory.used),
    "shard_memory_limit_bytes": ("Its master's maxmemory.", lambda x: x.memory and x.memory.limit),
}
_COUNTERS = {
    "requests": "Jobs that have ended.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "generated_tokens": "Generated tokens.",
    "takeovers": "Jobs that changed workers.",
    "preemptions": "Sequences that gave up their place in the KV cache.",
    "malformed_calls": "Stretches of markup that could not be read.",
    "undeclared_calls": "Calls to tools that the request lacked.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_tokens": "Guessed tokens that were right.",
    "expert_cache_hits": "Experts that a step found in the cache.",
    "expert_cache_misses": "Experts that a step had to read.",
    "expert_cache_copied_bytes": "Bytes read for those.",
    "out_of_memory_steps": "Steps that ran out of memory.",
    "recomputed_tokens": "Tokens that transformers computed again.",
    "tier_hit_tokens": "Tokens that were restored from a tier of the KV cache.",
    "tier_loaded_bytes": "Bytes that were loaded from a tier.",
    "tier_stored_bytes": "Bytes that were stored in a tier.",
    "tier_evictions": "Blocks that a tier gave up for others.",
    "tier_failures": "Blocks that were to be loaded, and were damaged, gone or too late.",
    "tier_dropped": "Blocks that were to be stored, and were not.",
}
_COUNTER_LABELS: dict[str, Mapping[str, Sequence[str]]] = {
    "requests": {"kind": KINDS, "outcome": OUTCOMES},
    "takeovers": {"cause": TAKEOVER_CAUSES},
    **{f"tier_{counter}": {"tier": TIERS} for counter in TIER_COUNTERS},
}
_COUNTER_FIELDS = {  # Where the stored total has another name than its metric.
    "expert_cache_copied_bytes": "expert_cache_bytes_copied",
    "out_of_memory_steps": "out_of_memory",
}
_OF_KEYS = {  # Apart from the models' counters, so that a query of those still finds one series.
    "requests": ("key_requests", "A key's completed requests."),
    "prompt_tokens": ("key_prompt_tokens", "A key's prompt tokens, cached or not."),
    "cached_tokens": ("key_cached_tokens", "A key's prompt tokens found in the prefix cache."),
    "completion_tokens": ("key_generated_tokens", "Tokens generated for a key."),
}


def _counters(cell: str, models: Mapping[str, Totals]) -> Iterator[Metric]:
    """Every series is there from zero, or `increase` would miss its first event."""
    for name, help in _COUNTERS.items():
        field, labels = _COUNTER_FIELDS.get(name, name), _COUNTER_LABELS.get(name, {})
        family = CounterMetricFamily(f"tailrace_{name}", help, labels=["cell", "model", *labels])
        for model, *values in itertools.product(models, *labels.values()):
            family.add_metric([cell, model, *values], models[model].count(field, *values))
        yield family


def _key_counters(cell: str, usage: Sequence[Usage]) -> Iterator[Metric]:
    for field, (name, help) in _OF_KEYS.items():
        family = CounterMetricFamily(f"tailrace_{name}", help, labels=["cell", "model", "key"])
        for row in usage:
            family.add_metric([cell, row.model, row.key], getattr(row, field))
        yield family


def _histograms(cell: str, models: Mapping[str, Totals]) -> Iterator[Metric]:
    for timing, (name, help) in _HISTOGRAMS.items():
        labels = ["cell", "model", "kind"]
        family = HistogramMetricFamily(f"tailrace_{name}_seconds", help, labels=labels)
        for model, kind in itertools.product(models, KINDS):
            histogram = models[model].histogram(timing, kind)
            buckets = list(zip(_BOUNDS, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric([cell, model, kind], buckets, histogram.seconds)
        yield family


def _gauges(fleet: Snapshot) -> Iterator[Metric]:
    def gauge(
        name: str, help: str, labels: list[str], rows: Iterable[tuple[list[str], float]]
    ) -> Metric:
        family = GaugeMetricFamily(f"tailrace_{name}", help, labels=["cell", *labels])
        for values, value in rows:
            family.add_metric([fleet.cell, *values], value)
        return family

    by_model = {q.model: [w for w in fleet.workers if w.model == q.model] for q in fleet.queues}
    states = (
        ([model, state], sum(worker.state == state for worker in workers))
        for model, workers in by_model.items()
        for state in _STATES
    )
    yield gauge("workers", "Live workers.", ["model", "state"], states)
    for field, (name, help) in _OF_WORKERS.items():
        sums = (([model], sum(getattr(w, field) for w in by_model[model])) for model in by_model)
        yield gauge(name, help, ["model"], sums)
    for field, (name, help) in _OF_TIERS.items():
        sizes = dict.fromkeys(TIERS, 0) | {x.name: getattr(x, field) for x in fleet.tiers}
        yield gauge(name, help, ["tier"], (([tier], size) for tier, size in sizes.items()))

    waiting = (
        ([queue.model, priority], jobs)
        for queue in fleet.queues
        for priority, jobs in msgspec.structs.asdict(queue.waiting).items()
    )
    yield gauge("waiting_jobs", "Jobs that no worker is running.", ["model", "priority"], waiting)
    for field, (name, help) in _OF_QUEUES.items():
        values = (([queue.model], getattr(queue, field) or 0) for queue in fleet.queues)
        yield gauge(name, help, ["model"], values)

    jobs = (([queue.model], queue.waiting.total + queue.running) for queue in fleet.queues)
    yield gauge("unfinished_jobs", "Jobs that wait or run.", ["model"], jobs)
    stranded = (([queue.model], queue.too_long + queue.other_weights) for queue in fleet.queues)
    yield gauge("stranded_jobs", "Waiting jobs that no live worker can take.", ["model"], stranded)
    held = (([each.key], each.bytes) for each in fleet.storage)
    yield gauge("key_storage_bytes", "What a key holds of Redis's memory.", ["key"], held)
    full = (([each.key], each.is_full) for each in fleet.storage)
    yield gauge("key_storage_full", "Whether a key holds all that it may.", ["key"], full)

    up = (([each.name], not each.is_away) for each in fleet.shards)
    yield gauge("shard_up", "Whether this gateway could read a shard.", ["shard"], up)
    for name, (help, read) in _OF_SHARDS.items():
        figures = (([each.name], read(each)) for each in fleet.shards if not each.is_away)
        yield gauge(name, help, ["shard"], ((x, n) for x, n in figures if isinstance(n, int)))

    memory = fleet.memory
    for name, help, value in (
        ("gateways", "Live gateways.", len(fleet.gateways)),
        ("inbox_entries", "What producers have sent and no gateway has read.", fleet.inbox),
        ("dead_letters", "Dead letters that are stored.", fleet.dead_letter_count),
        ("redis_memory_used_bytes", "Redis's memory.", memory and memory.used),
        ("redis_memory_limit_bytes", "Redis's maxmemory.", memory and memory.limit),
    ):
        yield gauge(name, help, [], [([], value)] if isinstance(value, int) else [])


def _of_processes(pids: Sequence[int]) -> Iterable[Metric]:
    """The usual `process_*` metrics. Several processes are told apart by a label."""
    families: dict[str, Metric] = {}
    for number, pid in enumerate(pids):
        labels = {"process": str(number)} if len(pids) > 1 else {}
        for found in ProcessCollector(pid=functools.partial(str, pid), registry=None).collect():
            samples = [sample._replace(labels=labels) for sample in found.samples]
            found.samples = []
            families.setdefault(found.name, found).samples += samples
    return families.values()


@dataclass(frozen=True, eq=False)
class _Scrape:
    """A collector of what has already been read, since `collect` cannot wait for Redis."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class MetricsRoute:
    """Prometheus's route. Each scrape reads Redis anew, so every gateway reports the same fleet."""

    def __init__(
        self, cell: str, fleet: FleetRoutes, counts: ReadCounts, process: GatewayProcess | None
    ) -> None:
        self._cell = cell
        self._fleet = fleet
        self._counts = counts
        self._process = process

    def install(self, app: web.Application) -> None:
        app.router.add_get("/metrics", self._get)

    async def _get(self, request: web.Request) -> web.Response:
        try:
            fleet = await self._of_fleet()
        except RequestError:
            fleet = []  # A gap is true, where zeros would look like a reset of every counter.
        registry = CollectorRegistry()
        registry.register(_Scrape([*fleet, *self._own(redis_is_up=bool(fleet))]))
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    async def _of_fleet(self) -> list[Metric]:
        fleet = await self._fleet.snapshot(owner="")
        families = list(_gauges(fleet))
        if fleet.is_whole:  # A sum of some shards would look like a reset, too.
            totals = {model: Totals(fields) for model, fields in fleet.totals.items()}
            families += [*_counters(self._cell, totals), *_histograms(self._cell, totals)]
            with contextlib.suppress(ShardAway):
                families += _key_counters(self._cell, await self._fleet.total_usage())
        return families

    def _own(self, *, redis_is_up: bool) -> Iterator[Metric]:
        up = GaugeMetricFamily(
            "tailrace_gateway_redis_up", "Whether this gateway could read Redis.", labels=["cell"]
        )
        up.add_metric([self._cell], redis_is_up)
        yield up
        counts = CounterMetricFamily(
            "tailrace_gateway_http_requests",
            "HTTP requests that this gateway has answered.",
            labels=["cell", "route", "status"],
        )
        for (route, status), count in self._counts().items():
            counts.add_metric([self._cell, route, str(status)], count)
        yield counts
        yield from _of_processes(self._process.table.pids if self._process else [os.getpid()])
