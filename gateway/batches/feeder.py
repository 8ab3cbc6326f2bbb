"""Making jobs of waiting lines, a window at a time."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import structlog

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.batches.concurrency import cancel_all, paced
from tailrace.gateway.batches.lines import LineResult, StoredLine, decode_line, refused, settle
from tailrace.gateway.batches.store import Argument, BatchStore, account
from tailrace.gateway.http.bodies import missing
from tailrace.gateway.http.connection import to_failure
from tailrace.gateway.http.sharing import compute
from tailrace.gateway.serving.images import ImageResolver, ResolvedTask, has_links
from tailrace.gateway.serving.relay import ReplySpec, encode_spec
from tailrace.gateway.serving.store import ResponseStore
from tailrace.gateway.serving.submit import ModelResolver, can_do
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol import jobs
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.jobs import Task, to_stored
from tailrace.protocol.queue.cell import TICK, escape, milliseconds
from tailrace.protocol.queue.producer import REDIS_UNAVAILABLE, Producer
from tailrace.protocol.queue.turns import on_behalf_of
from tailrace.protocol.reports import ModelCard
from tailrace.protocol.tenants import INBOX, Tenant

LineKey = tuple[bytes, bytes]  # A batch, and a line's key in it.

_AT_ONCE = 16  # Lines of one batch whose images are being fetched.
_MOST_POSTPONED = 1024  # Of one batch. Every look for lines has to step over them.
_RESULT_LIFETIME = 300.0  # Seconds. Another gateway may have started the line.

SMALLEST_WINDOW = 64  # Also with no worker, so that an autoscaler sees the demand.
_ROUND_BYTES = 8 * 2**20  # A short line may stand for large images, so `pick` cannot bound this.
_REFUSAL_MEMORY = 10.0  # Seconds after a refusal in which lines for that name do not wait again.

_TOKEN_SIZE, _SCORE_SIZE = 64, 128  # Bytes in a log and a result, of a token and of each logprob.
_LIKELY_ANSWER = 2048  # Tokens, for a line with no `max_tokens`.
_NUMBER_SIZE = 24  # Bytes in a log and a result, of each number of an embedding.
_LIKELY_WIDTH = 1024  # Numbers in an embedding.

log = structlog.get_logger()


@dataclass
class _BatchFetches:
    running: dict[bytes, asyncio.Task[ResolvedTask]] = field(default_factory=dict)
    postponed: list[bytes] = field(default_factory=list)


class ImagePrefetcher:
    """Fetches lines' images in the background, while the lines behind them go ahead.

    Such a line stays among the waiting ones in Redis, so a gateway that dies here loses nothing.
    Its images count towards its key's share of the gateway's memory until it is forgotten.
    """

    def __init__(self, images: ImageResolver) -> None:
        self._images = images
        self._batches: dict[bytes, _BatchFetches] = {}
        self._ended: dict[LineKey, asyncio.Task[ResolvedTask]] = {}
        self._held: dict[LineKey, contextlib.ExitStack] = {}

    def busy(self) -> Iterator[LineKey]:
        """The lines that are not worth asking about yet."""
        for name, batch in self._batches.items():
            yield from ((name, key) for key in (*batch.running, *batch.postponed))

    async def resolve(self, place: LineKey, task: Task) -> ResolvedTask | None:
        """`None` while the line's images are on their way. Raises what the online API would."""
        if not has_links(task):
            return await self._images.resolve(task)
        if ended := self._ended.get(place):
            return ended.result()
        name, key = place
        batch = self._batches.setdefault(name, _BatchFetches())
        if len(batch.running) < _AT_ONCE:
            batch.running[key] = asyncio.create_task(self._fetch(place, task))
            batch.running[key].add_done_callback(functools.partial(self._end, place))
        elif len(batch.postponed) < _MOST_POSTPONED:
            batch.postponed.append(key)
        return None

    def forget(self, places: Iterable[LineKey]) -> None:
        """Drop these lines' images, or stop fetching them."""
        for name, key in places:
            self._ended.pop((name, key), None)
            if held := self._held.pop((name, key), None):
                held.close()
            if name in self._batches and (fetch := self._batches[name].running.get(key)):
                fetch.cancel()

    async def close(self) -> None:
        await cancel_all(
            [task for batch in self._batches.values() for task in batch.running.values()]
        )

    async def _fetch(self, place: LineKey, task: Task) -> ResolvedTask:
        """A line does not fail because the gateway is busy."""
        while True:
            try:
                with contextlib.ExitStack() as stack:
                    hold = stack.enter_context(self._images.holding())
                    resolved = await self._images.resolve(task, hold)
                    self._held[place] = stack.pop_all()
                    return resolved
            except TooManyRequests as busy:
                pause = random.uniform(0, 2 * busy.retry_after)  # Or lines would collide again.
            await asyncio.sleep(pause)

    def _end(self, place: LineKey, task: asyncio.Task[ResolvedTask]) -> None:
        name, key = place
        batch = self._batches[name]
        del batch.running[key], batch.postponed[:1]
        if not batch.running:
            del self._batches[name]
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, should the line never ask.
            self._ended[place] = task
            asyncio.get_running_loop().call_later(_RESULT_LIFETIME, self.forget, [place])


