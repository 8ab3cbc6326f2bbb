"""Taking requests in: a tenant's turn, its share of the sockets, and room for its bodies."""

from __future__ import annotations

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.http.sharing import Budget, take_turn
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.turns import on_behalf_of

MAX_READING_BYTES = 256 * 2**20  # Of one key's bodies, until their jobs are in Redis.
_UNCOUNTED = 2**16  # Bytes of a body that its connection would buffer anyway.


class Intake:
    """Lets each tenant's requests in by turns, and bounds the sockets and bodies that they hold."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._limit = settings.max_body_size
        self._timeout = settings.send_timeout
        room = settings.share(max(MAX_READING_BYTES, 2 * self._limit), self._limit)
        message = "This API key has too many large requests on their way."
        self._bodies = Budget(room, room, message, "too_many_bodies")
        sockets = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31  # No limit is -1.
        message = "This API key has as many open requests as this gateway has sockets for."
        self._sockets = Budget(sockets - sockets // 8, sockets // 8, message, "concurrency")

    def install(self, app: web.Application) -> None:
        """This comes after the middleware that finds the tenant."""

        @web.middleware
        async def in_turn(request: web.Request, handler: Handler) -> web.StreamResponse:
            if TENANT not in request:
                return await handler(request)
            with on_behalf_of(request[TENANT].owner), self._sockets.holding() as hold:
                await take_turn()
                hold(1)
                return await handler(request)

        app[_INTAKE] = self
        app.middlewares.append(in_turn)

    @contextlib.asynccontextmanager
    async def reading(self, request: web.Request) -> AsyncIterator[bytes]:
        declared = request.content_length
        if (declared or 0) > self._limit:
            raise self._too_large()
        is_exact = declared is not None and "Content-Encoding" not in request.headers
        most = (declared or 0) if is_exact else self._limit
        body = bytearray()
        if (most <= _UNCOUNTED or not is_exact) and await self._fill(body, request, _UNCOUNTED):
            yield bytes(body)
            return
        async with self._bodies.reserving(most) as hold:
            await self._fill(body, request, self._limit)
            hold(len(body) - most)
            whole = bytes(body)
            del body
            yield whole

    async def _fill(self, body: bytearray, request: web.Request, enough: int) -> bool:
        """Read on until the body is longer than `enough`. Returns whether it ended before that."""
        content = request.content
        try:
            while len(body) <= enough and not content.at_eof():
                if body:  # A compressed body is decoded as it is read, and never has to wait.
                    await take_turn()
                async with asyncio.timeout(self._timeout):
                    body += await content.readany()
            if error := content.exception():
                raise error
        except TimeoutError:
            message = f"No more of the request body came for {self._timeout:g} s"
            raise RequestError(message, code="upload_stalled", status=408) from None
        except web.RequestPayloadError:
            raise RequestError("The request body does not match its encoding headers") from None
        if len(body) > self._limit:
            raise self._too_large()
        return len(body) <= enough

    def _too_large(self) -> RequestError:
        message = f"The request body is larger than the limit of {self._limit} bytes"
        return RequestError(message, code="request_too_large", status=413)


_INTAKE = web.AppKey("intake", Intake)


def reading_body(request: web.Request) -> contextlib.AbstractAsyncContextManager[bytes]:
    """The request's body. A large one waits for room, and counts until the block ends."""
    return request.app[_INTAKE].reading(request)
