"""The tasks in the life of a file's batch, and running them on arq inside every gateway.

The set `agenda` in Redis says what is due, and gives a task out again once it stops advancing. So
nothing depends on arq's own retries, which wait out a crashed job's timeout.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import arq
import msgspec
import redis
import structlog
from arq.constants import abort_jobs_ss
from redis.asyncio.client import Pipeline

from tailrace.gateway.batches.concurrency import cancel_all, paced
from tailrace.gateway.batches.lines import ParsedLine, broken, read_line
from tailrace.gateway.batches.store import (
    CHUNK,
    FILE,
    TASK_LEASE,
    Argument,
    BatchStore,
    FileStore,
    new_id,
    no_room,
)
from tailrace.gateway.http.bodies import decode, dump
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.batchfile import BatchFileReader, InputLine
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.cell import CANCELLED, milliseconds
from tailrace.protocol.queue.connection import TIMEOUT
from tailrace.protocol.queue.producer import REDIS_UNAVAILABLE
from tailrace.protocol.queue.shards import Shards

BatchTask = Callable[[str, int], Awaitable[None]]
"""Takes the id of a batch or a file, and the number of the attempt."""

_AT_ONCE = 4
_POLL = 0.1
_RESTART = 2.0
_STALE = 60  # Seconds after which a job that nobody has started has long been replaced.
_CODEC: dict[str, Any] = {
    "job_serializer": msgspec.msgpack.encode,
    "job_deserializer": msgspec.msgpack.decode,
}

_LINES, _BYTES = 256, 2**20  # In one call to Redis, which serves nobody else meanwhile.
_PIECE = CHUNK // 4  # Bytes that are split into lines without a pause.

log = structlog.get_logger()


class _Pipeline(Pipeline):
    """Leaves out arq's set of aborted jobs. We abort none, and a cluster has it in another slot."""

    def zrem(self, name: Any, *values: Any) -> Any:
        return self if name == abort_jobs_ss else super().zrem(name, *values)


