"""The gateway's end of the queue: submit jobs, and follow their logs, whichever their shard."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import redis
import structlog

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed
from tailrace.protocol.jobs import Job, StoredJob, to_stored
from tailrace.protocol.queue.admission import Admission, AdmissionLimits
from tailrace.protocol.queue.background import repeat
from tailrace.protocol.queue.cell import CANCELLED, TICK, escape, milliseconds
from tailrace.protocol.queue.connection import TIMEOUT, check_server, is_outage, why_read_only
from tailrace.protocol.queue.log_reader import LogReader, WorkerTracker
from tailrace.protocol.queue.pins import pin, review_pins
from tailrace.protocol.queue.routing import ShardRouter, rendezvous
from tailrace.protocol.queue.shard_client import COMMAND_FAILED, Argument, ShardClient, poll, search
from tailrace.protocol.queue.shard_client import REDIS_UNAVAILABLE as REDIS_UNAVAILABLE
from tailrace.protocol.queue.shards import Shard, Shards
from tailrace.protocol.queue.turns import Turns
from tailrace.protocol.reports import ModelCard, WorkerReport, read_cards, read_report
from tailrace.protocol.tenants import ANONYMOUS, Tenant

NO_SUCH_STREAM = Failed(404, "not_found", "No resumable stream has this id; it may have expired.")
_DISCOVERY = 2.0  # Seconds between looks for new shards.

log = structlog.get_logger()

_T = TypeVar("_T")
Question = Callable[[ShardClient], Coroutine[Any, Any, _T]]


@dataclass(frozen=True, kw_only=True)
class DetachOptions:
    """The terms of a job that outlives its reader and its gateway."""

    view: bytes  # For whoever attaches later: how to present the events.
    retention: float  # Seconds that the log stays after the job's end.
    digest: str = ""  # A second job with the same id attaches if this is equal, else is refused.


@dataclass(frozen=True)
class JobStatus:
    """What Redis knows of a detached job."""

    view: bytes
    state: str  # As in docs/architecture.md.
    is_settled: bool  # Its reply has been stored, so the log no longer stands in for it.


class Producer:
    """A gateway's connection to the queue. While entered, it keeps the gateway's leases.

    `client`, `keys` and `call` are those of the home shard, which has all that outlasts a job.
    """

    def __init__(
        self,
        redis_url: str,
        cell: str,
        *,
        queue_timeout: float = 300.0,
        expect_models: Sequence[str] = (),
        limits: AdmissionLimits | None = None,
        lease: float = 10.0,
        retention: float = 60.0,
        outage_timeout: float = 60.0,
    ) -> None:
        self.id = secrets.token_hex(8)
        self._url = redis_url
        self._queue_timeout = queue_timeout
        self._limits = limits or AdmissionLimits()
        self._lease = lease
        self._retention = retention
        self._outage_timeout = min(outage_timeout, queue_timeout)
        now = int(time.time())
        self._expected = {name: ModelCard(name, name, now, task=None) for name in expect_models}
        self._cards: dict[str, ModelCard] = {}
        self._listing = Shards(redis_url, cell)
        self.home = self._connect(self._listing.home)
        self.shards = [self.home]
        self.client, self.keys, self.call = self.home.client, self.home.keys, self.home.call
        self._router = ShardRouter(self.shards)
        self._cancelling: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(check_server, self._url)
        if not await self._discover():
            log.warning("waiting for the cluster's home shard", shard=self.home.shard.name)
            while not await self._discover():
                await asyncio.sleep(TICK)
        self._open(self.home)
        self.home.start(repeat("models", self._refresh_models, TICK))
        if self.is_cluster:
            self.home.start(repeat("cluster", self._maintain_cluster, _DISCOVERY))
        await asyncio.gather(*(shard.subscribed() for shard in self.shards))
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._cancelling:
            await asyncio.wait(self._cancelling, timeout=TIMEOUT)
        for shard in self.shards:  # The home shard is first, and its tasks use the others.
            await shard.close()

    @property
    def is_cluster(self) -> bool:
        return self._listing.is_cluster

    async def why_not_ready(self) -> str | None:
        """What keeps every job from being queued, if anything does. One shard is enough."""
        if self.is_cluster and None in await poll(self.shards, _why_not_ready):
            return None
        return await _why_not_ready(self.home)

    async def models(self) -> list[ModelCard]:
        """The list is in the home shard. Other shards go on with its last state meanwhile."""
        if self.is_cluster and self._cards:
            await poll([self.home], lambda home: self._read_models(home.for_requests))
        else:
            await self._read_models(self.home.for_requests)
        return list(self._cards.values())

    async def find_model(self, name: str) -> ModelCard | None:
        if name not in self._cards:
            await self.models()
        return self._cards.get(name)

    async def reports(self) -> list[WorkerReport]:
        """What each live worker says of itself. One that visits other shards counts once."""
        found = await poll(self.shards[1:], _read_reports)
        found.append(await _read_reports(self.home))
        return list({name: each for reports in found for name, each in reports.items()}.values())

    def queued_beyond_home(self, queue: str) -> tuple[int, int]:
        """A model's unfinished jobs in the other shards, and their bytes, as last heard."""
        return self._router.queued(queue, besides=self.home)

    @contextlib.asynccontextmanager
    async def submit(
        self,
        job: Job,
        card: ModelCard,
        *,
        image_data: Mapping[str, bytes] = {},
        tenant: Tenant = ANONYMOUS,
        detached: DetachOptions | None = None,
        trace: bytes = b"",
        note: Callable[[Admission], object] = lambda admission: None,
    ) -> AsyncIterator[LogReader]:
        """Queue a job. Unless it is detached, leaving the block before its end cancels it.

        `note` is told what Redis made of the job, even if that is a refusal. A job is sent to one
        shard only: without a reply, it may have been queued there all the same.
        """
        terms = detached or DetachOptions(view=b"", retention=self._retention)
        job_id, owner, queue, stored = job.id, tenant.owner, card.queue, to_stored(job, image_data)
        size = len(stored.body) + len(stored.image_data) + len(terms.view)
        arguments: list[Argument] = [
            *(job_id, escape(queue), *stored, self.id),
            *("" if detached else self.id, milliseconds(self._lease)),
            *(owner, terms.digest, terms.view),
            *(milliseconds(self._queue_timeout), milliseconds(terms.retention)),
            *self._limits.terms(tenant, job, stored.body),
            trace,
        ]
        shard = await self._place(job, stored, queue, tenant)
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as counted:
            self._router.count(shard, queue, 1, size)
            counted.callback(self._router.count, shard, queue, -1, size)
            if terms.digest and self.is_cluster:
                shard = await self._shard_numbered(await pin(self.home, job_id, shard))
            arguments += await self._count_elsewhere(shard, queue, owner)
            reader, asked_at = stack.enter_context(shard.follow(job_id)), time.monotonic()
            await shard.for_requests.acquire()  # Whoever leaves before this costs Redis nothing.
            # A task of its own, so that a cancellation can never overtake the submission.
            submission = shard.start(self._enqueue(shard, arguments, asked_at))
            submission.add_done_callback(lambda _: shard.for_requests.release())
            del job, image_data, stored, arguments  # This frame lasts as long as the stream.
            try:
                note(admission := await asyncio.shield(submission))
                if admission.outcome in ("redis_full", "storage") and not tenant.limits.storage:
                    self._router.shun(shard)
                admission.check()
                reader.exists = True
                if detached:
                    reader.view = detached.view
                    if not admission.is_new:
                        _begin(reader, await shard.run("attach", job_id, owner, self.id))
                yield reader
            finally:
                if detached and reader.exists and not reader.ended:
                    counted.pop_all()  # The job goes on.
                if not detached and not reader.saw_job_end:
                    task = shard.start(self._abandon(shard, job_id, owner, submission))
                    self._cancelling.add(task)
                    task.add_done_callback(self._cancelling.discard)

    @contextlib.asynccontextmanager
    async def attach(self, job_id: str, *, owner: str = "") -> AsyncIterator[LogReader]:
        """Follow a detached job from its first record."""
        found = await self._find(lambda shard: shard.run("attach", job_id, owner, self.id))
        shard, view = found or (self.home, None)
        with shard.follow(job_id) as reader:
            _begin(reader, view)
            yield reader

    def shard_of(self, job_id: str) -> ShardClient:
        """That of a job whose log this gateway is following. Any other is a line's, at home."""
        return next((shard for shard in self.shards if shard.follows(job_id)), self.home)

    def track_workers(self, reader: LogReader) -> None:
        """Let a reader tell which worker wrote its records. Call it before reading any."""
        shard = self.shard_of(reader.job_id)
        shifts = functools.partial(shard.client.hget, shard.keys.job(reader.job_id), "shifts")

        async def read() -> bytes | None:
            with contextlib.suppress(RequestError):
                return await shard.call(shifts, shard.for_logs) or b""
            return None

        reader.tracker = WorkerTracker(read)

    async def cancel(self, job_id: str, *, owner: str = "") -> bool:
        """Returns whether this owner has such a job."""

        async def cancel(shard: ShardClient) -> int | None:
            return await shard.run("cancel", job_id, owner, CANCELLED) or None

        return bool(await self._find(cancel))

    async def status(self, job_id: str, *, owner: str = "") -> JobStatus | None:
        """`None` unless this owner has such a job, and it is detached."""

        async def read(shard: ShardClient) -> list[Any] | None:
            key, fields = shard.keys.job(job_id), ["owner", "view", "state", "settled"]
            holder, *rest = await shard.call(lambda: shard.client.hmget(key, fields))
            return rest if holder == owner.encode() else None

        if not (found := await self._find(read)):
            return None
        view, state, settled = found[1]
        return JobStatus(view, state.decode(), bool(settled)) if view else None

    async def forget(self, job_id: str, *, owner: str = "") -> None:
        """Cancel a detached job, and let nobody attach to it again."""
        await self._find(lambda shard: shard.run("forget", job_id, owner, CANCELLED))

    async def _place(self, job: Job, stored: StoredJob, queue: str, tenant: Tenant) -> ShardClient:
        """One script must see all that a key's limit counts, so such a key keeps to one shard."""
        if len(self.shards) == 1 or tenant.limits.storage:
            return self.home
        if self._limits.restrict(tenant):
            return rendezvous(self.shards, tenant.owner.encode())
        return await self._router.choose(job, stored, queue)

    async def _count_elsewhere(self, shard: ShardClient, queue: str, owner: str) -> list[int]:
        """The other shards' part of a queue, which is worth asking for only near its limits."""
        if len(self.shards) == 1 or not self._limits.are_near(*self._router.queued(queue)):
            return [0, 0, 0]
        others = [other for other in self.shards if other is not shard]
        counts = await poll(others, lambda other: other.run("queued", escape(queue), owner))
        return [sum(column) for column in zip([0, 0, 0], *counts, strict=True)]

    async def _enqueue(
        self, shard: ShardClient, arguments: Sequence[Argument], asked_at: float
    ) -> Admission:
        reply = await shard.send(lambda: shard.scripts.run("submit", *arguments), asked_at)
        return Admission.from_reply(reply)

    async def _abandon(
        self, shard: ShardClient, job_id: str, owner: str, submission: asyncio.Task[Admission]
    ) -> None:
        try:
            (await submission).check()
        except RequestError as error:
            # Without a reply, the job may have been queued all the same.
            if error.event not in (REDIS_UNAVAILABLE, COMMAND_FAILED):
                return
        deadline = time.monotonic() + self._outage_timeout
        while time.monotonic() < deadline:
            try:
                await shard.run("cancel", job_id, owner, CANCELLED)
                return
            except RequestError as error:
                if error.event != REDIS_UNAVAILABLE:
                    return
            await asyncio.sleep(TICK)

    async def _find(self, question: Question[_T | None]) -> tuple[ShardClient, _T] | None:
        """Ask every shard about a job, even one that only other gateways have heard of so far."""
        if not self.is_cluster:
            answer = await question(self.home)
            return None if answer is None else (self.home, answer)
        asked = len(self.shards)
        if found := await search(self.shards, question):
            return found
        if await self.call(lambda: self.client.scard(self.keys.shards)) > len(self.shards):
            await self._discover()
        return await search(self.shards[asked:], question)

    async def _shard_numbered(self, number: int) -> ShardClient:
        if all(each.shard.number != number for each in self.shards):
            await self._discover()
        for each in self.shards:
            if each.shard.number == number:
                return each
        raise RequestError.from_event(REDIS_UNAVAILABLE)

    async def _discover(self) -> bool:
        """Connect to any new shard. False while the list cannot be read."""
        try:
            listed = await asyncio.to_thread(self._listing.refresh)
        except redis.RedisError as error:
            if not is_outage(error):
                raise
            return False
        known = {each.shard for each in self.shards}
        for shard in listed:
            if shard not in known:
                self.shards.append(added := self._connect(shard))
                self._open(added)
        return True

    def _connect(self, shard: Shard) -> ShardClient:
        return ShardClient(shard, self.id, self._lease, self._outage_timeout)

    def _open(self, shard: ShardClient) -> None:
        shard.open()
        if self.is_cluster:
            shard.start(repeat("loads", functools.partial(self._survey, shard), TICK))

    async def _survey(self, shard: ShardClient) -> None:
        with contextlib.suppress(RequestError):  # The shard's upkeep logs that it is away.
            queues = list({card.queue for card in self._cards.values()})
            await self._router.survey(shard, queues, shard.for_upkeep)

    async def _maintain_cluster(self) -> None:
        with contextlib.suppress(RequestError):
            await self._discover()
            await review_pins(self.home, self.shards)

    async def _refresh_models(self) -> None:
        with contextlib.suppress(RequestError):
            await self._read_models(self.home.for_upkeep)

    async def _read_models(self, turns: Turns) -> None:
        stored = await self.call(lambda: self.client.hvals(self.keys.models), turns)
        self._cards = self._expected | read_cards(stored)


def _begin(reader: LogReader, view: bytes | None) -> None:
    """Start a reader on what lua/attach.lua has found."""
    if view is None:
        raise RequestError.from_event(NO_SUCH_STREAM)
    reader.exists = True
    reader.view = view
    reader.fall_behind()


async def _why_not_ready(shard: ShardClient) -> str | None:
    try:
        cause: str | None = await shard.call(lambda: why_read_only(shard.client), shard.for_probes)
    except RequestError as error:
        is_away = error.event == REDIS_UNAVAILABLE
        return "Redis cannot be reached" if is_away else error.event.message
    return cause


async def _read_reports(shard: ShardClient) -> dict[bytes, WorkerReport]:
    ids = await shard.call(lambda: shard.client.zrange(shard.keys.workers, 0, -1))
    keys = [shard.keys.worker(worker.decode()) for worker in ids]
    stored = await shard.call(lambda: shard.client.mget(keys)) if keys else []
    reports = (read_report(each, WorkerReport) for each in stored)
    return {worker: report for worker, report in zip(ids, reports, strict=True) if report}
