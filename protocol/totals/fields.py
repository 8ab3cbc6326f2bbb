"""How a model's totals are stored: one hash of integers, which `lua/common.lua` adds to.

A field is a counter's name and its labels' values, joined by colons. A histogram has a field for
each bucket, named by its upper bound, and one for its sum. Times are in microseconds.
"""

from __future__ import annotations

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

MICROSECONDS = 10**6
BOUNDS = tuple(step * 10**power for power in range(3, 9) for step in (1, 2, 3, 5, 7))
"""From 1 ms to 700 s. `observe` in lua/common.lua walks the same ladder."""


def bucket_fields(timing: Timing, kind: RequestKind) -> list[str]:
    return [f"{timing}:{kind}:{bound}" for bound in (*BOUNDS, "inf")]


def sum_field(timing: Timing, kind: RequestKind) -> str:
    return f"{timing}:{kind}:sum"
