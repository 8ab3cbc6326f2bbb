"""Puts the parts together, and runs them for as long as the gateway does."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from tailrace.gateway.apis.base import ReplyStores
from tailrace.gateway.batches.agenda import TaskRunner, cancel_all
from tailrace.gateway.batches.downloads import ImagePrefetcher
from tailrace.gateway.batches.feeder import LineFeeder
from tailrace.gateway.batches.files import FileStore
from tailrace.gateway.batches.ledger import BatchStore
from tailrace.gateway.batches.lifecycle import BatchTasks
from tailrace.gateway.batches.pump import Dispatcher
from tailrace.gateway.batches.records import FileBatches
from tailrace.gateway.batches.routes import BatchRoutes
from tailrace.gateway.models import ModelResolver
from tailrace.gateway.pictures.gatherer import ImageResolver
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.submitter import Producer


def install_batches(
    app: web.Application,
    settings: GatewaySettings,
    producer: Producer,
    models: ModelResolver,
    memories: ReplyStores,
    gatherer: ImageResolver,
) -> None:
    ledger = BatchStore(producer)
    files = FileStore(ledger, settings)
    agenda = TaskRunner(
        settings.redis_url, settings.cell, BatchTasks(ledger, files, settings).tasks
    )
    downloads = ImagePrefetcher(gatherer)
    feeder = LineFeeder(settings, producer, ledger, models, memories, downloads)
    pump = Dispatcher(settings, ledger, feeder, agenda, memories)
    BatchRoutes(settings, files, FileBatches(ledger, settings.file_quota), pump.wake).install(
        app.router
    )

    async def running(app: web.Application) -> AsyncIterator[None]:
        loops = [asyncio.create_task(loop()) for loop in (pump.run, agenda.run)]
        yield
        for loop in loops:  # In this order, because the pump assigns tasks.
            await cancel_all([loop])
        await downloads.close()

    app.cleanup_ctx.append(running)
