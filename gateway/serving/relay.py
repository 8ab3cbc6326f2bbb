"""Carrying a job's events to a client, whole or as a stream, until the gateway shuts down."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from tailrace.gateway.apis.base import ReplyStore, ReplyStores
from tailrace.gateway.framing import EventPosition, Framer
from tailrace.gateway.tickets import ReplySpec
from tailrace.gateway.wire import IDEMPOTENCY_KEY, OUTCOME, TENANT, explain, json_response
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted, Done, Event, Failed
from tailrace.protocol.feed import LogReader
from tailrace.protocol.records import Record

PING_INTERVAL = 10.0  # Seconds; well within the idle limits of common proxies.
LAST_WRITE_TIMEOUT = 1.0  # Seconds that a client gets to take the error that ends its stream.

_SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds chunks back.
}


class _ReplyReader:
    """A feed that gives only logged records, and stores the reply before it gives the last."""

    def __init__(
        self, feed: LogReader, ticket: ReplySpec, memory: ReplyStore[Any] | None, tenant: str
    ) -> None:
        self.feed = feed
        self.is_detached = bool(feed.view)
        self.events: list[Event] = []  # All so far, if they are needed again.
        self.last: Event | None = None
        self._ticket = ticket
        self._memory = memory if memory and memory.keeps(ticket.view) else None
        self._tenant = tenant

    async def next(self, timeout: float | None, *, collect: bool = False) -> list[Record]:
        if not (records := await self.feed.next(timeout)):
            return records
        self.last = last = records[-1].events[-1]
        if isinstance(last, Failed) and not self.feed.saw_job_end:
            raise RequestError.from_event(last)
        if collect or self._memory:
            self.events += [event for record in records for event in record.events]
        if self._memory and isinstance(last, Done):  # A client may use the reply's id at once.
            ticket = self._ticket
            try:
                await self._memory.keep(ticket.stamp, ticket.view, self.events, self._tenant)
            except RequestError as error:
                if not self.is_detached:  # Otherwise the log stands in for the stored reply.
                    if not ticket.stream:
                        raise
                    self.last = error.event
                    records[-1] = Record((*records[-1].events[:-1], error.event), 0)
        return records


class Relay:
    def __init__(self, memories: ReplyStores) -> None:
        self._memories = memories
        self._deadline: float | None = None
        self._timers: set[asyncio.Timeout] = set()

    async def whole(self, request: web.Request, ticket: ReplySpec, feed: LogReader) -> web.Response:
        reading = self._read(request, ticket, feed)
        async with self._until_shutdown():
            while not feed.ended:
                await reading.next(None, collect=True)
        if isinstance(reading.last, Failed):
            return _refusal(request, ticket, reading.last)
        _note(request, reading.last)
        response = json_response(ticket.api.whole(ticket.stamp, ticket.view, reading.events))
        response.headers.update(_caveats(reading.events[0]))
        return response

    async def stream(
        self,
        request: web.Request,
        ticket: ReplySpec,
        feed: LogReader,
        *,
        with_ids: bool = False,
        after: EventPosition | None = None,
        skip: int = 0,
    ) -> web.StreamResponse:
        api, reading = ticket.api, self._read(request, ticket, feed)
        assert api.stream is not None
        stream = api.stream(ticket.stamp, ticket.view)
        framer = Framer(
            stream, feed.job_id, with_ids=with_ids, after=after, skip=skip, shifts=feed.shifts
        )

        # No header goes out before a worker has accepted the job and the client's place in its log
        # is found, so that a refusal has its own status.
        async with self._until_shutdown():
            records = await reading.next(None)
            first = records[0].events[0]
            if isinstance(first, Failed) and not after and first.code not in api.streamed_refusals:
                return _refusal(request, ticket, first)
            data = framer.render(records)
            while framer.is_skipping and not feed.ended:
                data = framer.render(await reading.next(None))
        if feed.ended and not data:
            return web.Response(status=204)  # This also stops an EventSource from reconnecting.

        response = web.StreamResponse(headers=_SSE_HEADERS | _caveats(first))
        await response.prepare(request)
        try:
            async with self._until_shutdown():
                data = await _forward(data, reading, framer, response)
        except ConnectionError:
            raise
        except Exception as error:
            reading.last = failure = explain(error)
            frames = stream.interruption(failure) if reading.is_detached else stream.frames(failure)
            await _write_or_hang_up(request, response, b"".join(frames))
        else:
            await response.write_eof(data)
        _note(request, reading.last)
        return response

    def drain(self, grace_period: float) -> None:
        """End each request that is still open after `grace_period` with an error that says so."""
        self._deadline = asyncio.get_running_loop().time() + grace_period
        for timer in self._timers:
            if not timer.expired():
                timer.reschedule(self._deadline)

    def _read(self, request: web.Request, ticket: ReplySpec, feed: LogReader) -> _ReplyReader:
        return _ReplyReader(feed, ticket, self._memories.get(ticket.path), request[TENANT])

    @contextlib.asynccontextmanager
    async def _until_shutdown(self) -> AsyncIterator[None]:
        timer = asyncio.timeout_at(self._deadline)
        try:
            async with timer:
                self._timers.add(timer)
                yield
        except TimeoutError:
            if not timer.expired():
                raise
            message = "The gateway is shutting down; resume the request, or send it again"
            raise RequestError(message, code="shutting_down", status=503) from None
        finally:
            self._timers.discard(timer)


async def _forward(
    data: bytes, reading: _ReplyReader, framer: Framer, response: web.StreamResponse
) -> bytes:
    """Send `data` and what follows. Returns the last part unsent, to go with the EOF."""
    ping_at = time.monotonic() + PING_INTERVAL
    while not reading.feed.ended:
        now = time.monotonic()
        if data or now >= ping_at:  # Tokens may keep coming and still show nothing.
            await response.write(data or framer.ping())
            ping_at = now + PING_INTERVAL
        # All that has arrived goes in one write, so a busy gateway catches up.
        data = framer.render(await reading.next(ping_at - now))
    return data


async def _write_or_hang_up(request: web.Request, response: web.StreamResponse, end: bytes) -> None:
    try:
        async with asyncio.timeout(LAST_WRITE_TIMEOUT):
            await response.write_eof(end)
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None


def _caveats(first: Event) -> dict[str, str]:
    """The worker has already escaped these names, and bounded their length."""
    if isinstance(first, Accepted) and first.unenforced:
        return {"X-Unenforced": ", ".join(first.unenforced)}
    return {}


def _refusal(request: web.Request, ticket: ReplySpec, failure: Failed) -> web.Response:
    """The reply for a job whose own log says that it failed."""
    _note(request, failure)
    response = json_response(ticket.api.error(failure), failure.status)
    if request.method == "GET" or IDEMPOTENCY_KEY in request.headers:
        response.headers["X-Should-Retry"] = "false"  # It would only get the same log.
    elif failure.status == 503:
        response.headers["Retry-After"] = "1"
    return response


def _note(request: web.Request, last: Event | None) -> None:
    if isinstance(last, Failed):
        request[OUTCOME]["error"] = last.code
    elif isinstance(last, Done):
        request[OUTCOME].update(
            prompt_tokens=last.prompt_tokens,
            cached_tokens=last.cached_tokens,
            completion_tokens=last.completion_tokens,
        )
