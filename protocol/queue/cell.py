"""The Lua scripts, and the arguments that both ends of the queue give them."""

from __future__ import annotations

import functools
from importlib import resources

from tailrace.protocol.events import Failed
from tailrace.protocol.records import final_record

TICK = 0.5
"""Seconds between heartbeats, at most. The scripts' clock stands still in much longer gaps."""

PROBATION = 512
"""Bytes of log, some twenty tokens, by which a job shows that it does not kill its workers."""

CANCELLED = final_record(Failed(499, "cancelled", "The request was cancelled."))

SWEEP_ARGUMENTS = (
    final_record(
        Failed(503, "queue_timeout", "No worker took the request within the queue timeout.")
    ),
    final_record(
        Failed(
            503,
            "queue_timeout",
            "No worker with the same weights, tokenizer and template had room for the request "
            "within the queue timeout.",
        )
    ),
    final_record(
        Failed(
            500,
            "dead_letter",
            "Workers kept dying while they ran this request, so it was moved to the dead letters.",
        )
    ),
    final_record(Failed(503, "gateway_lost", "The request's gateway lost its lease in Redis.")),
    PROBATION,
)

_LIBRARIES = {"offer": ["affinity"], "claim": ["affinity"], "submit": ["enqueue"]}


@functools.cache
def source(name: str) -> str:
    # A full Redis refuses only new jobs. All else must run, or it could never empty.
    shebang = "#!lua" if name == "submit" else "#!lua flags=allow-oom"
    parts = ["common", *_LIBRARIES.get(name, []), name]
    return "\n".join([shebang, *map(text, parts)])


def text(name: str) -> str:
    return (resources.files(__package__) / "lua" / f"{name}.lua").read_text()


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
