"""How a gateway follows jobs' logs: a reader for each stream, and one subscription for all."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import get_args

import redis.asyncio
import structlog

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed, Terminal
from tailrace.protocol.queue.background import repeat
from tailrace.protocol.queue.connection import TIMEOUT
from tailrace.protocol.queue.subscription import subscribe_async
from tailrace.protocol.records import BrokenLog, Record, deliveries, ends_job, unpack, whole_length

_BUFFER = 32 * 1024  # Bytes held for a slow reader. The rest stays in the log until it is due.
_RETRY = 0.1
_LOOKS = (2, 3, 5, 9)  # Ticks of silence at which a log is looked at, and then every `_RARELY`.
_RARELY = 16
_TERMINAL = frozenset(get_args(Terminal))
LOST = Failed(503, "stream_lost", "Redis lost this request's state, so its answer cannot go on.")

log = structlog.get_logger()

ReadLog = Callable[[int, int], Awaitable[bytes | None]]  # From an offset, at most so many bytes.
Forward = Callable[[list[Record]], bool]  # Deals with records at once, or else returns false.


class WorkerTracker:
    """A record of which worker wrote which part of a log, since the log does not say.

    Each claim notes its worker and the log's length in the job's hash. From the second on it also
    sends each reader an empty delivery as a hint, so the hash is not read for every token.
    """

    def __init__(self, read: Callable[[], Awaitable[bytes | None]]) -> None:
        self.worker = b""  # Wrote the last records. Empty if that is unknown.
        self.may_have_changed = True
        self._read = read  # Gives `None` while Redis is away.
        self._starts: list[tuple[int, bytes]] = []

    async def of_one_worker(self, offset: int, size: int) -> int:
        """How many of the `size` bytes at `offset` are one worker's."""
        if self.may_have_changed:
            self.may_have_changed = False  # Before the read, during which a hint may come.
            if (noted := await self._read()) is not None:
                words = noted.split()
                self._starts = list(zip(map(int, words[::2]), words[1::2], strict=True))
            self.may_have_changed |= not noted  # A job's first claim sends no hint.
        for start, worker in self._starts:
            if start > offset:
                return min(size, start - offset)
            self.worker = worker
        return size


