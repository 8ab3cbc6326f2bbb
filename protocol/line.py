"""Runs one script again and again, without waiting for Redis in between."""

from __future__ import annotations

import contextlib
import hashlib
import time
from typing import Any

import redis

_LOAN = 0.5  # Seconds. Only the pool notices that a connection was closed, or that a master moved.


class _PipelinedScript:
    """For one thread, which calls `send` and `receive` in turn."""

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