class LineFeeder:
    """Keeps each model's queue supplied with jobs from the lines that wait for it."""

    def __init__(
        self,
        settings: GatewaySettings,
        producer: Producer,
        store: BatchStore,
        models: ModelResolver,
        responses: ResponseStore,
        images: ImageResolver,
        tenant_of: Callable[[str], Awaitable[Tenant]],
    ) -> None:
        self.served: list[str] = []
        self._settings = settings
        self._producer = producer
        self._store = store
        self._models = models
        self._responses = responses
        self._tenant_of = tenant_of
        self._prefetcher = ImagePrefetcher(images)
        # The other half of what a queue admits is left to interactive requests.
        self._share = [max(1, n // 2) for n in (settings.max_queued_jobs, settings.max_queued_size)]
        self._slots: collections.Counter[str] = collections.Counter()
        self._next_refresh = 0.0
        self._workers_since: float | None = None
        self._refused: dict[str, float] = {}

    async def feed(self, demand: Sequence[tuple[bytes, int]]) -> int:
        """Takes models with how long their lines have waited. Returns how many lines moved."""
        if demand and time.monotonic() > self._next_refresh:
            await self._refresh_workers()
        moved = 0
        for stored_name, waited in random.sample(demand, len(demand)):  # Aliases share a window.
            name = stored_name.decode()
            card = await self._card(name)
            if card or not name or self._gives_up_on(name, waited / 1000):
                moved += await self._feed_model(name, card)
        return moved

    def forget(self, places: Iterable[LineKey]) -> None:
        """These lines no longer wait."""
        self._prefetcher.forget(places)

    async def close(self) -> None:
        await self._prefetcher.close()

    async def _refresh_workers(self) -> None:
        producer, now = self._producer, time.monotonic()
        reports = await producer.reports()
        self.served = [card.name for card in await producer.models()]
        self._slots.clear()
        for report in reports:
            self._slots[report.model] += report.max_sequences
        self._workers_since = (self._workers_since or now) if reports else None
        self._refused = {
            name: at for name, at in self._refused.items() if at > now - _REFUSAL_MEMORY
        }
        self._next_refresh = now + TICK

    async def _card(self, name: str) -> ModelCard | None:
        if name in self.served:
            return await self._producer.find_model(name)
        default = self._settings.default_model
        return await self._producer.find_model(default) if default in self.served else None

    def _gives_up_on(self, name: str, waited: float) -> bool:
        """While no worker is up, nobody can tell a wrong name from one that is yet to come."""
        if self._workers_since is None:
            return False
        now = time.monotonic()
        if name not in self._refused:
            if min(waited, now - self._workers_since) < self._settings.batch_model_wait:
                return False
            log.warning("refusing batch lines for a model that nobody serves")
        self._refused[name] = now
        return True

    async def _feed_model(self, name: str, card: ModelCard | None) -> int:
        # One line for each slot, and one ready to follow it.
        window = max(SMALLEST_WINDOW, 2 * self._slots[card.queue]) if card else SMALLEST_WINDOW
        queue = escape(card.queue) if card else ""
        busy = (part for place in self._prefetcher.busy() for part in place)
        elsewhere = self._producer.queued_beyond_home(card.queue) if card else (0, 0)
        share = [whole - taken for whole, taken in zip(self._share, elsewhere, strict=True)]
        rows, paused = await self._store.run("pick", name, queue, window, *share, *busy)
        for owner in paused:  # Its limit may have been raised since.
            await self._store.run("enrol", *account(await self._tenant(owner)))
        tenants = {owner: await self._tenant(owner) for owner in {row[-1] for row in rows}}
        starts: list[Argument] = []
        places = []
        refusals = []
        size = 0
        async for batch, key, stored, owner in paced(rows):
            line, tenant = decode_line(stored), tenants[owner]
            try:
                with on_behalf_of(tenant.owner):
                    job = await self._job((batch, key), line, card, tenant)
            except Exception as error:
                if (failure := to_failure(error)) == REDIS_UNAVAILABLE:
                    raise
                result = refused(line.id, line.custom_id, line.id, line.path, failure)
                refusals.append(LineResult(batch, key, b"", "errors", result))
                self.forget([(batch, key)])
            else:
                if not card:  # It has been announced this very moment.
                    break
                if job:
                    starts += (batch, key, *job, line.custom_id, tenant.name, tenant.limits.storage)
                    places.append((batch, key))
                    size += sum(len(part) for part in job if isinstance(part, bytes))
                    if size >= _ROUND_BYTES:
                        break
        await settle(self._store, refusals, milliseconds(self._settings.result_expiry))
        if not starts:
            return len(refusals)
        terms = (name, queue, milliseconds(self._settings.queue_timeout))
        started: list[int] = await self._store.run("start", *terms, *share, *starts)
        self.forget(itertools.compress(places, started))
        return len(refusals) + sum(started)

    async def _tenant(self, owner: bytes) -> Tenant:
        return INBOX if owner.decode() == INBOX.owner else await self._tenant_of(owner.decode())

    async def _job(
        self, place: LineKey, line: StoredLine, card: ModelCard | None, tenant: Tenant
    ) -> tuple[Argument, ...] | None:
        """Its id, stored form, reply spec and reserved bytes, or `None` while images are fetched.

        Raises what the online API would.
        """
        parsed = await compute(len(line.body), APIS[line.path].parse, line.body)
        if parsed.model is None:  # Lines wait, and are fed, by the name of their model.
            raise missing("model")
        if not card:
            card = await self._models.resolve(parsed.model, tenant, parsed.task)
        elif not (tenant.may_use(card.name, card.queue) and can_do(card, parsed.task)):
            await self._models.resolve(parsed.model, tenant, parsed.task)
            return None  # Its model has just been announced, and this round is another model's.
        if parsed.refers_to:
            parsed = await self._responses.resolve(parsed, tenant.owner)
        if (resolved := await self._prefetcher.resolve(place, parsed.task)) is None:
            return None
        task, image_data = resolved
        parsed = msgspec.structs.replace(parsed, task=task, priority=jobs.Priority.BATCH)
        job = parsed.job(jobs.new_job_id(), tenant.owner, card.adapter)
        meta = ReplyMeta(line.id, int(time.time()), parsed.model or card.name)
        spec = ReplySpec(line.path, meta, parsed.view, stream=False)
        reserved = _likely_output(task, len(line.body), card.max_model_len)
        return job.id, *to_stored(job, image_data), encode_spec(spec), reserved


def _likely_output(task: Task, body_size: int, context: int | None) -> int:
    """Bytes for a line's log and then its result. A line starts only once these are reserved."""
    size = 2 * body_size  # The log holds the prompt's ids, and a result may echo it.
    if isinstance(task, jobs.Embed):
        width = min(task.dimensions or _LIKELY_WIDTH, _LIKELY_WIDTH)
        return size + len(task.inputs) * width * _NUMBER_SIZE
    if isinstance(task, jobs.Score):  # The log has the query's ids with each document.
        query = min(len(task.queries[0]), 4 * (context or _LIKELY_ANSWER))
        return size + len(task.documents) * (_SCORE_SIZE + query)
    assert isinstance(task, jobs.Generate)

    def token_size(alternatives: int | None) -> int:
        return _TOKEN_SIZE + (0 if alternatives is None else _SCORE_SIZE * (alternatives + 1))

    tokens = min(task.stopping.max_tokens or _LIKELY_ANSWER, context or _LIKELY_ANSWER)
    size += len(task.prompts) * task.n * tokens * token_size(task.reporting.logprobs)
    if (alternatives := task.reporting.prompt_logprobs) is not None:
        size += body_size // 4 * token_size(alternatives)
    return size
