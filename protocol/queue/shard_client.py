"""A gateway's connections to one shard, and the lease and subscription that it keeps there."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

import redis
import structlog

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed
from tailrace.protocol.queue.admission import refusal
from tailrace.protocol.queue.background import repeat
from tailrace.protocol.queue.cell import SWEEP_ARGUMENTS, TICK, Scripts, milliseconds
from tailrace.protocol.queue.connection import TIMEOUT, is_outage, patience
from tailrace.protocol.queue.log_reader import LogReader, Subscriber
from tailrace.protocol.queue.shards import Shard
from tailrace.protocol.queue.turns import Turns

_LOOKS_AT_ONCE = 256  # Logs in one script.
_LONGEST_SILENCE = 3 * TICK  # After which a shard is avoided, though its calls have yet to fail.
_GLANCE = 0.1  # Seconds between looks at whether a shard is still worth waiting for.
REDIS_UNAVAILABLE = Failed(
    503, "redis_unavailable", "Redis is unreachable or takes no writes. Try again shortly."
)
COMMAND_FAILED = Failed(500, "internal_error", "A command failed in Redis; see the gateway's log.")

log = structlog.get_logger()

Command = Callable[[], Awaitable[Any] | Any]
Argument = str | bytes | int
_T = TypeVar("_T")


class ShardClient:
    """A gateway's link to one shard. Shards share nothing, so one that hangs holds up no other.

    Each kind of work has connections of its own, so no number of new requests holds up the lease,
    a running stream or a probe. Within a kind, owners take turns.
    """

    def __init__(self, shard: Shard, gateway: str, lease: float, outage_timeout: float) -> None:
        self.shard = shard
        self.keys = shard.keys
        # `call` gives up sooner than this, unless the gateway itself has stalled.
        self.client = shard.connect_async(4 * TIMEOUT)
        self.scripts = Scripts(self.client, self.keys)
        self.for_requests = Turns(16)
        self.for_logs = Turns(4)
        self.for_probes = Turns(2)
        self.for_upkeep = Turns(1)
        self._gateway = gateway
        self._lease = lease
        self._outage_timeout = outage_timeout
        self._subscriber = Subscriber(self.client, self.keys.frames(gateway))
        self._followed: Counter[str] = Counter()
        self._answered_at = time.monotonic()  # When Redis last answered a call.
        self._silent_at = 0.0  # When a call last timed out with none answered in its time.
        self._has_failed = False  # Since the last upkeep.
        self._away_since: float | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def is_away(self) -> bool:
        """Whether to do without this shard, where there is a choice."""
        return self._has_failed or time.monotonic() - self._answered_at > _LONGEST_SILENCE

    def open(self) -> None:
        self.start(self._subscriber.run())
        self.start(repeat("upkeep", self._maintain, TICK))

    async def subscribed(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._subscriber.subscribed.wait(), TIMEOUT)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.client.aclose()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """A task that nobody has to await, and that ends with this link at the latest."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def run(self, script: str, *arguments: Argument, turns: Turns | None = None) -> Any:
        return await self.call(lambda: self.scripts.run(script, *arguments), turns)

    async def call(self, command: Command, turns: Turns | None = None) -> Any:
        """Run a command of `client`, in the current owner's turn.

        Raises `RequestError` if Redis refuses it, and within seconds if Redis is away.
        """
        asked_at = time.monotonic()
        async with turns or self.for_requests:
            return await self.send(command, asked_at)

    async def send(self, command: Command, asked_at: float) -> Any:
        """No wait for a turn is too long, unless Redis has been found silent in the meantime."""
        sent_at = time.monotonic()
        if self._silent_at > max(asked_at, self._answered_at):
            raise RequestError.from_event(REDIS_UNAVAILABLE) from TimeoutError()
        try:
            async with patience(TIMEOUT + 1):
                reply = await command()
        except redis.OutOfMemoryError as error:
            raise refusal("redis_full") from error
        except (redis.RedisError, OSError) as error:
            if not is_outage(error):
                log.exception("a command failed in Redis")
                raise RequestError.from_event(COMMAND_FAILED) from error
            self._has_failed = True
            if isinstance(error, TimeoutError) and self._answered_at < sent_at:
                self._silent_at = time.monotonic()
            if isinstance(error, redis.ReadOnlyError):  # The address may lead to a new master.
                await self.client.connection_pool.disconnect(inuse_connections=False)
            raise RequestError.from_event(REDIS_UNAVAILABLE) from error
        self._answered_at = time.monotonic()
        return reply

    @contextlib.contextmanager
    def follow(self, job_id: str) -> Iterator[LogReader]:
        async def read_log(offset: int, size: int) -> bytes | None:
            with contextlib.suppress(RequestError):  # The next look at the log tries again.
                key, last = self.keys.log(job_id), offset + size - 1
                read = functools.partial(self.client.getrange, key, offset, last)
                return bytes(await self.call(read, self.for_logs))
            return None

        self._followed[job_id] += 1
        try:
            with self._subscriber.serving(LogReader(job_id, read_log)) as reader:
                yield reader
        finally:
            self._followed[job_id] -= 1
            if not self._followed[job_id]:
                del self._followed[job_id]

    def follows(self, job_id: str) -> bool:
        return job_id in self._followed

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        with contextlib.suppress(asyncio.CancelledError, RequestError):  # Any other is logged.
            task.result()

    async def _maintain(self) -> None:
        try:
            await self._check_silent_logs()
            await self.run("sweep", *SWEEP_ARGUMENTS, turns=self.for_upkeep)
        except RequestError as error:
            if error.event == REDIS_UNAVAILABLE:  # Any other fault has been logged.
                self._note_outage(error)
                return
        if self._away_since:
            log.info("Redis is back", shard=self.shard.name)
        self._away_since, self._has_failed = None, False

    def _note_outage(self, error: RequestError) -> None:
        if not self._away_since:
            self._away_since = time.monotonic()
            log.warning("Redis is away", shard=self.shard.name, cause=repr(error.__cause__))
        if time.monotonic() - self._away_since > self._outage_timeout:
            for reader in self._subscriber.open_readers():
                reader.fail(REDIS_UNAVAILABLE)

    async def _check_silent_logs(self) -> None:
        """Also renews the lease, so the script runs even with no log to look at."""
        due = [reader for reader in self._subscriber.open_readers() if reader.tick()]
        lease = self._gateway, milliseconds(self._lease)
        for start in range(0, len(due) or 1, _LOOKS_AT_ONCE):
            readers = due[start : start + _LOOKS_AT_ONCE]
            ids = (reader.job_id for reader in readers)
            found = await self.run("watch", *lease, *ids, turns=self.for_upkeep)
            for reader, length, goes_on in zip(readers, found[::2], found[1::2], strict=True):
                reader.compare(length, bool(goes_on))


async def poll(
    shards: Iterable[ShardClient], question: Callable[[ShardClient], Coroutine[Any, Any, _T]]
) -> list[_T]:
    """Ask shards at once, and leave out any that fails, is away, or turns out to be."""
    asked = {shard: shard.start(question(shard)) for shard in shards if not shard.is_away}
    while awaited := [task for shard, task in asked.items() if not (task.done() or shard.is_away)]:
        await asyncio.wait(awaited, timeout=_GLANCE)
    return [task.result() for task in asked.values() if task.done() and not task.exception()]


async def search(
    shards: Iterable[ShardClient], question: Callable[[ShardClient], Coroutine[Any, Any, _T | None]]
) -> tuple[ShardClient, _T] | None:
    """The first shard that has an answer. Only if none has does one that is away raise."""
    asked = {shard.start(question(shard)): shard for shard in shards}
    failure = None
    while asked:
        done, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            shard = asked.pop(task)
            if error := task.exception():
                failure = error
            elif (answer := task.result()) is not None:
                return shard, answer
    if failure:
        raise failure
    return None
