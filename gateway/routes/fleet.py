"""`GET /v1/fleet` and `GET /v1/usage`, and this gateway's own part in the fleet."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from tailrace.gateway.http.bodies import invalid
from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Snapshot
from tailrace.protocol.admin.usage import read_usage_report
from tailrace.protocol.errors import RequestError
from tailrace.protocol.metrics.usage import Usage, read_total_usage
from tailrace.protocol.queue.background import repeat
from tailrace.protocol.queue.cell import milliseconds
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.reports import GatewayReport
from tailrace.version import version

_REPORT_EVERY = 2.0


class FleetRoutes:
    """Serves the fleet's snapshot and usage, and keeps this gateway's report up to date."""

    def __init__(self, settings: GatewaySettings, producer: Producer) -> None:
        self._settings = settings
        self._producer = producer
        self._admin = AdminClient(producer.client, producer.keys)
        self._started = time.monotonic()

    def install(self, app: web.Application) -> None:
        app.router.add_get("/v1/fleet", self._get)
        app.router.add_get("/v1/usage", self._get_usage)
        app.cleanup_ctx.append(self._reporting)

    async def snapshot(self, owner: str) -> Snapshot:
        """As this API key may see it. Raises `RequestError` if Redis is away."""
        fleet: Snapshot = await self._producer.call(lambda: read_snapshot(self._admin, owner=owner))
        return fleet

    async def total_usage(self) -> list[Usage]:
        client, prefix = self._admin.client, self._admin.keys.prefix
        rows: list[Usage] = await self._producer.call(lambda: read_total_usage(client, prefix))
        return rows

    async def _get(self, request: web.Request) -> web.Response:
        return _uncached(await self.snapshot(request[TENANT].owner))

    async def _get_usage(self, request: web.Request) -> web.Response:
        days = request.query.get("days", "30")
        if not re.fullmatch(r"[1-9][0-9]{0,4}", days):
            raise invalid("days", "expected an integer from 1 to 99999")
        report = await self._producer.call(lambda: read_usage_report(self._admin, int(days)))
        return _uncached(report)

    async def _reporting(self, app: web.Application) -> AsyncIterator[None]:
        await self._report()
        task = asyncio.create_task(repeat("report", self._report, _REPORT_EVERY))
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


def _uncached(report: msgspec.Struct) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(report),
        content_type="application/json",
        headers={"Cache-Control": "no-store"},
    )