class _Arq(arq.ArqRedis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class TaskRunner:
    """Runs tasks on arq, or in this process while arq cannot use Redis."""

    def __init__(self, redis_url: str, cell: str, tasks: Mapping[str, BatchTask]) -> None:
        """`tasks` has one for each stage of a batch that has work to do, and `expire`."""
        self._shards = Shards(redis_url, cell)
        self._cell = cell
        self._tasks = tasks
        self._queue = f"{self._shards.home.keys.prefix}tasks"
        self._connections = self._shards.home.connect_async().connection_pool
        self._connections.connection_kwargs["socket_timeout"] = TIMEOUT  # arq sets none.
        self._arq = _Arq(self._connections, default_queue_name=self._queue, **_CODEC)
        self._is_up: bool | None = None
        self._local: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        logging.getLogger("arq").setLevel(logging.CRITICAL)  # `_perform` logs what matters.

    @property
    def _stem(self) -> str:
        """How a job's id begins. arq names keys after it, which a cluster needs in one slot."""
        return f"{{{self._cell}}}:" if self._shards.is_cluster else f"{self._cell}:"

    async def assign(self, subject: str, stage: str, attempt: int) -> None:
        name = stage if stage in self._tasks else "expire"
        arguments = (name, subject, attempt)
        if self._is_up:
            with contextlib.suppress(redis.RedisError, OSError):
                job_id = f"{self._stem}{name}:{subject}:{secrets.token_hex(4)}"
                await self._arq.enqueue_job(name, *arguments, _job_id=job_id, _expires=_STALE)
                return
        # arq cannot write to a full Redis, and these tasks are what empties one.
        task = asyncio.create_task(self._perform({}, *arguments))
        self._local.add(task)
        task.add_done_callback(self._local.discard)

    async def run(self) -> None:
        try:
            while True:
                await self._work()
                await asyncio.sleep(_RESTART)
        finally:
            await cancel_all(self._local)
            await self._connections.disconnect()

    async def _work(self) -> None:
        """arq's worker ends at the first error from Redis."""
        worker = arq.Worker(
            [arq.func(self._perform, name=name) for name in self._tasks],
            queue_name=self._queue,
            redis_pool=self._arq,
            on_startup=self._note_start,
            handle_signals=False,
            max_jobs=_AT_ONCE,
            max_tries=1,
            retry_jobs=False,
            keep_result=0,
            poll_delay=_POLL,
            health_check_interval=_STALE,
            **_CODEC,
        )
        try:
            await worker.main()
        except Exception as error:
            if isinstance(error, redis.exceptions.NoPermissionError) and self._is_up is not False:
                log.warning("this Redis user may not run arq, so batch tasks run without it")
            self._is_up = False
            await self._connections.disconnect(inuse_connections=False)
            if worker.tasks:  # They may well succeed: a full Redis refuses only arq's own writes.
                await asyncio.wait(worker.tasks.values())
        finally:
            await cancel_all(worker.tasks.values())

    async def _note_start(self, ctx: dict[Any, Any]) -> None:
        if self._shards.is_cluster:  # Jobs that came from one Redis have their keys elsewhere.
            async for job_id, _ in self._arq.zscan_iter(self._queue, f"{self._cell}:*"):
                await self._arq.zrem(self._queue, job_id)
        self._is_up = True

    async def _perform(self, ctx: dict[Any, Any], name: str, subject: str, attempt: int) -> None:
        try:
            async with self._slots:
                await self._tasks[name](subject, attempt)
        except RequestError as error:
            log.warning(
                "a batch task was cut short", task=name, cause=repr(error.__cause__ or error)
            )
        except Exception:
            log.exception("a batch task failed", task=name, subject=subject)


class _Superseded(Exception):
    """Another attempt has the task, or has done it."""


class _Attempt:
    """One try at a task, which holds its lease by making steps."""

    def __init__(self, store: BatchStore, batch_id: str, stage: str, number: int) -> None:
        self._store = store
        self._terms = (batch_id, stage, number, milliseconds(TASK_LEASE))
        self._renew_at = 0.0

    async def step(self, name: str, *arguments: Argument) -> None:
        """One of the steps in lua/advance.lua."""
        if not await self._store.run("advance", *self._terms, name, *arguments):
            raise _Superseded
        self._renew_at = time.monotonic() + TASK_LEASE / 5

    async def add(self, first: int, pending: list[ParsedLine]) -> None:
        parts: list[Argument] = []
        for parsed in pending:
            parts += parsed
        await self.step("add", first, *parts)

    async def keep_alive(self) -> None:
        if time.monotonic() > self._renew_at:
            await self.step("renew")


class BatchTasks:
    """The tasks of a file's batch: validate, feed, finalise and expire."""

    def __init__(self, store: BatchStore, settings: GatewaySettings) -> None:
        self._store = store
        self._files = FileStore(store)
        self._settings = settings
        self._record_lifetime = milliseconds(settings.file_expiry)
        self.tasks: dict[str, BatchTask] = {
            "validate": self.validate,
            "feed": self.feed,
            "finalise": self.finalise,
            "expire": self.expire,
        }

    async def validate(self, batch_id: str, number: int) -> None:
        """Only a fault of the whole file fails the batch, and it does so before any line runs."""
        attempt = _Attempt(self._store, batch_id, "validate", number)
        with contextlib.suppress(_Superseded):
            await attempt.keep_alive()
            batch = await self._store.record("batch", batch_id)
            try:
                total, model = await self._count(batch["file"], _endpoint(batch["terms"]), attempt)
                if shortage := await self._store.run("room", batch["owner"], total):
                    raise no_room(shortage, self._settings.file_quota)
            except RequestError as error:
                if (failure := error.event) == REDIS_UNAVAILABLE:
                    raise
                about = {"code": failure.code, "message": failure.message}
                reason = dump(about | {"param": "input_file_id", "line": None})
                await attempt.step("reject", reason, self._record_lifetime)
                log.info("batch failed", batch=batch_id, error=failure.code)
                return
            await attempt.step("accept", total, model)
            log.info("batch started", batch=batch_id, lines=total)
            await self.feed(batch_id, number)

    async def feed(self, batch_id: str, number: int) -> None:
        """Put the file's lines where the inbox's go, from the first that is not yet there."""
        attempt = _Attempt(self._store, batch_id, "feed", number)
        with contextlib.suppress(_Superseded):
            await attempt.keep_alive()
            batch = await self._store.record("batch", batch_id)
            added, endpoint = int(batch.get("added", 0)), _endpoint(batch["terms"])
            pending: list[ParsedLine] = []
            read = size = 0
            async for line in self._lines(batch["file"], attempt):
                if (read := read + 1) <= added:
                    continue
                pending.append(self._read(line, endpoint))
                size += len(line.data)
                if len(pending) == _LINES or size > _BYTES:
                    await attempt.add(added, pending)
                    added, pending, size = read, [], 0
            await attempt.add(added, pending)
            await attempt.step("run", read)

    async def finalise(self, batch_id: str, number: int) -> None:
        """The results are already in the form of files, so this only names them."""
        attempt = _Attempt(self._store, batch_id, "finalise", number)
        with contextlib.suppress(_Superseded):
            await attempt.step("finalise", new_id(FILE), new_id(FILE), self._record_lifetime)
            log.info("batch ended", batch=batch_id)

    async def expire(self, subject: str, number: int) -> None:
        await self._store.run("expire", subject, number, CANCELLED)

    async def _count(self, file_id: str, endpoint: str, attempt: _Attempt) -> tuple[int, str]:
        """Returns the number of lines, and the first model that one names."""
        total, model, limit = 0, "", self._settings.max_batch_lines
        async for line in self._lines(file_id, attempt):
            if (total := total + 1) > limit:
                message = f"The file has more than the limit of {limit} lines; split it up"
                raise RequestError(message, code="too_many_lines")
            model = model or self._read(line, endpoint).model
        if not total:
            raise RequestError("The file holds no request", code="empty_file")
        return total, model

    async def _lines(self, file_id: str, attempt: _Attempt) -> AsyncIterator[InputLine]:
        reader = BatchFileReader()
        async for data in self._files.content(file_id):
            await attempt.keep_alive()
            pieces = (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))
            async for line in paced(line for piece in pieces for line in reader.feed(piece)):
                yield line
        async for line in paced(reader.close()):
            yield line

    def _read(self, line: InputLine, endpoint: str) -> ParsedLine:
        if line.error:
            return broken(line.data, line.number, "invalid_line", line.error)
        return read_line(line.data, self._settings.max_body_size, line.number, endpoint)


def _endpoint(terms: str) -> str:
    return str(decode(terms)["endpoint"])
