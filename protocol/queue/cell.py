"""A cell in Redis: the names of its keys, and the Lua scripts that change them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any
from urllib.parse import quote

import redis
import redis.asyncio

from tailrace.protocol.events import Failed
from tailrace.protocol.records import final_record

TICK = 0.5
"""Seconds between heartbeats, at most. The scripts' clock stands still in much longer gaps."""

PROBATION = 512
"""Bytes of log, some twenty tokens, by which a job shows that it does not kill its workers."""

_LOAN = 0.5  # Seconds. Only the pool notices that a connection was closed, or that a master moved.

CANCELLED = final_record(Failed(499, "cancelled", "The request was cancelled."))

_PRELUDE = "common", "roster", "lanes", "placement", "prefixes", "accounts"
_SHORTCUTS = {"commit": ["append"]}  # These precede the prelude, and may return without its cost.

_TIMED_OUT = "No worker took the request within the queue timeout."
_STRANDED = (
    "No worker with the same weights, tokenizer and template, and a long enough context, had room "
    "for the request within the queue timeout."
)
_REPLACED = (
    "The workers that began this request have gone, and the model's others have different weights "
    "or another adapter, tokenizer or template. Send the request again."
)
_POISONED = "Workers kept dying while they ran this request, so it was moved to the dead letters."
SWEEP_ARGUMENTS = (
    final_record(Failed(503, "queue_timeout", _TIMED_OUT)),
    final_record(Failed(503, "queue_timeout", _STRANDED)),
    final_record(Failed(503, "model_replaced", _REPLACED)),
    final_record(Failed(500, "dead_letter", _POISONED)),
    final_record(Failed(503, "gateway_lost", "The request's gateway lost its lease in Redis.")),
    PROBATION,
)


class Keys:
    """The names of the keys and channels that Python uses. The scripts have the rest."""

    def __init__(self, cell: str, shard: int = 0) -> None:
        self.cell = cell
        self.tag = self.tag_of(cell, shard)
        self.prefix = f"tailrace:{{{self.tag}}}:"
        self.shards = f"{self.prefix}shards:1"  # Only a cluster's home shard has it.
        self.models = f"{self.prefix}models"
        self.workers = f"{self.prefix}workers"
        self.dead_letters = f"{self.prefix}dead"

    @staticmethod
    def tag_of(cell: str, shard: int) -> str:
        """The hash tag of a shard. The home shard, number 0, has the cell's own name."""
        return f"{cell}#{shard}" if shard else cell

    def queue(self, model: str) -> str:
        """A model's stream, and the channel that wakes all of its workers to take jobs."""
        return f"{self.prefix}queue:{escape(model)}"

    def ready(self, pool: str) -> str:
        """The channel that wakes all of a pool's workers to claim jobs."""
        return f"{self.prefix}ready:{pool}"

    def wake(self, worker_id: str) -> str:
        """The channel that wakes one worker. A message is `queued` or `prepared`."""
        return f"{self.prefix}wake:{worker_id}"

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


class Scripts:
    """The scripts in a package's `lua` folder, bound to a client and a cell.

    Each is preceded by the queue's base.lua and `_PRELUDE`, and then by the package's own
    `libraries`. It runs even in a full Redis, which could otherwise never empty, unless it has a
    `#!lua` line that gives other flags.
    """

    def __init__(
        self,
        client: redis.Redis | redis.asyncio.Redis,
        keys: Keys,
        package: str = __package__,
        libraries: Sequence[str] = (),
    ) -> None:
        self._prefix = keys.prefix
        self._folder = resources.files(package) / "lua"
        self._libraries = libraries
        self._script = functools.cache(lambda name: client.register_script(self.source(name)))

    def run(self, name: str, *arguments: Any, keys: Sequence[str] = ()) -> Any:
        """The reply, or for an asynchronous client its awaitable. `keys` start at `KEYS[2]`."""
        return self._script(name)([self._prefix, *keys], arguments)

    def source(self, name: str) -> str:
        parts = "base", *_SHORTCUTS.get(name, ()), *_PRELUDE
        files = [resources.files(__package__) / "lua" / f"{part}.lua" for part in parts]
        files += [self._folder / f"{part}.lua" for part in (*self._libraries, name)]
        *libraries, script = (file.read_text() for file in files)
        if not script.startswith("#!"):
            script = f"#!lua flags=allow-oom\n{script}"
        shebang, _, body = script.partition("\n")
        return "\n".join([shebang, *libraries, body])


class PipelinedScript:
    """A script whose reply is read later. One thread calls `send` and `receive` in turn."""

    def __init__(self, pool: redis.ConnectionPool, source: str, key: str) -> None:
        self._pool = pool
        self._first = b"EVAL", source.encode(), b"1", key.encode()  # This also caches the script.
        digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        self._again = b"EVALSHA", digest.encode(), b"1", key.encode()
        self._connection: Any = None
        self._due = 0.0

    def send(self, arguments: list[object]) -> None:
        """A failure shows in `receive`."""
        try:
            if self._connection and time.monotonic() < self._due:
                self._connection.send_command(*self._again, *arguments)
            else:
                self._give_back()
                self._connection = self._pool.get_connection()
                self._due = time.monotonic() + _LOAN
                self._connection.send_command(*self._first, *arguments)
        except redis.RedisError:
            self._hang_up()

    def is_running(self) -> bool:
        """Whether `receive` would have to wait. After a failure it would not."""
        try:
            return bool(self._connection) and not self._connection.can_read()
        except redis.RedisError:
            self._hang_up()
            return False

    def receive(self) -> Any:
        """The reply, or `None` if the script may or may not have run."""
        with contextlib.suppress(redis.RedisError):
            if self._connection:
                return self._connection.read_response()
        self._hang_up()
        return None

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.disconnect()  # Or a late reply would answer the next command.
        self._give_back()

    def _give_back(self) -> None:
        if self._connection:
            self._pool.release(self._connection)
            self._connection = None


def milliseconds(seconds: float) -> int:
    return round(1000 * seconds)
