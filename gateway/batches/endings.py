"""From the log of a line's job to the line's result."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import structlog

from tailrace.gateway.apis.base import ReplyStores
from tailrace.gateway.batches.results import LineResult, answered, halted, never_ran, refused
from tailrace.gateway.tickets import decode_spec
from tailrace.gateway.wire import explain
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Done, Failed
from tailrace.protocol.records import unpack
from tailrace.protocol.submitter import REDIS_UNAVAILABLE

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
