"""From the log of a line's job to the line's result.

The loop that moves lines: out of the inbox, into jobs, and from ended jobs into results.

It is a loop, and not a task of arq's, because it must keep up with the workers and must run while
Redis is full. One gateway runs it at a time, which only saves work: each step is safe to repeat.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import structlog

from tailrace.gateway.apis.common.api import ReplyStores
from tailrace.gateway.batches.concurrency import paced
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
from tailrace.gateway.batches.tasks import TaskRunner
from tailrace.gateway.http.connection import explain
from tailrace.gateway.serving.relay import decode_spec
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.events import Done, Failed
from tailrace.protocol.jobs import new_job_id
from tailrace.protocol.queue.cell import CANCELLED, milliseconds
from tailrace.protocol.queue.producer import REDIS_UNAVAILABLE
from tailrace.protocol.records import unpack

log = structlog.get_logger()


class EndedJob(NamedTuple):
    """A job that has ended, as lua/survey.lua lists it."""

    job_id: bytes
    batch: bytes
    key: bytes
    custom_id: bytes
    ticket: bytes
    log: bytes
    owner: bytes | None
    halt: bytes | None


async def conclude(ending: EndedJob, memories: ReplyStores) -> LineResult:
    """A fault of ours costs this line alone. Raises only if Redis is away."""
    names = {"request_id": ending.job_id.decode(), "batch": ending.batch.decode()}
    with structlog.contextvars.bound_contextvars(**names):
        try:
            return await _conclude(ending, memories)
        except Exception as error:
            if (failure := explain(error)) == REDIS_UNAVAILABLE:
                raise
            result = never_ran(ending.custom_id.decode(), failure.code, failure.message)
            return LineResult(ending.batch, ending.key, ending.job_id, "errors", result)


async def _conclude(ending: EndedJob, memories: ReplyStores) -> LineResult:
    ticket, custom_id = decode_spec(ending.ticket), ending.custom_id.decode()
    stamp, place = ticket.stamp, (ending.batch, ending.key, ending.job_id)
    ids = (stamp.id, custom_id, ending.job_id.decode())
    events = [event for record in unpack(ending.log) for event in record.events]
    last = events[-1]
    log.info("batch line", route=ticket.path, error=last.code if isinstance(last, Failed) else None)
    if isinstance(last, Failed):
        if last.code == "queue_timeout":  # A line waits for as long as its batch does.
            return LineResult(*place, "again")
        if last.code == "cancelled" and ending.halt:
            return LineResult(*place, "errors", halted(custom_id, ending.halt))
        return LineResult(*place, "errors", refused(*ids, ticket.path, last))

    assert isinstance(last, Done)
    if (memory := memories.get(ticket.path)) and memory.keeps(ticket.view):
        with contextlib.suppress(TooManyRequests):  # A full Redis must not cost the answer.
            await memory.keep(stamp, ticket.view, events, (ending.owner or b"").decode())
    result = answered(*ids, 200, ticket.api.whole(stamp, ticket.view, events))
    prompt = (last.prompt_tokens, last.cached_tokens)
    output = (last.completion_tokens, last.reasoning_tokens)
    return LineResult(*place, "output", result, *prompt, *output)


_LEASE = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.16
_BUSY = 128  # Lines in one round that suggest more are there already.


class Dispatcher:
    def __init__(
        self,
        settings: GatewaySettings,
        ledger: BatchStore,
        feeder: LineFeeder,
        agenda: TaskRunner,
        memories: ReplyStores,
    ) -> None:
        self._ledger = ledger
        self._feeder = feeder
        self._agenda = agenda
        self._memories = memories
        self._longest_line = settings.max_body_size
        self._expiry = milliseconds(settings.result_expiry)
        self._terms = (new_job_id(), milliseconds(_LEASE), milliseconds(TASK_LEASE), FORMAT)
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self) -> None:
        pause, is_stuck = _SHORTEST_PAUSE, False
        while True:
            self._news.clear()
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
                        await self._news.wait()

    async def _round(self) -> int:
        """Returns how many lines it has moved."""
        served = self._feeder.served
        work = await self._ledger.run("survey", *self._terms, self._longest_line, *served)
        if not work:
            return 0
        entries, endings, leftovers, demand, tasks = work
        for subject, stage, attempt in tasks:
            await self._agenda.assign(subject.decode(), (stage or b"").decode(), attempt)
        await self._admit(entries)
        fed = await self._feeder.feed(demand)
        settlements = [
            await conclude(EndedJob(*row), self._memories) async for row in paced(endings)
        ]
        settlements += [
            LineResult(batch, key, b"", "errors", halted(decode_line(line).custom_id, halt))
            async for batch, key, line, halt in paced(leftovers)
        ]
        await settle(self._ledger, settlements, self._expiry)
        return len(entries) + fed + len(settlements)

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
            else:
                arguments += (entry, "line", name, *self._read(line))
        if arguments:
            await self._ledger.run("admit", FORMAT, self._expiry, CANCELLED, *arguments)

    def _read(self, line: bytes | None) -> ParsedLine:
        if line is None:
            return broken(b"", None, "invalid_line", "the entry has no field 'line'")
        return read_line(line, self._longest_line)
