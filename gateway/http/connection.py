"""A client's connection: parsing in turns, writing JSON, and closing on those who misbehave."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import re
import socket
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import cast

import structlog
from aiohttp import web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from tailrace.gateway.http.bodies import Json, anthropic_error, dump, invalid, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed
from tailrace.protocol.queue.background import repeat

REQUEST_ID = web.RequestKey("request_id", str)  # Also the id of the request's job.
OUTCOME = web.RequestKey("outcome", Json)  # Fields for the request's line in the log.
API_PATH = web.RequestKey("api_path", str)  # The API that shapes errors, if the route does not say.

IDEMPOTENCY_KEY = "Idempotency-Key"
RESUMABLE = "X-Resumable"
SHOW_WORKERS = "X-Show-Workers"

ENCODINGS = ("gzip", "deflate", "br", "zstd")  # aiohttp decodes these, and passes any other on.
_UNENCODED = ("", "identity", "utf-8")  # Some clients put the charset in this header.

_LINGER = 10.0  # Seconds that a client gets to send the rest of a body that nobody wants.
_UNSENT = 2**15  # Bytes of a reply that each layer below a handler may hold.
_EVENTS_AT_ONCE = 8
_LONGEST_HELD = 2**16  # Bytes of a request that wait, unparsed, for its turn.
_LONGEST_HEAD = 2**12  # Bytes that are searched for a credential.
_REQUEST_LINE = re.compile(rb"[A-Z]{3,7} /")
_CREDENTIAL = re.compile(rb"\r\n(?:authorization|x-api-key):([^\r]*)", re.IGNORECASE)
_NOT_HTTP = Failed(400, "invalid_http", "The request is not valid HTTP/1.1; check its headers")
_TOO_LONG = Failed(431, "header_too_large", "The request's URL or one of its headers is too long")
_EXPECTS = Failed(417, "invalid_http", "The header 'Expect' may only be 100-continue")
_FAULT = Failed(500, "internal_error", "The gateway failed; see its log")
_LOGGER = logging.Logger("tailrace.http", logging.WARNING)

log = structlog.get_logger()


def adopt_id(request: web.Request, job_id: str) -> None:
    """Let a request go by the id of a job that others may share."""
    request[REQUEST_ID] = job_id
    structlog.contextvars.bind_contextvars(request_id=job_id)


def is_set(request: web.Request, header: str) -> bool:
    value = request.headers.get(header, "false").lower()
    if value not in ("true", "false"):
        raise invalid(header, "expected true or false")
    return value == "true"


def check_encoding(request: web.Request) -> None:
    encoding = ", ".join(request.headers.getall("Content-Encoding", ()))
    if encoding.lower() not in ENCODINGS + _UNENCODED:
        raise RequestError(
            f"Cannot decode Content-Encoding {quote(encoding)}; use one of {', '.join(ENCODINGS)}",
            code="unsupported_encoding",
            status=415,
        )


def speaks_anthropic(request: web.Request) -> bool:
    """Only its header tells Anthropic's SDK from OpenAI's on the routes that they share."""
    return f"{request.path}/".startswith("/v1/messages/") or "anthropic-version" in request.headers


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=dump(body), status=status, content_type="application/json")


def to_failure(error: Exception) -> Failed:
    """What to tell the client. The details of a fault of ours go to the log alone."""
    if isinstance(error, RequestError):
        return error.event
    log.error("request failed unexpectedly", exc_info=error)
    return _FAULT


class HttpRunner(web.AppRunner):
    """aiohttp's runner, changed where aiohttp acts on a request that no middleware sees."""

    async def _make_server(self) -> web.Server:
        usual = await super()._make_server()
        return _HttpServer(
            usual.request_handler,
            request_factory=usual.request_factory,
            handler_cancellation=True,  # Or a disconnect would go unnoticed until the next write.
        )


class _ConnectionEvents:
    """Requests that have come and connections that have gone, a few for each round of the loop.

    Thousands may come or go at once. Nothing is known of them yet but the credential that they
    show, right or wrong, so it is credentials that take turns.
    """

    def __init__(self) -> None:
        self._lines: OrderedDict[bytes, deque[Callable[[], None]]] = OrderedDict()

    def add(self, credential: bytes, handle: Callable[[], None]) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_soon(self._handle_some)
        self._lines.setdefault(credential, deque()).append(handle)

    def _handle_some(self) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_EVENTS_AT_ONCE):
            credential, line = self._lines.popitem(last=False)
            loop.call_soon(line.popleft())
            if line:
                self._lines[credential] = line
            elif not self._lines:
                return
        loop.call_soon(self._handle_some)


