"""A deployment's shards: a cell under a hash tag of its own on each master of a cluster."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Iterable
from typing import cast

import redis
import redis.asyncio

from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.cluster import SlotRange, slot_of
from tailrace.protocol.queue.connection import TIMEOUT, Servers

# Adds ARGV[2..] unless the list has changed from its length ARGV[1], and returns the list.
_EXTEND = """#!lua flags=allow-oom
if redis.call('SCARD', KEYS[1]) == tonumber(ARGV[1]) then
  redis.call('SADD', KEYS[1], unpack(ARGV, 2))
end
return redis.call('SMEMBERS', KEYS[1])
"""


class Shard:
    """The keys under one hash tag, and the way to whichever master has them."""

    def __init__(self, servers: Servers, cell: str, number: int) -> None:
        self.number = number
        self.is_home = not number
        self.keys = Keys(cell, number)
        self.name = self.keys.tag
        self.slot = slot_of(self.name)
        self._servers = servers

    def __repr__(self) -> str:
        return f"Shard({self.name!r})"

    @property
    def master(self) -> str:
        """`HOST:PORT` as last heard of, or empty if that is not known."""
        return self._servers.master(self.slot)

    def connect(self) -> redis.Redis:
        return self._servers.connect(self.slot)

    def connect_async(self, connect_timeout: float = TIMEOUT) -> redis.asyncio.Redis:
        """The caller sets its own timeouts: the library's can swallow a task's cancellation."""
        return self._servers.connect_async(self.slot, connect_timeout)


class Shards:
    """The shards that this process knows of. One Redis has only the home shard.

    None is ever dropped, and `all` is in the same order everywhere, with the home shard first.
    """

    def __init__(self, url: str, cell: str) -> None:
        self._servers = Servers(url)
        self._cell = cell
        self._lock = threading.Lock()
        self.home = Shard(self._servers, cell, 0)
        self.all: tuple[Shard, ...] = (self.home,)

    @property
    def is_cluster(self) -> bool:
        """False until a server has answered."""
        return self._servers.is_cluster

    def refresh(self, *, extend: bool = True) -> tuple[Shard, ...]:
        """Find the masters and read the list. With `extend`, give a shard to a master with none.

        It blocks, except on one Redis after the first time. It raises `RedisError` while the home
        shard is away, and `all` then stays as it was.
        """
        if ranges := self._servers.refresh():
            with self._lock:
                key = self.home.keys.shards
                listed = self._adopt(self._client.smembers(key))
                if extend and (wanted := self._wanted(ranges)) - listed:
                    numbers = map(str, (len(listed), *wanted))
                    self._adopt(self._client.eval(_EXTEND, 1, key, *numbers))
        return self.all

    def presume(self) -> tuple[Shard, ...]:
        """For a reader while the home shard is away: take each master to have its usual shard.

        It blocks, and writes nothing. Shards that a resharding has moved stay unknown.
        """
        ranges = self._servers.refresh()
        with self._lock:
            self._adopt(self._wanted(ranges))
        return self.all

    @functools.cached_property
    def _client(self) -> redis.Redis:
        return self.home.connect()

    def _wanted(self, ranges: list[SlotRange]) -> set[int]:
        """Every known shard, as a failover may have lost some, and one for each other master."""
        served = {x.master for x in ranges if any(shard.slot in x.slots for shard in self.all)}
        # A resharding takes a master's lowest slots first, so its highest seldom moves.
        highest = {x.master: x.slots[-1] for x in sorted(ranges, key=lambda x: x.slots.start)}
        new = {self._number_in(slot) for master, slot in highest.items() if master not in served}
        return new | {shard.number for shard in self.all}

    def _adopt(self, reply: object) -> set[int]:
        listed = set(map(int, cast(Iterable[bytes | int], reply)))
        known = {shard.number: shard for shard in self.all}
        self.all = tuple(
            known.get(number) or Shard(self._servers, self._cell, number)
            for number in sorted(listed | known.keys())
        )
        return listed

    def _number_in(self, slot: int) -> int:
        return next(n for n in itertools.count(1) if slot_of(Keys.tag_of(self._cell, n)) == slot)
