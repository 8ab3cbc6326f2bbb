"""Making jobs of waiting lines, a window at a time."""

from __future__ import annotations

import collections
import random
import time
from collections.abc import Sequence

import msgspec
import structlog

from tailrace.gateway.apis.base import ReplyMeta, ReplyStores
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.batches.downloads import ImagePrefetcher, LineKey
from tailrace.gateway.batches.ledger import Argument, BatchStore
from tailrace.gateway.batches.lines import StoredLine, decode_line
from tailrace.gateway.batches.pacing import paced
from tailrace.gateway.batches.results import LineResult, refused, settle
from tailrace.gateway.models import ModelResolver
from tailrace.gateway.settings import GatewaySettings
from tailrace.gateway.tickets import ReplySpec, encode_spec
from tailrace.gateway.wire import explain
from tailrace.protocol import jobs
from tailrace.protocol.catalog import ModelCard
from tailrace.protocol.keys import escape
from tailrace.protocol.pictures import to_stored
from tailrace.protocol.scripts import TICK, milliseconds
from tailrace.protocol.submitter import REDIS_UNAVAILABLE, Producer

SMALLEST_WINDOW = 64  # Also with no worker, so that an autoscaler sees the demand.

_ROUND_BYTES = 8 * 2**20  # A short line may stand for large pictures, so `pick` cannot bound this.
_REFUSAL_MEMORY = (
    10.0  # Seconds after a refusal in which more lines for that name do not wait again.
)

log = structlog.get_logger()


class _Report(msgspec.Struct):
    model: str
    max_sequences: int


class LineFeeder:
    def __init__(
        self,
        settings: GatewaySettings,
        producer: Producer,
        ledger: BatchStore,
        models: ModelResolver,
        memories: ReplyStores,
        downloads: ImagePrefetcher,
    ) -> None:
        self.served: list[str] = []
        self._settings = settings
        self._producer = producer
        self._ledger = ledger
        self._models = models
        self._memories = memories
        self._downloads = downloads
        # The other half of what a queue admits is left to interactive requests.
        self._share = [max(1, n // 2) for n in (settings.max_queued_jobs, settings.max_queued_size)]
        self._slots: collections.Counter[str] = collections.Counter()
        self._next_look = 0.0
        self._staffed_since: float | None = None
        self._refused: dict[str, float] = {}

    async def feed(self, demand: Sequence[tuple[bytes, int]]) -> int:
        """Takes models with how long their lines have waited. Returns how many lines moved."""
        if demand and time.monotonic() > self._next_look:
            await self._look_at_workers()
        moved = 0
        for stored_name, waited in random.sample(demand, len(demand)):  # Aliases share a window.
            name = stored_name.decode()
            card = await self._card(name)
            if card or not name or self._gives_up_on(name, waited / 1000):
                moved += await self._feed_model(name, card)
        return moved

    async def _look_at_workers(self) -> None:
        producer, now = self._producer, time.monotonic()
        reports = await producer.reports()
        self.served = [card.name for card in await producer.models()]
        self._slots.clear()
        for stored in reports:
            if report := msgspec.json.decode(stored, type=_Report | None):
                self._slots[report.model] += report.max_sequences
        self._staffed_since = (self._staffed_since or now) if reports else None
        self._refused = {
            name: at for name, at in self._refused.items() if at > now - _REFUSAL_MEMORY
        }
        self._next_look = now + TICK

    async def _card(self, name: str) -> ModelCard | None:
        if name in self.served:
            return await self._producer.find_model(name)
        default = self._settings.default_model
        return await self._producer.find_model(default) if default in self.served else None

    def _gives_up_on(self, name: str, waited: float) -> bool:
        """While no worker is up, nobody can tell a wrong name from one that is yet to come."""
        if self._staffed_since is None:
            return False
        now = time.monotonic()
        if name not in self._refused:
            if min(waited, now - self._staffed_since) < self._settings.batch_model_wait:
                return False
            log.warning("refusing batch lines for a model that nobody serves")
        self._refused[name] = now
        return True

    async def _feed_model(self, name: str, card: ModelCard | None) -> int:
        # One line for each slot, and one ready to follow it.
        window = max(SMALLEST_WINDOW, 2 * self._slots[card.queue]) if card else SMALLEST_WINDOW
        queue = escape(card.queue) if card else ""
        busy = (part for place in self._downloads.busy() for part in place)
        rows = await self._ledger.run("pick", name, queue, window, *self._share, *busy)
        starts: list[Argument] = []
        places = []
        refusals = []
        size = 0
        async for batch, key, stored, owner in paced(rows):
            line = decode_line(stored)
            try:
                job = await self._job((batch, key), line, card, (owner or b"").decode())
            except Exception as error:
                if (failure := explain(error)) == REDIS_UNAVAILABLE:
                    raise
                result = refused(line.id, line.custom_id, line.id, line.path, failure)
                refusals.append(LineResult(batch, key, b"", "errors", result))
                self._downloads.forget([(batch, key)])
            else:
                if not card:  # It has been announced this very moment.
                    break
                if job:
                    starts += (batch, key, *job, line.custom_id)
                    places.append((batch, key))
                    size += sum(len(part) for part in job if isinstance(part, bytes))
                    if size >= _ROUND_BYTES:
                        break
        await settle(self._ledger, refusals, milliseconds(self._settings.result_expiry))
        if not starts:
            return len(refusals)
        terms = (name, queue, milliseconds(self._settings.queue_timeout))
        started = int(await self._ledger.run("start", *terms, *self._share, *starts))
        self._downloads.forget(places[:started])
        return len(refusals) + started

    async def _job(
        self, place: LineKey, line: StoredLine, card: ModelCard | None, tenant: str
    ) -> tuple[Argument, ...] | None:
        """Its id, its stored form and its ticket, or `None` while its pictures are fetched.

        Raises what the online API would.
        """
        call = APIS[line.path].parse(line.body)
        card = card or await self._models.resolve(call.model)
        if call.refers_to and (memory := self._memories.get(line.path)):
            call = await memory.recall(call, tenant)
        if (gathered := await self._downloads.gather(place, call.task)) is None:
            return None
        task, image_data = gathered
        call = msgspec.structs.replace(call, task=task, priority=jobs.Priority.BATCH)
        job = call.job(jobs.new_job_id(), tenant)
        stamp = ReplyMeta(line.id, int(time.time()), call.model or card.name)
        ticket = ReplySpec(line.path, stamp, call.view, stream=False)
        return job.id, *to_stored(job, image_data), encode_spec(ticket)