class _HttpServer(web.Server):
    @functools.cached_property
    def _events(self) -> _ConnectionEvents:
        return _ConnectionEvents()

    def __call__(self) -> web.RequestHandler:
        return _HttpConnection(self, self._events)


class _HttpConnection(web.RequestHandler):
    """One client's connection. aiohttp sets TCP_NODELAY on it by itself."""

    def __init__(self, server: web.Server, events: _ConnectionEvents) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None for no log.
            logger=_LOGGER,
        )
        self._events = events
        self._credential = b""
        self._unparsed = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # Or the kernel takes megabytes, and then nothing until a third of them have been read. To
        # `StallWatch`, a slow client would look like one that has stopped.
        transport.get_extra_info("socket").setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT
        )
        # So would TLS, which gathers 512 KiB and passes them to a buffer that cannot be seen.
        cast(asyncio.Transport, transport).set_write_buffer_limits(_UNSENT)

    def data_received(self, data: bytes) -> None:
        if self._unparsed:
            self._unparsed += data
        elif _REQUEST_LINE.match(data):
            found = _CREDENTIAL.search(data, 0, _LONGEST_HEAD)
            self._credential, self._unparsed = found[1] if found else b"", data
            self._events.add(self._credential, self._parse)
        else:
            super().data_received(data)
        if len(self._unparsed) > _LONGEST_HELD:  # Only aiohttp can hold its client back.
            self._parse()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._unparsed = b""
        self._events.add(self._credential, functools.partial(super().connection_lost, exc))

    def _parse(self) -> None:
        data, self._unparsed = self._unparsed, b""
        if data:
            super().data_received(data)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        super().handle_error(request, status, exc, message)  # Logs, and raises if it is too late.
        if isinstance(exc, HttpProcessingError):
            return _refusal(_TOO_LONG if isinstance(exc, LineTooLong) else _NOT_HTTP)
        return _refusal(_FAULT)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if isinstance(resp, web.HTTPExpectationFailed):
            resp = _refusal(_EXPECTS)
        if is_unread := "Content-Encoding" in request.headers and not request.content.is_eof():
            resp.force_close()
        finished = await super().finish_response(request, resp, start_time)
        if is_unread:
            await self._discard_body(request)
        return finished

    async def _discard_body(self, request: web.BaseRequest) -> None:
        """aiohttp would decode all of it without a pause, and a megabyte of zstd can hold 30 GB."""
        body = request.content
        with contextlib.suppress(TimeoutError, ConnectionError, web.RequestPayloadError):
            async with asyncio.timeout(_LINGER):
                while body.total_bytes <= request.client_max_size and await body.readany():
                    await asyncio.sleep(0)
        self.force_close()


def _refusal(failure: Failed) -> web.Response:
    """The route may be unknown, but OpenAI's clients find all their fields in Anthropic's shape."""
    response = json_response(anthropic_error(failure), failure.status)
    response.force_close()
    return response


class _TypeOnlyHandler(logging.Handler):
    """aiohttp's errors quote the line of HTTP that they are about, and it may hold a key."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        log.warning("bad HTTP exchange", error=type(error).__name__)


_LOGGER.addHandler(_TypeOnlyHandler())


@dataclass
class _Sending:
    """How far a connection's reply has come."""

    writer: AbstractStreamWriter
    progress: tuple[int, int] = (0, 0)  # Bytes written, and those of them that wait.
    since: float = 0.0


class StallWatch:
    """Drops clients that have stopped reading. One task watches all, so a write costs no more."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._replies: dict[asyncio.Transport, _Sending] = {}

    def install(self, app: web.Application) -> None:
        app.on_response_prepare.append(self._add)
        app.cleanup_ctx.append(self._running)

    async def _add(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.transport:
            self._replies[request.transport] = _Sending(request.writer)

    async def _running(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(repeat("stall watch", self._look, min(1, self._timeout / 4)))
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _look(self) -> None:
        now = time.monotonic()
        for transport, reply in list(self._replies.items()):
            unsent = transport.get_write_buffer_size()
            if not unsent and transport.is_closing():
                del self._replies[transport]
            elif (progress := (reply.writer.output_size, unsent)) != reply.progress:
                reply.progress, reply.since = progress, now
            elif unsent and now - reply.since >= self._timeout:
                log.info("dropped a client that reads nothing", unsent=unsent)
                del self._replies[transport]
                transport.abort()
