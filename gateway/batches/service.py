"""Puts the parts together, and runs them for as long as the gateway does."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web

from tailrace.gateway.apis.common.api import ReplyStores
from tailrace.gateway.batches.dispatcher import Dispatcher
from tailrace.gateway.batches.feeder import ImagePrefetcher, LineFeeder
from tailrace.gateway.batches.store import BatchStore, FileBatches, FileStore
from tailrace.gateway.batches.tasks import BatchTasks, TaskRunner, cancel_all
from tailrace.gateway.routes.batches import BatchRoutes
from tailrace.gateway.serving.images import ImageResolver
from tailrace.gateway.serving.submit import ModelResolver
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.queue.producer import Producer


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
