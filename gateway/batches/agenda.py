"""Running the life cycle's tasks on arq, inside every gateway.

The set `agenda` in Redis says what is due, and gives a task out again once it stops advancing.
So nothing depends on arq's own retries, which wait out a crashed job's timeout.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import arq
import msgspec
import redis
import structlog

from tailrace.protocol.connection import TIMEOUT, connect_async
from tailrace.protocol.errors import RequestError
from tailrace.protocol.keys import Keys

BatchTask = Callable[
    [str, int], Awaitable[None]
]  # Takes a batch's or a file's id, and the attempt.

_AT_ONCE = 4
_POLL = 0.1
_RESTART = 2.0
_STALE = 60  # Seconds after which a job that nobody has started has long been replaced.
_CODEC: dict[str, Any] = {
    "job_serializer": msgspec.msgpack.encode,
    "job_deserializer": msgspec.msgpack.decode,
}

log = structlog.get_logger()


class TaskRunner:
    def __init__(self, redis_url: str, cell: str, tasks: Mapping[str, BatchTask]) -> None:
        """`tasks` has one for each stage of a batch that has work to do, and `expire`."""
        self._cell = cell
        self._tasks = tasks
        self._queue = f"{Keys(cell).prefix}tasks"
        self._connections = connect_async(redis_url).connection_pool
        self._connections.connection_kwargs["socket_timeout"] = TIMEOUT  # arq sets none.
        self._arq = arq.ArqRedis(self._connections, default_queue_name=self._queue, **_CODEC)
        self._is_up: bool | None = None
        self._here: set[asyncio.Task[None]] = set()
        self._room = asyncio.Semaphore(_AT_ONCE)
        logging.getLogger("arq").setLevel(logging.CRITICAL)  # `_perform` logs what matters.

    async def assign(self, subject: str, stage: str, attempt: int) -> None:
        name = stage if stage in self._tasks else "expire"
        arguments = (name, subject, attempt)
        if self._is_up:
            with contextlib.suppress(redis.RedisError, OSError):
                job_id = f"{self._cell}:{name}:{subject}:{secrets.token_hex(4)}"
                await self._arq.enqueue_job(name, *arguments, _job_id=job_id, _expires=_STALE)
                return
        # arq cannot write to a full Redis, and these tasks are what empties one.
        task = asyncio.create_task(self._perform({}, *arguments))
        self._here.add(task)
        task.add_done_callback(self._here.discard)

    async def run(self) -> None:
        try:
            while True:
                await self._work()
                await asyncio.sleep(_RESTART)
        finally:
            await cancel_all(self._here)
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
        self._is_up = True

    async def _perform(self, ctx: dict[Any, Any], name: str, subject: str, attempt: int) -> None:
        try:
            async with self._room:
                await self._tasks[name](subject, attempt)
        except RequestError as error:
            log.warning(
                "a batch task was cut short", task=name, cause=repr(error.__cause__ or error)
            )
        except Exception:
            log.exception("a batch task failed", task=name, subject=subject)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel until they end: the Redis library's timeouts can swallow a cancellation."""
    stopping = list(tasks)
    while running := [task for task in stopping if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=1)
    await asyncio.gather(*stopping, return_exceptions=True)
