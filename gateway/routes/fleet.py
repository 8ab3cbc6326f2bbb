"""`GET /v1/fleet`, and this gateway's own part in it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from tailrace.gateway.http.connection import TENANT
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Snapshot
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.cell import milliseconds
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.reports import GatewayReport
from tailrace.version import version

_REPORT_EVERY = 2.0


class FleetRoutes:
    """Serves the fleet's snapshot, and keeps this gateway's report in it up to date."""

    def __init__(self, settings: GatewaySettings, producer: Producer) -> None:
        self._settings = settings
        self._producer = producer
        self._admin = AdminClient(producer.client, producer.keys)
        self._started = time.monotonic()

    def install(self, app: web.Application) -> None:
        app.router.add_get("/v1/fleet", self._get)
        app.cleanup_ctx.append(self._reporting)

    async def snapshot(self, owner: str) -> Snapshot:
        """As this API key may see it. Raises `RequestError` if Redis is away."""
        fleet: Snapshot = await self._producer.call(lambda: read_snapshot(self._admin, owner=owner))
        return fleet

    async def _get(self, request: web.Request) -> web.Response:
        return web.Response(
            body=msgspec.json.encode(await self.snapshot(request[TENANT])),
            content_type="application/json",
            headers={"Cache-Control": "no-store"},
        )

    async def _reporting(self, app: web.Application) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(_REPORT_EVERY)
                await self._report()

        await self._report()
        task = asyncio.create_task(repeat())
        yield
        task.cancel()
        await asyncio.wait([task])
        await self._report(has_stopped=True)

    async def _report(self, *, has_stopped: bool = False) -> None:
        settings, producer = self._settings, self._producer
        report = GatewayReport(
            host=socket.gethostname(),
            port=settings.port,
            version=version(),
            uptime=round(time.monotonic() - self._started, 1),
            expected_models=settings.expect_models,
            default_model=settings.default_model,
            has_stopped=has_stopped,
        )
        lifetime = milliseconds(settings.gateway_lease + 2 * _REPORT_EVERY)
        arguments = producer.id, msgspec.json.encode(report), lifetime
        with contextlib.suppress(RequestError):  # The producer logs that Redis is away.
            await producer.call(lambda: self._admin.run("report", *arguments))
