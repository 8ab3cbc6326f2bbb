"""Redis Cluster: which master has each slot, and plain connections that follow one slot."""

from __future__ import annotations

import asyncio
import binascii
import contextlib
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import redis
import redis.asyncio

SLOTS = 16384

_FRESH = 0.2  # Seconds for which a map is not asked for again, whatever fails.
_REDIRECTIONS = 3
_AWAY = {"ASK", "TRYAGAIN", "CLUSTERDOWN"}


class Endpoint(NamedTuple):
    """Where a node is reached."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SlotRange(NamedTuple):
    """Consecutive slots, and the nodes that have them."""

    slots: range
    master: Endpoint
    replicas: list[Endpoint]


class _ClusterView(NamedTuple):
    """What one node says of its cluster."""

    epoch: int
    is_up: bool  # It is in touch with most masters.
    ranges: list[SlotRange]


class Moved(redis.ConnectionError):
    """The command did not run, because another master has its slot."""


def slot_of(tag: str) -> int:
    return binascii.crc_hqx(tag.encode(), 0) % SLOTS


class Topology:
    """What a process knows of the servers behind a URL. Any thread may use it.

    One Redis has every slot, and is asked only once.
    """

    def __init__(
        self, seeds: Sequence[Endpoint], connect: Callable[[Endpoint], redis.Redis]
    ) -> None:
        self.is_cluster: bool | None = None
        self.ranges: list[SlotRange] = []  # As one node gave them. `masters` also heeds MOVED.
        self.masters: list[Endpoint | None] = [None] * SLOTS
        self._epoch = 0
        self._seeds = seeds
        self._nodes = list(seeds)  # In the order in which they are asked.
        self._connect = connect
        self._informant: tuple[Endpoint, redis.Redis] | None = None
        self._suspects: set[Endpoint] = set()
        self._lock = threading.Lock()
        self._lookup: Future[None] | None = None
        self._fresh_until = 0.0

    def refresh(self) -> Future[None]:
        """Ask for the map again, on a thread that all who ask meanwhile share."""
        with self._lock:
            if not self._lookup or (self._lookup.done() and self.is_cluster is not False):
                lookup: Future[None] = Future()
                self._lookup = lookup
                lookup.set_running_or_notify_cancel()  # So that no waiter can cancel it.
                threading.Thread(target=self._run, args=[lookup], name="slots", daemon=True).start()
            return self._lookup

    def is_doubtful(self, slot: int) -> bool:
        """Whether to `refresh` before connecting to the slot's master."""
        if not self.is_cluster:
            return self.is_cluster is None
        master = self.masters[slot]
        return (not master or master in self._suspects) and time.monotonic() > self._fresh_until

    def master(self, slot: int) -> Endpoint:
        if master := self.masters[slot]:
            return master
        raise redis.ConnectionError(f"CLUSTERDOWN No master has slot {slot}")

    def explain(self, error: BaseException, node: Endpoint) -> None:
        """Learn from a node's error. Raises a `ConnectionError` if its slot is not served there."""
        if not isinstance(error, redis.ResponseError):
            self._suspects.add(node)  # A task is also cancelled when its master is silent.
            return
        code, _, detail = str(error).partition(" ")
        if code == "MOVED":
            slot, _, endpoint = detail.partition(" ")
            host, _, port = endpoint.rpartition(":")
            self.masters[int(slot)] = Endpoint(host or node.host, int(port))
            raise Moved(str(error)) from None
        if code == "CLUSTERDOWN" or isinstance(error, redis.ReadOnlyError):
            self._suspects.add(node)
        # ASK is not followed: a script's other keys may not have arrived yet.
        if code in _AWAY:
            raise redis.ConnectionError(str(error)) from None

    def _run(self, lookup: Future[None]) -> None:
        try:
            is_first = self.is_cluster is None
            self._look_up()
            if is_first and self.is_cluster:  # The URL's node may be cut off. Now others are known.
                self._look_up()
        except Exception as error:
            lookup.set_exception(error)
        else:
            lookup.set_result(None)

    def _look_up(self) -> None:
        """Ask until a node is up and has missed no failover that we know of."""
        views, errors = [], []
        for node in sorted(self._nodes, key=self._suspects.__contains__):
            try:
                if not (view := self._ask(node)):
                    self.masters, self.is_cluster = [node] * SLOTS, False
                    self._hang_up()
                    return
                views.append(view)
                if view.is_up and view.ranges and view.epoch >= self._epoch:
                    views = [view]
                    break
            except redis.RedisError as error:
                errors.append(error)
                self._hang_up()
            self._nodes.sort(key=node.__eq__)
        self._suspects = set()
        self._fresh_until = time.monotonic() + _FRESH
        if not views:
            raise errors[0]
        # A node that has been reset, or has yet to join, knows no slots.
        if informed := [view for view in views if view.ranges]:
            self._adopt(max(informed, key=lambda view: (view.epoch, view.is_up)))
        self.is_cluster = True

    def _ask(self, node: Endpoint) -> _ClusterView | None:
        """Nothing, if it is no node of a cluster."""
        if not self._informant or self._informant[0] != node:
            self._hang_up()
            self._informant = node, self._connect(node)
        client: Any = self._informant[1]
        if not self.is_cluster and not _is_cluster(client):
            return None
        state = dict(x.split(b":", 1) for x in client.execute_command("CLUSTER", "INFO").split())
        ranges = []
        for first, last, *servers in client.execute_command("CLUSTER", "SLOTS"):
            # A node that announces no endpoint is reached at the host that was asked.
            master, *replicas = (
                Endpoint((x[0] or b"").decode() or node.host, x[1]) for x in servers
            )
            ranges.append(SlotRange(range(first, last + 1), master, replicas))
        epoch = int(state.get(b"cluster_current_epoch", 0))
        return _ClusterView(epoch, state[b"cluster_state"] == b"ok", ranges)

    def _adopt(self, view: _ClusterView) -> None:
        masters: list[Endpoint | None] = [None] * SLOTS
        known = set(self._seeds)
        for slots, master, replicas in view.ranges:
            masters[slots.start : slots.stop] = [master] * len(slots)
            known |= {master, *replicas}
        if known != set(self._nodes):  # Shuffled, so that a fleet does not ask one node.
            self._nodes = random.sample(list(known), len(known))
        self._epoch, self.ranges, self.masters = view.epoch, view.ranges, masters

    def _hang_up(self) -> None:
        if self._informant:
            self._informant[1].close()
            self._informant = None


