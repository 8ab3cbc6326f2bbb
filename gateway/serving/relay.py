"""Carrying a job's events to a client, whole or as a stream that can be resumed."""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple, cast

import msgspec
import structlog
from aiohttp import web
from aiohttp.http import StreamWriter
from msgspec import Struct

from tailrace.gateway.apis.common.api import Api, ReplyMeta, ReplyStream
from tailrace.gateway.apis.responses.request import ResponseView
from tailrace.gateway.apis.table import APIS, RESPONSES
from tailrace.gateway.http.bodies import decode, dump, invalid
from tailrace.gateway.http.connection import (
    IDEMPOTENCY_KEY,
    OUTCOME,
    json_response,
    to_failure,
)
from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.http.sharing import Budget, Hold, compute, take_turn
from tailrace.gateway.serving.replies import WholeReply, build_reply, events_in, repeats
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted, Done, Event, Failed, Terminal
from tailrace.protocol.json_text import escape_line_breaks
from tailrace.protocol.queue.log_reader import LOST, LogReader, WorkerTracker
from tailrace.protocol.records import BrokenLog, Record

SPEC_FORMAT = 3
"""The newest version of stored specs, and of how APIs split a reply into the frames that have ids.

A spec is written as version 1, which older gateways can resume, unless its view's `format` is more.
"""

LAST_EVENT_ID = "Last-Event-ID"
_TAG_LENGTH = 8  # Of the job's id, to tell another stream's event from a log that has changed.
_EVENT_ID = re.compile(r"([0-9a-f]{8})-([0-9]{1,10})-([0-9]{1,10})-([0-9a-f]{8})")
PING_INTERVAL = 10.0  # Seconds; well within the idle limits of common proxies.
LAST_WRITE_TIMEOUT = 1.0  # Seconds that a client gets to take the error that ends its stream.
_SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds chunks back.
}
_PIECE = 2**16  # Bytes that are written, or rendered on the event loop, at once.
_HELD = 2**30  # Bytes of one key's whole replies: logs as they arrive, then bodies until read.

log = structlog.get_logger()


class ReplySpec(Struct, frozen=True, rename={"meta": "stamp"}):
    """All that a gateway needs, besides a job's log, to give its reply.

    A detached job stores it, so that any gateway can resume the reply.
    """

    path: str
    meta: ReplyMeta
    view: Any
    stream: bool

    @property
    def api(self) -> Api[Any]:
        return APIS[self.path]

    @property
    def is_stored(self) -> bool:
        """Whether the reply is to become a stored response."""
        return isinstance(self.view, ResponseView) and self.view.is_stored


SaveResponse = Callable[[ReplySpec, Sequence[Event], str], Awaitable[None]]  # The last is a tenant.


def encode_spec(spec: ReplySpec) -> bytes:
    fields = {"path": spec.path, "stamp": spec.meta, "view": spec.view, "stream": spec.stream}
    return dump({"format": getattr(spec.view, "format", 1)} | fields)


def decode_spec(stored: bytes) -> ReplySpec:
    fields = decode(stored)
    if fields["format"] not in range(1, SPEC_FORMAT + 1) or fields["path"] not in APIS:
        message = "A gateway of another version took this request; upgrade this one"
        raise RequestError(message, code="unknown_format", status=503)
    view = msgspec.convert(fields["view"], APIS[fields["path"]].view_type)
    return msgspec.convert(fields | {"view": view}, ReplySpec)


class EventPosition(NamedTuple):
    """The place in a job's log that an event's id names."""

    record: int
    frame: int  # Among those that the record causes.
    checksum: int  # Of the log up to and including that record.


def read_position(event_id: str, job_id: str) -> EventPosition:
    found = _EVENT_ID.fullmatch(event_id)
    if not found or found[1] != job_id[:_TAG_LENGTH]:
        raise _unknown_event_id()
    return EventPosition(int(found[2]), int(found[3]), int(found[4], 16))


