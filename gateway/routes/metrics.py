"""The models' totals, as Prometheus's counters and histograms."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tailrace.protocol.totals.fields import KINDS, OUTCOMES, TAKEOVER_CAUSES, Timing
from tailrace.protocol.totals.reading import SECONDS, Totals


class _CounterSpec(NamedTuple):
    field: str
    name: str
    help: str
    labels: Mapping[str, Sequence[str]] = {}


_COUNTERS = (
    _CounterSpec(
        "requests", "requests", "Jobs that have ended.", {"kind": KINDS, "outcome": OUTCOMES}
    ),
    _CounterSpec("prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    _CounterSpec("cached_tokens", "cached_tokens", "Prompt tokens found in the prefix cache."),
    _CounterSpec("generated_tokens", "generated_tokens", "Generated tokens."),
    _CounterSpec(
        "takeovers", "takeovers", "Jobs that changed workers.", {"cause": TAKEOVER_CAUSES}
    ),
    _CounterSpec(
        "preemptions", "preemptions", "Sequences that gave up their place in the KV cache."
    ),
    _CounterSpec(
        "malformed_calls", "malformed_calls", "Stretches of markup that could not be read."
    ),
    _CounterSpec("undeclared_calls", "undeclared_calls", "Calls to tools that the request lacked."),
    _CounterSpec("drafted_tokens", "drafted_tokens", "Tokens that speculation guessed."),
    _CounterSpec("accepted_tokens", "accepted_tokens", "Guessed tokens that were right."),
    _CounterSpec(
        "expert_cache_hits", "expert_cache_hits", "Experts that a step found in the cache."
    ),
    _CounterSpec("expert_cache_misses", "expert_cache_misses", "Experts that a step had to read."),
    _CounterSpec("expert_cache_bytes_copied", "expert_cache_copied_bytes", "Bytes read for those."),
    _CounterSpec("out_of_memory", "out_of_memory_steps", "Steps that ran out of memory."),
    _CounterSpec(
        "recomputed_tokens", "recomputed_tokens", "Tokens that transformers computed again."
    ),
)
_HISTOGRAMS: dict[Timing, tuple[str, str]] = {
    "queue": ("queue_time", "From a job's arrival until a worker first claims it."),
    "first_token": ("time_to_first_token", "From a job's arrival to its first token."),
    "inter_token": ("inter_token_latency", "From one token of a choice to the next."),
    "request": ("request_duration", "From a job's arrival to its completion."),
}
_BOUNDS = [*map(floatToGoString, SECONDS), "+Inf"]


def counters(cell: str, models: Mapping[str, Totals]) -> Iterator[Metric]:
    """Every series is there from zero, or `increase` would miss its first event."""
    for field, name, help, labels in _COUNTERS:
        family = CounterMetricFamily(f"tailrace_{name}", help, labels=["cell", "model", *labels])
        for model, *values in itertools.product(models, *labels.values()):
            family.add_metric([cell, model, *values], models[model].count(field, *values))
        yield family


def histograms(cell: str, models: Mapping[str, Totals]) -> Iterator[Metric]:
    for timing, (name, help) in _HISTOGRAMS.items():
        labels = ["cell", "model", "kind"]
        family = HistogramMetricFamily(f"tailrace_{name}_seconds", help, labels=labels)
        for model, kind in itertools.product(models, KINDS):
            histogram = models[model].histogram(timing, kind)
            buckets = list(zip(_BOUNDS, itertools.accumulate(histogram.counts), strict=True))
            family.add_metric([cell, model, kind], buckets, histogram.seconds)
        yield family
