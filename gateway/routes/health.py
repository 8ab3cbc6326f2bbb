"""`GET /health` and `GET /ready`, for load balancers."""

from __future__ import annotations

from aiohttp import web

from tailrace.gateway.http.connection import json_response
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.producer import Producer

PATHS = frozenset({"/health", "/ready"})


def install(app: web.Application, producer: Producer) -> None:
    async def health(request: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def ready(request: web.Request) -> web.Response:
        if cause := await producer.why_not_ready():
            raise RequestError(cause, code="not_ready", status=503)
        return json_response({"status": "ok"})

    app.router.add_get("/health", health)
    app.router.add_get("/ready", ready)