class Framer:
    """Turns a log's records into a stream's bytes, with event ids if they are wanted.

    It takes every record from the first, and leaves out the frames up to `after` or `skip`.
    """

    def __init__(
        self,
        stream: ReplyStream,
        job_id: str,
        *,
        with_ids: bool = False,
        after: EventPosition | None = None,
        skip: int = 0,
        workers: WorkerTracker | None = None,
    ) -> None:
        self.stream = stream
        self._tag = job_id[:_TAG_LENGTH].encode() if with_ids else b""
        self._after = after
        self._skip = skip
        self._workers = workers
        self._worker = b""  # The last that the client was told of.
        self._index = -1
        self._checksum = 0

    @property
    def is_skipping(self) -> bool:
        return self._after is not None or self._skip > 0

    def render(self, records: Sequence[Record]) -> bytes:
        output: list[bytes] = []
        for record in records:
            start = len(output)
            for event in record.events:
                output += self.stream.frames(event)
            if self._tag or self.is_skipping:
                output[start:] = self._place(record, output[start:])
        if self._workers and output and self._workers.worker != self._worker:
            self._worker = self._workers.worker
            output.insert(0, b": worker %b\n" % self._worker)  # No blank line; see `ping`.
        return escape_line_breaks(b"".join(output))

    def ping(self) -> bytes:
        ping = self.stream.ping()
        # Once they have seen an id, some SDKs take a comment's blank line for an empty event.
        return ping[:-1] if self._tag and ping.startswith(b":") else ping

    def _place(self, record: Record, frames: list[bytes]) -> list[bytes]:
        """Those of a record's frames that the client lacks, with any ids."""
        self._index += 1
        # A failure may come from a script, whose checksum does not cover the records before it.
        earlier = self._checksum if type(record.events[0]) is Failed else 0
        self._checksum = record.checksum ^ earlier
        first = self._seen(record, len(frames)) if self.is_skipping else 0
        if not self._tag:
            return frames[first:]
        return [self._label(frames[at], at) for at in range(first, len(frames))]

    def _label(self, frame: bytes, at: int) -> bytes:
        """The id comes last, so that a client which has it has the whole event."""
        return b"%bid: %b-%d-%d-%08x\n\n" % (frame[:-1], self._tag, self._index, at, self._checksum)

    def _seen(self, record: Record, count: int) -> int:
        """How many of a record's frames the client has."""
        if (after := self._after) is None:
            seen = min(self._skip, count)
            self._skip -= seen
            return seen
        if self._index < after.record and not isinstance(record.events[-1], Terminal):
            return count
        if (self._index, self._checksum) != (after.record, after.checksum):
            raise RequestError(
                "Redis has lost events that this client received, so the stream cannot go on "
                "from them; send a new request",
                code="stream_diverged",
                status=409,
            )
        if after.frame >= count:
            raise _unknown_event_id()
        self._after = None
        return after.frame + 1


def _unknown_event_id() -> RequestError:
    return invalid(LAST_EVENT_ID, "it is not the id of an event of this stream")


class _StreamReader:
    """Reads a job's log as a stream's bytes, and stores the response before it gives the last."""

    def __init__(
        self, job_log: LogReader, spec: ReplySpec, framer: Framer, save: SaveResponse, owner: str
    ) -> None:
        self.job_log = job_log
        self.framer = framer
        self.is_detached = bool(job_log.view)
        self.first: Event | None = None
        self.last: Event | None = None
        self._events: list[Event] = []  # All so far, if they are to be stored.
        self._spec = spec
        self._save = save if spec.is_stored else None
        self._owner = owner

    @property
    def is_echoed(self) -> bool:
        return isinstance(self.first, Accepted) and self.first.reporting.echo

    def render_now(self, records: list[Record]) -> bytes:
        """For a few records that are not the last, in a stream that has no echo."""
        if self._save:
            self._events += [event for record in records for event in record.events]
        return self.framer.render(records)

    async def next(self, timeout: float | None) -> bytes:
        job_log = self.job_log
        if not (records := await job_log.next(timeout)):
            return b""
        start = job_log.start
        self.first = self.first or records[0].events[0]
        self.last = last = records[-1].events[-1]
        if isinstance(last, Failed) and not job_log.saw_job_end:
            raise RequestError.from_event(last)
        if self._save:
            await self._keep(records, self._save)
        # An echo, and the last frames of a response, are made of earlier records too.
        if self.is_echoed or (job_log.ended and self._spec.path == RESPONSES):
            start = 0
        if (size := (job_log.offset - start) * repeats(self.first)) > _PIECE:
            return await compute(size, self.framer.render, records)
        return self.framer.render(records)

    async def _keep(self, records: list[Record], save: SaveResponse) -> None:
        self._events += [event for record in records for event in record.events]
        if isinstance(self.last, Done):  # A client may use the reply's id at once.
            try:
                await save(self._spec, self._events, self._owner)
            except RequestError as error:
                if not self.is_detached:  # Otherwise the log stands in for the stored reply.
                    self.last = error.event
                    records[-1] = Record((*records[-1].events[:-1], error.event), 0)


