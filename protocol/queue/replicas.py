"""Replies that no failover can take back, because Redis's replicas have all that they rest on."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

import redis.asyncio

from tailrace.protocol.queue.cell import Keys

LONGEST_WAIT = 30
"""Seconds for which a replica is waited for. By default, no failover takes longer to begin."""

_WAIT = 1000  # Milliseconds, in one attempt.
# WAIT covers only what precedes its own connection's last write, so a read needs one too.
_MARK = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], '', 'PX', 1000)"

Attempt = Callable[[], Awaitable[Any]]


class Replicas:
    """The replicas of the master that a client speaks to. With none, a command runs just once."""

    def __init__(self, client: redis.asyncio.Redis, keys: Keys) -> None:
        self._client = client
        self._mark = f"{keys.prefix}replicated"
        self._count = 0  # As last seen.

    async def confirm(self, call: Callable[[Attempt], Awaitable[Any]], *command: Any) -> Any:
        """The reply to a command that is safe to repeat. `call` makes each attempt."""
        deadline = time.monotonic() + LONGEST_WAIT
        while True:
            reply, is_confirmed = await call(lambda: self._attempt(command))
            if is_confirmed or time.monotonic() > deadline:
                return reply

    async def _attempt(self, command: tuple[Any, ...]) -> tuple[Any, bool]:
        """All on one connection, so that the master which answers is the one that waits."""
        expected = self._count
        pipeline: Any = self._client.pipeline(transaction=False)
        pipeline.info("replication").execute_command(*command)
        if expected:
            pipeline.eval(_MARK, 1, self._mark).wait(expected, _WAIT)
        info, *replies = await pipeline.execute(raise_on_error=False)
        self._count = count = 0 if isinstance(info, Exception) else _in_touch(info)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        # A master that has just lost a replica may be about to learn that it has been replaced.
        return replies[0], (replies[-1] if expected else 0) >= max(expected, count)


def _in_touch(info: dict[str, Any]) -> int:
    replicas = (info.get(f"slave{n}", {}) for n in range(info.get("connected_slaves", 0)))
    return sum(x.get("state") == "online" and x.get("lag", 0) < LONGEST_WAIT for x in replicas)
