"""The time between tokens, which only a worker sees. Its heartbeat takes the figures to Redis."""

from __future__ import annotations

from bisect import bisect_left

from tailrace.protocol.totals.fields import (
    BOUNDS,
    KINDS,
    MICROSECONDS,
    RequestKind,
    bucket_fields,
    sum_field,
)


class InterTokenLatency:
    """One thread observes, and another may read."""

    def __init__(self) -> None:
        self._counts = {kind: [0] * (len(BOUNDS) + 1) for kind in KINDS}
        self._sums = dict.fromkeys(KINDS, 0)

    def observe(self, kind: RequestKind, seconds: float, tokens: int) -> None:
        """Each of `tokens` took this long."""
        gap = int(seconds * MICROSECONDS)
        self._counts[kind][bisect_left(BOUNDS, gap)] += tokens
        self._sums[kind] += gap * tokens

    def fields(self) -> dict[str, int]:
        fields = {sum_field("inter_token", kind): total for kind, total in self._sums.items()}
        for kind, counts in self._counts.items():
            fields.update(zip(bucket_fields("inter_token", kind), counts, strict=True))
        return fields
