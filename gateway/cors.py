"""Letting pages from chosen origins call the gateway from a browser."""

from __future__ import annotations

import re
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

_EXPOSED = "X-Request-Id, Request-Id, Retry-After, X-Should-Retry, X-Unenforced"
_HEADER_NAMES = re.compile(r"[A-Za-z0-9_, -]+")


class Cors:
    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = {origin.lower() for origin in origins}

    def install(self, app: web.Application, position: int) -> None:
        """A preflight has no API key, so `position` must come before the middleware for keys."""

        @web.middleware
        async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
            asks = (
                request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
            )
            return _permit(request) if asks and self._allowed(request) else await handler(request)

        app.middlewares.insert(position, preflight)
        app.on_response_prepare.append(self._mark)

    async def _mark(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := self._allowed(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED

    def _allowed(self, request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        if origin in self._origins:
            return origin
        return "*" if origin and "*" in self._origins else None


def _permit(request: web.Request) -> web.Response:
    headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
    # Each SDK adds headers of its own, and `*` would not cover Authorization.
    if _HEADER_NAMES.fullmatch(names := request.headers.get("Access-Control-Request-Headers", "")):
        headers["Access-Control-Allow-Headers"] = names
    return web.Response(status=204, headers=headers)
