"""The loop that moves lines: out of the inbox, into jobs, and from ended jobs into results.

It is a loop, and not a task of arq's, because it must keep up with the workers and must run while
Redis is full. One gateway runs it at a time, which only saves work: each step is safe to repeat.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import msgspec
import structlog
from aiohttp import web

from tailrace.gateway.batches.concurrency import cancel_all, paced
from tailrace.gateway.batches.feeder import LineFeeder
from tailrace.gateway.batches.lines import (
    LineResult,
    ParsedLine,
    answered,
    broken,
    decode_line,
    halted,
    never_ran,
    read_line,
    refused,
    settle,
)
from tailrace.gateway.batches.store import FORMAT, TASK_LEASE, Argument, BatchStore
from tailrace.gateway.batches.tasks import BatchTasks, TaskRunner
from tailrace.gateway.http.connection import to_failure
from tailrace.gateway.http.sharing import compute
from tailrace.gateway.serving.relay import decode_spec
from tailrace.gateway.serving.replies import build_reply, events_in
from tailrace.gateway.serving.store import ResponseStore
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.events import Done, Failed
from tailrace.protocol.jobs import new_job_id
from tailrace.protocol.metrics.recording import JobUsage
from tailrace.protocol.queue.cell import CANCELLED, milliseconds
from tailrace.protocol.queue.producer import REDIS_UNAVAILABLE
from tailrace.protocol.queue.turns import Turns, on_behalf_of
from tailrace.protocol.records import iter_records
from tailrace.protocol.tenants import INBOX

_LEASE = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.16
_BUSY = 128  # Lines in one round that suggest more are there already.

log = structlog.get_logger()


class EndedJob(NamedTuple):
    """A job that has ended, as lua/survey.lua lists it."""

    job_id: bytes
    batch: bytes
    key: bytes
    custom_id: bytes
    spec: bytes
    log: bytes | None  # `None` if it is large.
    owner: bytes
    halt: bytes | None


async def _line_result(job: EndedJob, job_log: bytes, responses: ResponseStore) -> LineResult:
    """The result of an ended job's line. A fault costs that line alone, unless Redis is away."""
    names = {"request_id": job.job_id.decode(), "batch": job.batch.decode()}
    with structlog.contextvars.bound_contextvars(**names), on_behalf_of(job.owner.decode()):
        try:
            return await _read_result(job, job_log, responses)
        except Exception as error:
            if (failure := to_failure(error)) == REDIS_UNAVAILABLE:
                raise
            result = never_ran(job.custom_id.decode(), failure.code, failure.message)
            return LineResult(job.batch, job.key, job.job_id, "errors", result)


async def _read_result(job: EndedJob, job_log: bytes, responses: ResponseStore) -> LineResult:
    spec, custom_id = await compute(len(job.spec), decode_spec, job.spec), job.custom_id.decode()
    meta, place = spec.meta, (job.batch, job.key, job.job_id)
    ids = (meta.id, custom_id, job.job_id.decode())
    reply = await build_reply(spec.path, meta, spec.view, job_log)
    last = reply.last
    log.info("batch line", route=spec.path, error=last.code if isinstance(last, Failed) else None)
    if isinstance(last, Failed):
        if last.code == "queue_timeout":  # A line waits for as long as its batch does.
            return LineResult(*place, "again")
        halt = job.halt if last.code == "cancelled" else None
        result = halted(custom_id, halt) if halt else refused(*ids, spec.path, last)
        return LineResult(*place, "errors", result, *await _tokens_in(job_log))

    assert isinstance(last, Done)
    if spec.is_stored:
        events = await compute(len(job_log), events_in, job_log)
        with contextlib.suppress(TooManyRequests):  # A full Redis must not cost the answer.
            await responses.save(spec, events, job.owner.decode())
    result = await compute(len(reply.body), answered, *ids, 200, msgspec.Raw(reply.body))
    prompt = (last.prompt_tokens, last.cached_tokens)
    output = (last.completion_tokens, last.reasoning_tokens)
    return LineResult(*place, "output", result, *prompt, *output)


async def _tokens_in(job_log: bytes) -> tuple[int, int, int]:
    """The usage of a job that failed, whose last record does not state it."""
    used = JobUsage()
    async for record in paced(iter_records(job_log)):
        used.add(record.events)
    return used.prompt_tokens, used.cached_tokens, used.generated_tokens


