"""Puts the parts together, and runs them for as long as the gateway does."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from tailrace.gateway.apis.base import Memories
from tailrace.gateway.batches.agenda import Agenda, stop
from tailrace.gateway.batches.downloads import Downloads
from tailrace.gateway.batches.feeder import Feeder
from tailrace.gateway.batches.files import FileStore
from tailrace.gateway.batches.ledger import Ledger
from tailrace.gateway.batches.lifecycle import LifeCycle
from tailrace.gateway.batches.pump import Pump
from tailrace.gateway.batches.records import BatchStore
from tailrace.gateway.batches.routes import Routes
from tailrace.gateway.models import Models
from tailrace.gateway.pictures.gatherer import Gatherer
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.submitter import Submitter


def install_batches(
    app: web.Application,
    settings: GatewaySettings,
    submitter: Submitter,
    models: Models,
    memories: Memories,
    gatherer: Gatherer,
) -> None:
    ledger = Ledger(submitter)
    files = FileStore(ledger, settings)
    agenda = Agenda(settings.redis_url, settings.cell, LifeCycle(ledger, files, settings).tasks)
    downloads = Downloads(gatherer)
    feeder = Feeder(settings, submitter, ledger, models, memories, downloads)
    pump = Pump(settings, ledger, feeder, agenda, memories)
    Routes(settings, files, BatchStore(ledger, settings.file_quota), pump.wake).install(app.router)

    async def running(app: web.Application) -> AsyncIterator[None]:
        loops = [asyncio.create_task(loop()) for loop in (pump.run, agenda.run)]
        yield
        for loop in loops:  # In this order, because the pump assigns tasks.
            await stop([loop])
        await downloads.close()

    app.cleanup_ctx.append(running)
