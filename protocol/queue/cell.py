"""The names of Redis keys and channels that Python uses. `lua/` has the rest.

The Lua scripts, and the arguments that both ends of the queue give them.
"""

from __future__ import annotations

import functools
from importlib import resources
from urllib.parse import quote

from tailrace.protocol.events import Failed
from tailrace.protocol.records import final_record


class Keys:
    def __init__(self, cell: str) -> None:
        self.cell = cell
        self.prefix = f"tailrace:{{{cell}}}:"
        self.models = f"{self.prefix}models"
        self.workers = f"{self.prefix}workers"
        self.dead_letters = f"{self.prefix}dead"

    def queue(self, model: str) -> str:
        """A model's stream, and the channel that announces its new entries."""
        return f"{self.prefix}queue:{escape(model)}"

    def ready(self, pool: str) -> str:
        """The channel that announces a pool's prepared jobs."""
        return f"{self.prefix}ready:{pool}"

    def frames(self, gateway: str) -> str:
        return f"{self.prefix}frames:{gateway}"

    def drain(self, worker_id: str) -> str:
        """The channel on which an operator asks a worker to drain."""
        return f"{self.prefix}drain:{worker_id}"

    def dead_images(self, entry: str) -> str:
        return f"{self.prefix}album:{entry}"

    def job(self, job_id: str) -> str:
        return f"{self.prefix}job:{job_id}"

    def log(self, job_id: str) -> str:
        return f"{self.prefix}log:{job_id}"

    def totals(self, model: str) -> str:
        """The 1 is the version of its fields."""
        return f"{self.prefix}totals:1:{escape(model)}"

    def worker(self, worker_id: str) -> str:
        return f"{self.prefix}worker:{worker_id}"


def escape(name: str) -> str:
    """Make a name that a user chose safe as one part of a key."""
    return quote(name, safe="/")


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