class Dispatcher:
    """Asks Redis for the batches' next work, and does it, round after round."""

    def __init__(
        self,
        settings: GatewaySettings,
        store: BatchStore,
        feeder: LineFeeder,
        responses: ResponseStore,
    ) -> None:
        self._store = store
        self._feeder = feeder
        self._tasks = TaskRunner(
            settings.redis_url, settings.cell, BatchTasks(store, settings).tasks
        )
        self._responses = responses
        self._longest_line = settings.max_body_size
        self._expiry = milliseconds(settings.result_expiry)
        self._terms = (new_job_id(), milliseconds(_LEASE), milliseconds(TASK_LEASE), FORMAT)
        self._wakeup = asyncio.Event()
        self._large: dict[bytes, asyncio.Task[None]] = {}  # By job.
        self._large_turns = Turns(2)

    def wake(self) -> None:
        self._wakeup.set()

    async def running(self, app: web.Application) -> AsyncIterator[None]:
        """Run this loop and the batches' tasks for as long as the application runs."""
        loops = [asyncio.create_task(loop()) for loop in (self._run, self._tasks.run)]
        yield
        for loop in loops:  # In this order, because the first assigns tasks to the second.
            await cancel_all([loop])
        await cancel_all(self._large.values())
        await self._feeder.close()

    async def _run(self) -> None:
        pause, is_stuck = _SHORTEST_PAUSE, False
        while True:
            self._wakeup.clear()
            try:
                moved, is_stuck = await self._round(), False
            except Exception as error:
                if not is_stuck and isinstance(error, RequestError):
                    log.warning("batches are held up", cause=repr(error.__cause__ or error))
                elif not is_stuck:
                    log.exception("batches are held up")
                moved, is_stuck = 0, True
            pause = _SHORTEST_PAUSE if moved else min(2 * pause, _LONGEST_PAUSE)
            if moved < _BUSY:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._wakeup.wait()

    async def _round(self) -> int:
        """Returns how many lines it has moved."""
        served = self._feeder.served
        work = await self._store.run("survey", *self._terms, self._longest_line, *served)
        if not work:
            return 0
        entries, ended, leftovers, demand, tasks = work
        for subject, stage, attempt in tasks:
            await self._tasks.assign(subject.decode(), (stage or b"").decode(), attempt)
        await self._admit(entries)
        fed = await self._feeder.feed(demand)
        results = []
        async for job in paced(map(EndedJob._make, ended)):
            if job.log is not None:
                results.append(await _line_result(job, job.log, self._responses))
            elif job.job_id not in self._large:
                self._large[job.job_id] = asyncio.create_task(self._settle_large(job))
        results += [
            LineResult(batch, key, b"", "errors", halted(decode_line(line).custom_id, halt))
            async for batch, key, line, halt in paced(leftovers)
        ]
        await settle(self._store, results, self._expiry)
        self._feeder.forget((batch, key) for batch, key, *_ in leftovers)
        return len(entries) + fed + len(results)

    async def _settle_large(self, job: EndedJob) -> None:
        """This may take seconds, for which no other line waits."""
        try:
            with on_behalf_of(job.owner.decode()):
                async with self._large_turns:
                    if job_log := await self._store.read_log(job.job_id.decode()):
                        result = await _line_result(job, job_log, self._responses)
                        await settle(self._store, [result], self._expiry)
        except RequestError as error:  # The next round lists the job again.
            log.warning("a line's result is held up", cause=repr(error.__cause__ or error))
        finally:
            del self._large[job.job_id]

    async def _admit(self, entries: Sequence[Any]) -> None:
        arguments: list[Argument] = []
        async for entry, name, line, cancel in paced(entries):
            if name is None:
                log.warning(
                    "dropped an entry of the inbox that names no batch", entry=entry.decode()
                )
                arguments += (entry, "drop", "", *ParsedLine())
            elif line is None and cancel == b"1":
                arguments += (entry, "cancel", name, *ParsedLine())
            elif line is None:
                refusal = broken(b"", None, "invalid_line", "the entry has no field 'line'")
                arguments += (entry, "line", name, *refusal)
            else:
                with on_behalf_of(INBOX.owner):
                    parsed = await compute(len(line), read_line, line, self._longest_line)
                arguments += (entry, "line", name, *parsed)
        if arguments:
            await self._store.run("admit", FORMAT, self._expiry, CANCELLED, *arguments)