class Relay:
    """Sends replies to clients, and ends those that are open when the gateway shuts down."""

    def __init__(self, settings: GatewaySettings, save: SaveResponse) -> None:
        self._save = save
        self._deadline: float | None = None
        self._timers: set[asyncio.Timeout] = set()
        message = "This API key waits for too many large replies at once; stream them instead."
        room = settings.share(_HELD, _HELD // 4)
        self._memory = Budget(room, room, message, "too_many_replies")

    async def whole(
        self, request: web.Request, spec: ReplySpec, job_log: LogReader
    ) -> web.StreamResponse:
        with self._memory.holding() as hold:
            async with self._until_shutdown():
                reply = await self._build(request, spec, job_log, hold)
            if isinstance(reply.last, Failed):
                return _refusal(request, spec, reply.last)
            _log_outcome(request, reply.last)
            headers = {"Content-Type": "application/json"} | _unenforced_header(reply.unenforced)
            if len(reply.body) <= _PIECE:
                return web.Response(body=reply.body, headers=headers)
            response = web.StreamResponse(headers=headers)
            response.content_length = len(reply.body)
            await response.prepare(request)
            await _write(response, reply.body)
            return response

    async def _build(
        self, request: web.Request, spec: ReplySpec, job_log: LogReader, hold: Hold
    ) -> WholeReply:
        records = await job_log.read_whole(hold)
        try:
            reply = await build_reply(spec.path, spec.meta, spec.view, records)
        except BrokenLog as error:
            log.error("the job's log has diverged", cause=str(error))
            job_log.saw_job_end = False
            raise RequestError.from_event(LOST) from None
        if spec.is_stored and isinstance(reply.last, Done):  # A client may use its id at once.
            events = await compute(len(records), events_in, records)
            try:
                await self._save(spec, events, request[TENANT].owner)
            except RequestError:
                if not job_log.view:  # A detached job's log stands in for the stored reply.
                    raise
        hold(len(reply.body) - len(records))
        return reply

    async def stream(
        self,
        request: web.Request,
        spec: ReplySpec,
        job_log: LogReader,
        *,
        with_ids: bool = False,
        after: EventPosition | None = None,
        skip: int = 0,
    ) -> web.StreamResponse:
        api = spec.api
        assert api.stream is not None
        stream = api.stream(spec.meta, spec.view)
        framer = Framer(
            stream,
            job_log.job_id,
            with_ids=with_ids,
            after=after,
            skip=skip,
            workers=job_log.tracker,
        )
        reader = _StreamReader(job_log, spec, framer, self._save, request[TENANT].owner)

        # No header goes out before a worker has accepted the job and the client's place in its log
        # is found, so that a refusal has its own status.
        async with self._until_shutdown():
            data = await reader.next(None)
            first = reader.first
            if isinstance(first, Failed) and not after and first.code not in api.streamed_refusals:
                return _refusal(request, spec, first)
            while framer.is_skipping and not job_log.ended:
                data = await reader.next(None)
        if job_log.ended and not data:
            return web.Response(status=204)  # This also stops an EventSource from reconnecting.

        unenforced = first.unenforced if isinstance(first, Accepted) else ()
        response = web.StreamResponse(headers=_SSE_HEADERS | _unenforced_header(unenforced))
        await response.prepare(request)
        try:
            async with self._until_shutdown():
                data = await _Forwarder(request, response, reader).run(data)
        except ConnectionError:
            raise
        except Exception as error:
            reader.last = failure = to_failure(error)
            frames = stream.interruption(failure) if reader.is_detached else stream.frames(failure)
            await _write_or_hang_up(request, response, b"".join(frames))
        else:
            await _write(response, data[:-_PIECE])
            await response.write_eof(data[-_PIECE:])
        _log_outcome(request, reader.last)
        return response

    def drain(self, grace_period: float) -> None:
        """End each request that is still open after `grace_period` with an error that says so."""
        self._deadline = asyncio.get_running_loop().time() + grace_period
        for timer in self._timers:
            if not timer.expired():
                timer.reschedule(self._deadline)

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


class _Forwarder:
    """Sends a stream's bytes to its client, and pings it while there are none.

    Records for a client that keeps up are written as they are delivered. Only the others, and the
    last, wake the request's task.
    """

    def __init__(
        self, request: web.Request, response: web.StreamResponse, reader: _StreamReader
    ) -> None:
        self._connection = request.protocol
        self._writer = cast(StreamWriter, request.writer)
        self._response = response
        self._reader = reader
        self._written_at = time.monotonic()

    async def run(self, data: bytes) -> bytes:
        """Send `data` and what follows. Returns the last part unsent, to go with the EOF."""
        reader, job_log = self._reader, self._reader.job_log
        if not (reader.is_echoed or job_log.tracker):  # Rendering those may have to wait.
            job_log.forward = self._write_now
        try:
            while not job_log.ended:
                if data or self._until_ping() <= 0:  # Tokens may keep coming and show nothing.
                    await _write(self._response, data or reader.framer.ping())
                    self._written_at = time.monotonic()
                # All that has arrived goes in one write, so a busy gateway catches up.
                data = await reader.next(self._until_ping())
        finally:
            job_log.forward = None
        return data

    def _until_ping(self) -> float:
        return self._written_at + PING_INTERVAL - time.monotonic()

    def _write_now(self, records: list[Record]) -> bool:
        """What `StreamResponse.write` does, which cannot be called outside a task."""
        transport = self._connection.transport
        if not transport or transport.is_closing() or self._connection.writing_paused:
            return False
        if data := self._reader.render_now(records):
            if self._writer.chunked:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            transport.write(data)
            self._writer.output_size += len(data)
            self._written_at = time.monotonic()
        return True


async def _write(response: web.StreamResponse, data: bytes | bytearray) -> None:
    """In pieces, so that none is long to copy or encrypt, and a slow client's progress shows."""
    for start in range(0, len(data), _PIECE):
        if start:
            await take_turn()
        await response.write(data[start : start + _PIECE])


async def _write_or_hang_up(request: web.Request, response: web.StreamResponse, end: bytes) -> None:
    try:
        async with asyncio.timeout(LAST_WRITE_TIMEOUT):
            await response.write_eof(end)
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from None


def _unenforced_header(keywords: Sequence[str]) -> dict[str, str]:
    """The worker has already escaped these names, and bounded their length."""
    return {"X-Unenforced": ", ".join(keywords)} if keywords else {}


def _refusal(request: web.Request, spec: ReplySpec, failure: Failed) -> web.Response:
    """The reply for a job whose own log says that it failed."""
    _log_outcome(request, failure)
    response = json_response(spec.api.error(failure), failure.status)
    if request.method == "GET" or IDEMPOTENCY_KEY in request.headers:
        response.headers["X-Should-Retry"] = "false"  # It would only get the same log.
    elif failure.status == 503:
        response.headers["Retry-After"] = "1"
    return response


def _log_outcome(request: web.Request, last: Event | None) -> None:
    if isinstance(last, Failed):
        request[OUTCOME]["error"] = last.code
    elif isinstance(last, Done):
        request[OUTCOME].update(
            prompt_tokens=last.prompt_tokens,
            cached_tokens=last.cached_tokens,
            completion_tokens=last.completion_tokens,
        )
