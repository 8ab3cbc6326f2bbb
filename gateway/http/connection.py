"""aiohttp's runner, changed where aiohttp acts on a request that no middleware sees."""

from __future__ import annotations

import asyncio
import contextlib
import logging

import structlog
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.http_exceptions import LineTooLong

from tailrace.gateway.apis.errors import anthropic_error
from tailrace.gateway.wire import json_response
from tailrace.protocol.events import Failed

log = structlog.get_logger()

_LINGER = 10.0  # Seconds that a client gets to send the rest of a body that nobody wants.
_NOT_HTTP = Failed(400, "invalid_http", "The request is not valid HTTP/1.1; check its headers")
_TOO_LONG = Failed(431, "header_too_large", "The request's URL or one of its headers is too long")
_EXPECTS = Failed(417, "invalid_http", "The header 'Expect' may only be 100-continue")
_FAULT = Failed(500, "internal_error", "The gateway failed; see its log")


class HttpRunner(web.AppRunner):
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


_LOGGER = logging.Logger("tailrace.http", logging.WARNING)
_LOGGER.addHandler(_TypeOnlyHandler())
