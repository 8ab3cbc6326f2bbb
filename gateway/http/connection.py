"""A client's connection: reading requests, writing JSON, and closing on those who misbehave."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from tailrace.gateway.http.bodies import Json, anthropic_error, dump, invalid, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed

REQUEST_ID = web.RequestKey("request_id", str)  # Also the id of the request's job.
TENANT = web.RequestKey("tenant", str)
OUTCOME = web.RequestKey("outcome", Json)  # Fields for the request's line in the log.
API_PATH = web.RequestKey("api_path", str)  # The API that shapes errors, if the route does not say.

IDEMPOTENCY_KEY = "Idempotency-Key"
RESUMABLE = "X-Resumable"
SHOW_WORKERS = "X-Show-Workers"

ENCODINGS = ("gzip", "deflate", "br", "zstd")  # aiohttp decodes these, and passes any other on.
_UNENCODED = ("", "identity", "utf-8")  # Some clients put the charset in this header.

_LINGER = 10.0  # Seconds that a client gets to send the rest of a body that nobody wants.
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


async def read_body(request: web.Request) -> bytes:
    limit = request.client_max_size
    try:
        if (request.content_length or 0) <= limit:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise RequestError("The request body does not match its encoding headers") from None
    raise RequestError(
        f"The request body is larger than the limit of {limit} bytes",
        code="request_too_large",
        status=413,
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


class _HttpServer(web.Server):
    def __call__(self) -> web.RequestHandler:
        return _HttpConnection(
            self,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None for no log.
            logger=_LOGGER,
        )


class _HttpConnection(web.RequestHandler):
    """One client's connection. aiohttp sets TCP_NODELAY on it by itself."""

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


class StallWatch:
    """Drops clients that have stopped reading. One task watches all, so a write costs no more."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # Bytes, and since when.

    def install(self, app: web.Application) -> None:
        app.on_response_prepare.append(self._add)
        app.cleanup_ctx.append(self._running)

    async def _add(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.transport:
            self._unsent[request.transport] = (0, 0.0)

    async def _running(self, app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._watch())
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._timeout / 4))
            self._look(time.monotonic())

    def _look(self, now: float) -> None:
        for transport, (before, since) in list(self._unsent.items()):
            size = transport.get_write_buffer_size()
            if not size and transport.is_closing():
                del self._unsent[transport]
            elif size != before:
                self._unsent[transport] = (size, now)
            elif size and now - since >= self._timeout:
                log.info("dropped a client that reads nothing", unsent=size)
                del self._unsent[transport]
                transport.abort()
