"""Reads the totals. The difference of two readings gives rates and recent percentiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import redis.asyncio

from tailrace.protocol.keys import Keys
from tailrace.protocol.totals.fields import (
    BOUNDS,
    KINDS,
    MICROSECONDS,
    OUTCOMES,
    RequestKind,
    Timing,
    bucket_fields,
    sum_field,
)

SECONDS: tuple[float, ...] = tuple(bound / MICROSECONDS for bound in BOUNDS)


@dataclass(frozen=True)
class Histogram:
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


async def read_totals(
    client: redis.asyncio.Redis, keys: Keys, models: Iterable[str]
) -> dict[str, Totals]:
    """A model goes by its card's `queue`. One that has done nothing yet reads as zeros."""
    names = sorted(set(models))
    async with client.pipeline(transaction=False) as pipeline:
        for name in names:
            pipeline.hgetall(keys.totals(name))
        stored = await pipeline.execute()
    return {
        name: Totals({key.decode(): int(value) for key, value in fields.items()})
        for name, fields in zip(names, stored, strict=True)
    }