def _is_cluster(client: Any) -> bool:
    """Every user may say HELLO."""
    try:
        return b"cluster" in client.execute_command("HELLO")
    except redis.ResponseError as error:
        if "hello" in str(error).lower():  # It is too old, as `check_server` will say.
            return False
        raise


class _SlotFollower:
    """What makes one of the library's connections follow a slot."""

    host: str
    port: int

    def __init__(self, *, topology: Topology, slot: int, **options: Any) -> None:
        super().__init__(**options)
        self._topology = topology
        self._slot = slot

    @property
    def is_misplaced(self) -> bool:
        return self._topology.masters[self._slot] != (self.host, self.port)

    def _explain(self, error: BaseException) -> None:
        self._topology.explain(error, Endpoint(self.host, self.port))


class SlotConnection(_SlotFollower, redis.Connection):
    """A connection to a slot's master. The pool calls `connect` whenever it lends one."""

    def connect(self) -> None:
        if self._sock and not self.is_misplaced:
            return
        self.disconnect()  # type: ignore[no-untyped-call]
        if self._topology.is_doubtful(self._slot):
            self._topology.refresh().result()
        self.host, self.port = self._topology.master(self._slot)
        try:
            super().connect()  # type: ignore[no-untyped-call]
        except BaseException as error:
            self._explain(error)
            raise

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_response(*arguments, **options)  # type: ignore[no-untyped-call]
        except BaseException as error:
            self._explain(error)
            raise


class AsyncSlotConnection(_SlotFollower, redis.asyncio.Connection):
    """A `SlotConnection` for asyncio."""

    async def connect(self) -> None:
        if self.is_connected:
            if not self.is_misplaced:
                return
            await self.disconnect(nowait=True)
        if self._topology.is_doubtful(self._slot):
            await asyncio.wrap_future(self._topology.refresh())
        self.host, self.port = self._topology.master(self._slot)
        try:
            await super().connect()  # type: ignore[no-untyped-call]
        except BaseException as error:
            self._explain(error)
            raise

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except BaseException as error:
            self._explain(error)
            raise


class TlsSlotConnection(SlotConnection, redis.SSLConnection):
    """A `SlotConnection` over TLS."""


class AsyncTlsSlotConnection(AsyncSlotConnection, redis.asyncio.SSLConnection):
    """An `AsyncSlotConnection` over TLS."""


FOLLOWERS: dict[type, type] = {
    redis.Connection: SlotConnection,
    redis.SSLConnection: TlsSlotConnection,
    redis.asyncio.Connection: AsyncSlotConnection,
    redis.asyncio.SSLConnection: AsyncTlsSlotConnection,
}


class SlotClient(redis.Redis):
    """Sends a command again after MOVED. A pipeline fails instead, as part of it may have run."""

    def execute_command(self, *arguments: Any, **options: Any) -> Any:
        for _ in range(_REDIRECTIONS):
            with contextlib.suppress(Moved):
                return super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        return super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]


class AsyncSlotClient(redis.asyncio.Redis):
    """A `SlotClient` for asyncio."""

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        for _ in range(_REDIRECTIONS):
            with contextlib.suppress(Moved):
                return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
