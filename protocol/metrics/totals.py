"""A model's totals: one hash of integers in Redis, which the queue's scripts add to.

A field is a counter's name and its labels' values, joined by colons. A histogram has a field for
each bucket, named by its upper bound, and one for its sum. Times are in microseconds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

RequestKind = Literal["online", "batch"]
Timing = Literal["queue", "first_token", "inter_token", "request"]

KINDS: tuple[RequestKind, ...] = ("online", "batch")
OUTCOMES = (
    "completed",
    "answered",  # A request to the tokenizer or the template.
    "rejected",
    "failed",
    "cancelled",
    "queue_timeout",
    "gateway_lost",
    "dead_letter",
)
TAKEOVER_CAUSES = ("death", "handover")
TIERS = ("host", "disk")
TIER_COUNTERS = ("hit_tokens", "loaded_bytes", "stored_bytes", "evictions", "failures", "dropped")
"""Each is stored as `tier_COUNTER:TIER`."""

MICROSECONDS = 10**6
BOUNDS = tuple(step * 10**power for power in range(3, 9) for step in (1, 2, 3, 5, 7))
"""From 1 ms to 700 s. `bound_of` in common.lua has the same bounds."""

SECONDS: tuple[float, ...] = tuple(bound / MICROSECONDS for bound in BOUNDS)


def bucket_fields(timing: Timing, kind: RequestKind) -> list[str]:
    return [f"{timing}:{kind}:{bound}" for bound in (*BOUNDS, "inf")]


def sum_field(timing: Timing, kind: RequestKind) -> str:
    return f"{timing}:{kind}:sum"


@dataclass(frozen=True)
class Histogram:
    """How many timings fell in each bucket."""

    counts: tuple[int, ...]  # Up to each of `SECONDS` from the one before, and then all beyond.
    seconds: float  # The sum.

    def quantile(self, share: float) -> float | None:
        """In seconds, estimated as Prometheus does. `None` if nothing was observed."""
        if not (total := sum(self.counts)):
            return None
        rank, lower = share * total, 0.0
        for upper, count in zip(SECONDS, self.counts, strict=False):
            if count and rank <= count:
                return lower + (upper - lower) * rank / count
            rank, lower = rank - count, upper
        return lower


@dataclass(frozen=True)
class Totals:
    """One reading of a model's totals. The difference of two gives rates and recent percentiles."""

    fields: Mapping[str, int] = field(default_factory=dict)

    def count(self, name: str, *labels: str) -> int:
        """Such as `count("generated_tokens")`, or `count("requests", "online", "failed")`."""
        return self.fields.get(":".join((name, *labels)), 0)

    @property
    def requests(self) -> int:
        """All that have ended, whatever their outcome."""
        return sum(self.count("requests", kind, outcome) for kind in KINDS for outcome in OUTCOMES)

    def histogram(self, timing: Timing, kind: RequestKind = "online") -> Histogram:
        counts = tuple(map(self.count, bucket_fields(timing, kind)))
        return Histogram(counts, self.count(sum_field(timing, kind)) / MICROSECONDS)

    def since(self, earlier: Totals) -> Totals:
        """Never negative, although a Redis that has lost data starts lower."""
        return Totals({name: max(0, n - earlier.count(name)) for name, n in self.fields.items()})
