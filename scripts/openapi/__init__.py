"""The OpenAPI document. The gateway imports the rest of this package when it is first asked."""

from __future__ import annotations

import asyncio
import functools

from aiohttp import web

from tailrace.gateway.http.bodies import dump

PATH = "/openapi.json"


async def serve(request: web.Request) -> web.Response:
    return web.Response(body=await asyncio.to_thread(_encoded), content_type="application/json")


@functools.cache
def _encoded() -> bytes:
    from tailrace.gateway.openapi.document import build

    return dump(build())