class LogReader(AsyncIterator[list[Record]]):
    """An iterator of one job's records, each once and in order. The terminal one always comes.

    Published frames only deliver records sooner. Whenever one is missing, it reads the log.
    """

    def __init__(self, job_id: str, read_log: ReadLog) -> None:
        self.job_id = job_id
        self.view = b""  # What the job's gateway stored with it.
        self.exists = False  # Redis is known to have had the job.
        self.ended = False
        self.saw_job_end = False  # The terminal record came from the log, not from this reader.
        self.behind = False  # The log has records that no frame will bring.
        self.start = 0  # The offset of the records that `next` last gave.
        self.tracker: WorkerTracker | None = None  # If set, `next` never mixes workers' records.
        self.forward: Forward | None = None  # See `flush`.
        self._read_log = read_log
        self._silence = 0  # Ticks since anything arrived.
        self._buffer = bytearray()
        self._received = 0  # The offset in the log at which the buffer ends.
        self._checksum = 0
        self._may_be_cut = False  # The last read of the log may have stopped inside a record.
        self._failure: Failed | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def offset(self) -> int:
        """How many bytes of the log have been read."""
        return self._received - len(self._buffer)

    async def __anext__(self) -> list[Record]:
        if self.ended:
            raise StopAsyncIteration
        return await self.next(None)

    async def next(self, timeout: float | None) -> list[Record]:
        """The records that have arrived. Empty if `timeout` seconds pass without one."""
        size = await self._arrival(timeout)
        if not size and self._failure and not self.ended:
            return self._end_with(self._failure)
        if self.tracker and size:
            size = await self.tracker.of_one_worker(self.offset, size)
        self.start = self.offset
        return self._drain(size)

    async def read_whole(self, hold: Callable[[int], None]) -> bytearray:
        """The log as bytes, once it has ended. `hold` is told of each part before it is kept.

        Raises `RequestError` if the log cannot be had.
        """
        whole = bytearray()
        while not self.ended:
            size = await self._arrival(None)
            if not size:
                raise RequestError.from_event(self._failure or LOST)
            hold(size)
            records = self._take(size)
            self.ended = self.saw_job_end = ends_job(records)
            whole += records
        return whole

    def deliver(self, offset: int, records: bytes) -> None:
        """Take a frame's part, for the next `flush`. This never waits for the reader."""
        if not records:
            self.recheck_worker()
        if offset > self._received or len(self._buffer) > _BUFFER:
            self.fall_behind()
        else:
            self._extend(offset, records)

    def flush(self) -> None:
        """Pass on what was delivered, if the reader waits for it.

        Waking its task costs more than all else that a token needs, so `forward` is first offered
        any records but the last. Its errors go to the reader.
        """
        if (waiter := self._waiter) and not waiter.done() and self._buffer:
            try:
                if not self._forwards():
                    waiter.set_result(None)
            except Exception as error:
                waiter.set_exception(error)

    def tick(self) -> bool:
        """Whether it is time to look at the log. Most silent jobs just wait, so ever less often.

        The look also keeps a finished log from expiring under a reader that is behind.
        """
        self._silence += 1
        return self.behind or self._silence in _LOOKS or self._silence % _RARELY == 0

    def suspect_gap(self) -> None:
        """Frames and hints may have been missed."""
        self._silence = min(self._silence, 1)
        self.recheck_worker()

    def compare(self, log_length: int, goes_on: bool) -> None:
        """Take what a look at the log has found."""
        if log_length > self._received:
            self.fall_behind()
        elif not goes_on:
            self.fail(LOST)  # Unless the terminal record is already in the buffer.

    def fall_behind(self) -> None:
        self.behind = True
        self._wake()

    def recheck_worker(self) -> None:
        if self.tracker:
            self.tracker.may_have_changed = True

    def fail(self, failure: Failed) -> None:
        """End after the records that have arrived."""
        self._failure = failure
        self._wake()

    async def _arrival(self, timeout: float | None) -> int:
        """Wait for whole records, and return their size: 0 after a timeout or a failure."""
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not (size := self._whole_records()) and not self.ended:
            if self.behind:
                await self._catch_up()
            elif self._failure or (deadline is not None and loop.time() >= deadline):
                break
            else:
                await self._wait(loop, deadline)
        return size

    def _forwards(self) -> bool:
        if not self.forward or len(self._buffer) > _BUFFER:
            return False
        try:
            records = unpack(self._buffer, self._checksum)
        except BrokenLog:  # Or it is only cut short, which `next` can tell.
            return False
        last = records[-1]
        if type(last.events[-1]) in _TERMINAL or not self.forward(records):
            return False
        self._checksum = last.checksum
        self._buffer.clear()
        return True

    def _extend(self, offset: int, records: bytes) -> None:
        if fresh := records[self._received - offset :]:
            self._buffer += fresh
            self._received += len(fresh)
            self._silence = 0

    async def _catch_up(self) -> None:
        self.behind = False
        offset = self._received
        if (piece := await self._read_log(offset, _BUFFER)) is None:
            self.suspect_gap()  # The next look at the log leads to another try.
        else:
            self._may_be_cut = len(piece) == _BUFFER
            self.behind |= self._may_be_cut
            self.recheck_worker()
            self._extend(offset, piece)

    def _whole_records(self) -> int:
        return whole_length(self._buffer) if self._may_be_cut else len(self._buffer)

    async def _wait(self, loop: asyncio.AbstractEventLoop, deadline: float | None) -> None:
        self._waiter = loop.create_future()
        timer = None if deadline is None else loop.call_at(deadline, self._wake)
        try:
            await self._waiter
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _take(self, size: int) -> bytes:
        records = bytes(self._buffer[:size])
        del self._buffer[:size]
        return records

    def _drain(self, size: int) -> list[Record]:
        try:
            records = unpack(self._take(size), self._checksum)
        except BrokenLog as error:
            log.error("the job's log has diverged", request_id=self.job_id, cause=str(error))
            return self._end_with(LOST)
        if records:
            self._checksum = records[-1].checksum
            self.ended = self.saw_job_end = isinstance(records[-1].events[-1], Terminal)
        return records

    def _end_with(self, failure: Failed) -> list[Record]:
        self.ended = True
        return [Record((failure,), 0)]


class Subscriber:
    """A gateway's one subscription, which hands published frames to every `LogReader`."""

    def __init__(self, client: redis.asyncio.Redis, channel: str) -> None:
        self.subscribed = asyncio.Event()
        self._client = client
        self._channel = channel
        self._readers: dict[bytes, list[LogReader]] = {}
        self._unflushed: dict[LogReader, None] = {}  # In order.

    @contextlib.contextmanager
    def serving(self, reader: LogReader) -> Iterator[LogReader]:
        job_id = reader.job_id.encode()
        readers = self._readers.setdefault(job_id, [])
        readers.append(reader)
        try:
            yield reader
        finally:
            readers.remove(reader)
            if not readers:
                del self._readers[job_id]

    def open_readers(self) -> list[LogReader]:
        return [reader for readers in self._readers.values() for reader in readers if reader.exists]

    async def run(self) -> None:
        """Hand each frame's records to their readers, until cancelled."""
        await repeat("subscription", self._listen_until_lost, _RETRY)

    async def _listen_until_lost(self) -> None:
        with contextlib.suppress(redis.RedisError, OSError):
            await self._listen()

    async def _listen(self) -> None:
        # lua/watch.lua sends an empty frame at every tick, so silence is a dead link.
        messages = subscribe_async(self._client, [self._channel], TIMEOUT)
        async with contextlib.aclosing(messages):
            async for _, frame in messages:
                self.subscribed.set()
                if frame is None:  # The subscription is new.
                    for reader in self.open_readers():
                        reader.suspect_gap()
                elif frame:
                    self._deliver(frame)

    def _deliver(self, frame: bytes) -> None:
        if not self._unflushed:  # After every frame that is here, so a busy gateway catches up.
            asyncio.get_running_loop().call_soon(self._flush)
        for job_id, offset, records in deliveries(frame):
            for reader in self._readers.get(job_id, ()):
                reader.deliver(offset, records)
                self._unflushed[reader] = None

    def _flush(self) -> None:
        readers, self._unflushed = self._unflushed, {}
        for reader in readers:
            reader.flush()
