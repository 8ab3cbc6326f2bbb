"""`GET /v1/fleet` and `GET /v1/usage`, and this gateway's own part in the fleet."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from tailrace.gateway.http.bodies import invalid
from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.admin.client import AdminClient, Question, ShardAway, ask_all, ask_each
from tailrace.protocol.admin.counters import align_expiry
from tailrace.protocol.admin.reader import read_members, read_snapshot
from tailrace.protocol.admin.snapshot import Snapshot
from tailrace.protocol.admin.usage import read_usage_report
from tailrace.protocol.errors import RequestError
from tailrace.protocol.metrics.usage import Usage, add_usage, read_total_usage
from tailrace.protocol.queue.background import repeat
from tailrace.protocol.queue.cell import milliseconds
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.queue.shard_client import REDIS_UNAVAILABLE, ShardClient
from tailrace.protocol.reports import GatewayReport
from tailrace.version import version

_REPORT_EVERY = 2.0
_ALIGN_EVERY = 600.0
_GLANCE = 1.0  # Seconds for a shard of a cluster that seems to be away. KEDA waits three in all.


class _SharedAdmin(AdminClient):
    """Asks a shard over the gateway's connections, in the current owner's turn."""

    def __init__(self, link: ShardClient, producer: Producer) -> None:
        super().__init__(link.client, link.shard)
        self._link = link
        self._producer = producer

    async def ask(self, question: Question[Any]) -> Any:
        is_dispensable = self._link.is_away and len(self._producer.shards) > 1
        try:
            async with asyncio.timeout(_GLANCE if is_dispensable else None):
                return await self._link.call(lambda: question(self))
        except TimeoutError as error:
            raise RequestError.from_event(REDIS_UNAVAILABLE) from error


class FleetRoutes:
    """Serves the fleet's snapshot and usage, and keeps this gateway's report up to date."""

    def __init__(self, settings: GatewaySettings, producer: Producer) -> None:
        self._settings = settings
        self._producer = producer
        self._admin_of = functools.cache(lambda link: _SharedAdmin(link, producer))
        self._started = time.monotonic()

    def install(self, app: web.Application) -> None:
        app.router.add_get("/v1/fleet", self._get)
        app.router.add_get("/v1/usage", self._get_usage)
        app.cleanup_ctx.append(self._reporting)

    @property
    def _admins(self) -> list[AdminClient]:
        return [self._admin_of(link) for link in self._producer.shards]

    async def snapshot(self, owner: str) -> Snapshot:
        """As this API key may see it. Raises `RequestError` if every shard is away."""
        return await read_snapshot(self._admins, owner=owner)

    async def total_usage(self) -> list[Usage]:
        """Raises `ShardAway` or `RequestError`."""
        parts = await ask_all(self._admins, lambda x: read_total_usage(x.client, x.keys.prefix))
        return add_usage(parts)

    async def _get(self, request: web.Request) -> web.Response:
        return _uncached(await self.snapshot(request[TENANT].owner))

    async def _get_usage(self, request: web.Request) -> web.Response:
        days = request.query.get("days", "30")
        if not re.fullmatch(r"[1-9][0-9]{0,4}", days):
            raise invalid("days", "expected an integer from 1 to 99999")
        try:
            return _uncached(await read_usage_report(self._admins, int(days)))
        except ShardAway as error:
            message = f"{error}, and holds a part of the usage. Try again shortly."
            raise RequestError(message, code=REDIS_UNAVAILABLE.code, status=503) from None

    async def _reporting(self, app: web.Application) -> AsyncIterator[None]:
        await self._report()
        tasks = [
            asyncio.create_task(repeat("report", self._report, _REPORT_EVERY)),
            asyncio.create_task(repeat("totals", self._keep_totals, _ALIGN_EVERY)),
        ]
        yield
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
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
            await ask_each(self._admins, lambda admin: admin.run("report", *arguments))

    async def _keep_totals(self) -> None:
        if len(self._admins) > 1:
            with contextlib.suppress(RequestError):
                members = await read_members(self._admins)
                for model in {*members.queues.values(), *members.queued}:
                    await align_expiry(list(members.rolls), model)


def _uncached(report: msgspec.Struct) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(report),
        content_type="application/json",
        headers={"Cache-Control": "no-store"},
    )
