"""The worker's end of the queue in a cluster: it belongs to one shard, and visits others."""

from __future__ import annotations

import contextlib
import math
import random
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple

import redis
import structlog

from tailrace.protocol.events import Accepted, Event, Failed
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.consumer import Consumer, FreeCapacity, Occupancy, TierOffer
from tailrace.protocol.queue.errands import ErrandThread, wait_for_all
from tailrace.protocol.queue.shard_consumer import ShardConsumer
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.queue.visits import is_wanted, look_interval
from tailrace.protocol.reports import WorkerReport

_LINGER = 10.0  # Seconds for which a visit outlasts its reason.
_REFRESH_EVERY = 2.0  # Seconds, at least.
_INTRODUCTIONS = 2 * _REFRESH_EVERY  # Seconds in which a new shard hears of every kind of worker.
_ARRIVALS = 3.0  # Seconds in which a master takes in as many workers as it has fewer than another.
_PATIENCE = 1.0  # Seconds for which a worker that starts or stops waits for its shards.
_IDLE = 0.01  # Seconds for which `settle` waits when the engine has nothing to do.

log = structlog.get_logger()


class _Beat(NamedTuple):
    slots: int
    report: WorkerReport | None
    counters: Mapping[str, int]
    alive: bool


class ClusterConsumer:
    """A `Consumer` over all the shards of a cluster, under one id.

    It takes and claims jobs in its own shard and in those that it visits. No call waits long for a
    shard, so one that is away or slow holds up only its own jobs.
    """

    def __init__(self, redis_url: str, cell: str, shards: Shards, **terms: Any) -> None:
        """`terms` are those of `Consumer`."""
        self.id = secrets.token_hex(8)
        self.queued = threading.Event()
        self.prepared = threading.Event()
        self.drain_asked = threading.Event()
        self.jobs_wait = False
        self.tiers = TierOffer()
        self.own: ShardConsumer | None = None  # Until the first heartbeat.
        self._address = redis_url, cell
        self._terms = terms
        self._shards = shards
        self._consumers: dict[str, ShardConsumer] = {}  # Replaced, never changed.
        self._draining = False
        self._given_up = threading.Event()
        self._asking = threading.Lock()
        self._refresher = ErrandThread("shards", 0)
        self._announcer = ErrandThread("announce", 0)
        self._counter = ErrandThread("count", 0)
        self._counts_in: ShardConsumer | None = None
        self._refreshed = time.monotonic()
        self._look_interval = 0.0
        self._announced = -math.inf
        self._running: Sequence[Claim] = ()
        self._takes = self._claims = 0  # Whose turn it is to be asked first.
        self._add_shards(opens_at=-math.inf)
        self.pool = self._all[0].pool

    @property
    def draining(self) -> bool:
        return self._draining

    @draining.setter
    def draining(self, draining: bool) -> None:
        self._draining = draining
        for consumer in self._all:
            consumer.draining = draining

    @property
    def _all(self) -> list[ShardConsumer]:
        return list(self._consumers.values())

    def announce(self, implementation: str = "native", *, batched: bool = True) -> None:
        """Only after a look at the home shard, so that a large fleet shares this work too."""
        home = self._consumers[self._shards.home.name]
        if home.looked_at > self._announced:
            is_first, self._announced = self._announced == -math.inf, time.monotonic()
            home.largest_context = (self.own or home).largest_context
            announce = partial(home.announce, implementation, batched=batched)
            wait_for_all([self._announcer.replace(announce)], _PATIENCE if is_first else 0)

    def listen(self) -> None:
        listening: set[ShardConsumer] = set()
        while True:
            for consumer in set(self._all) - listening:
                threading.Thread(target=consumer.listen, name="subscriber", daemon=True).start()
                listening.add(consumer)
            if self._given_up.wait(_PATIENCE):
                return

    def take(self, pass_over: Collection[str] = ()) -> tuple[Claim, bytes] | None:
        for turn, consumer in self._in_turn(self._takes):
            if taken := consumer.take(pass_over):
                self._takes = turn + 1
                return taken
        return None

    def pass_on(self, claim: Claim, first: Event) -> bool:
        return self._consumers[claim.shard].pass_on(claim, first)

    def offer(self, claim: Claim, job: Accepted) -> None:
        self._consumers[claim.shard].offer(claim, job)

    def claim(self, capacities: Sequence[FreeCapacity], occupancy: Occupancy) -> list[Claim]:
        """Claim in one shard at a time, since all would count on the same capacity."""
        claims = next(filter(None, (c.collect_claims() for c in self._all)), [])
        for turn, consumer in self._in_turn(self._claims):
            if not claims:
                consumer.ask_for_claims(capacities, occupancy)
                if claims := consumer.collect_claims():
                    self._claims = turn + 1
        if claims:
            self.prepared.set()  # For the shards that were not asked.
        self.jobs_wait = any(c.is_claiming or (c.is_open and c.jobs_wait) for c in self._all)
        return claims

    def commit(self, claims: Sequence[Claim]) -> None:
        for shard, its_claims in _by_shard(claims).items():
            self._consumers[shard].commit(its_claims)

    def start_commit(self, claims: Sequence[Claim]) -> None:
        self._running, by_shard = claims, _by_shard(claims)
        for shard, consumer in self._consumers.items():
            consumer.start_commit(by_shard.get(shard, ()))

    def is_committing(self) -> bool:
        return any(consumer.is_committing() for consumer in self._all)

    def settle(self) -> bool:
        if all(claim.complete for claim in self._running):  # Or the loop would spin.
            awaited = [c.unanswered.future for c in self._all if c.unanswered]
            futures.wait(awaited, _IDLE, futures.FIRST_COMPLETED)
        return sum(consumer.settle() for consumer in self._all) > 0

    def release(self, claims: Iterable[Claim]) -> None:
        by_shard = _by_shard(claims).items()
        wait_for_all([self._consumers[s].hand_over(its) for s, its in by_shard], _PATIENCE)

    def refuse(self, claim: Claim, failure: Failed) -> None:
        self._consumers[claim.shard].refuse(claim, failure)

    def is_needed(self) -> bool | None:
        """Whether any shard needs this worker. `None` if none says so, and one says nothing."""
        with self._asking:
            asked = [c.questions.start(self._ask, c) for c in self._all if not c.questions.is_busy]
            answers = [errand.future.result() if errand.wait() else None for errand in asked]
        if any(answers):
            return True
        return False if answers.count(False) == len(self._all) else None

    def heartbeat(
        self,
        slots: int,
        report: WorkerReport | None = None,
        counters: Mapping[str, int] = {},
        *,
        alive: bool = True,
    ) -> bool:
        """Renew the leases in every shard that has any, and look at the others when that is due."""
        is_first = self.own is None
        if is_first:
            self._settle_in()
        beat = _Beat(slots, report, counters, alive)
        errands = [c.upkeep.replace(self._keep_up, c, beat) for c in self._all]
        if is_first or not alive:
            wait_for_all(errands, _PATIENCE)
        if alive and time.monotonic() > self._refreshed + _REFRESH_EVERY + self._look_interval:
            self._refreshed = time.monotonic()
            self._refresher.replace(self._refresh)
        return True

    def count(self, counters: Mapping[str, int]) -> None:
        """Always in the same shard, since only that knows how much has been counted."""
        if self._counts_in:
            errand = self._counter.replace(self._counts_in.count, counters)
            wait_for_all([errand], _PATIENCE if self._given_up.is_set() else 0)

    def give_up(self) -> None:
        self._given_up.set()
        for consumer in self._all:
            consumer.give_up()

    def _in_turn(self, first: int) -> list[tuple[int, ShardConsumer]]:
        """So that a shard that always has jobs starves no other."""
        numbered = list(enumerate(self._all))
        return numbered[first:] + numbered[:first]

    def _refresh(self) -> None:
        with contextlib.suppress(redis.RedisError):
            self._shards.refresh()
        self._add_shards(opens_at=time.monotonic() + _INTRODUCTIONS)

    def _add_shards(self, opens_at: float) -> None:
        for shard in self._shards.all:
            if shard.name not in self._consumers:
                new = ShardConsumer(*self._address, shard, worker_id=self.id, **self._terms)
                new.queued, new.prepared = self.queued, self.prepared
                new.drain_asked, new.visiting, new.opens_at = self.drain_asked, True, opens_at
                self._consumers = self._consumers | {shard.name: new}
                new.draining = self._draining

    def _settle_in(self) -> None:
        """Workers that start at the same moment may choose alike. `_may_move_to` mends that."""
        wait_for_all([c.upkeep.start(c.look) for c in self._all], _PATIENCE)
        answered = [consumer for consumer in self._all if consumer.summary] or self._all
        random.shuffle(answered)
        self._counts_in = min(answered, key=self._residents_beside)
        self._move_to(self._counts_in)

    def _move_to(self, consumer: ShardConsumer) -> None:
        log.info("worker belongs to a shard", shard=consumer.shard.name)
        self.own = consumer

    def _residents_beside(self, consumer: ShardConsumer) -> int:
        """How many of the model's workers belong to this shard's master."""
        beside = (c.summary for c in self._all if c.shard.master == consumer.shard.master)
        return sum(summary.resident_workers for summary in beside if summary)

    def _may_move_to(self, consumer: ShardConsumer) -> bool:
        if not self.own or not self.own.summary or self._draining:
            return False
        excess = self._residents_beside(self.own) - self._residents_beside(consumer)
        return excess > 1 and consumer.reserve_arrival(_ARRIVALS / excess)

    def _keep_up(self, consumer: ShardConsumer, beat: _Beat) -> None:
        """One shard's part of a heartbeat, on that shard's thread."""
        consumer.tiers = self.tiers
        if not beat.alive:
            consumer.introduce(0)
            consumer.look_within = 0.0
        elif consumer is self.own:
            self._look_around(consumer, beat.slots)
        elif self._is_time_to_look_at(consumer):
            self._look_at(consumer, beat.slots)
        was_open, consumer.visiting = consumer.is_open, consumer is not self.own
        is_open = not consumer.visiting or consumer.looked_at < consumer.wanted_at + _LINGER
        consumer.is_open = was_open and is_open  # It opens only once it has a lease.
        stays = beat.alive and (is_open or consumer.has_business)
        if stays or consumer.is_present:
            slots = beat.slots if is_open else 0
            consumer.heartbeat(slots, beat.report, beat.counters, alive=stays)
        if is_open and not was_open:
            consumer.is_open = True
            self.queued.set()
            self.prepared.set()
        if is_open != was_open and consumer.visiting:
            log.info("visit began" if is_open else "visit ended", shard=consumer.shard.name)

    def _is_time_to_look_at(self, consumer: ShardConsumer) -> bool:
        """Sooner than promised if the workers that shared the looking have gone."""
        interval = min(consumer.look_within, 2 * self._look_interval)
        return time.monotonic() >= consumer.looked_at + interval

    def _look_around(self, own: ShardConsumer, slots: int) -> None:
        own.looked_at = own.wanted_at = time.monotonic()
        own.look_within = 0.0
        offer, shards = own.own_offer(slots), len(self._all)
        intervals = [look_interval(here, offer, shards) for here in own.look()]
        self._look_interval = min(intervals, default=0.0)  # Few may share one of its names.

    def _look_at(self, consumer: ShardConsumer, slots: int) -> None:
        consumer.looked_at = time.monotonic()
        consumer.look_within = self._look_interval * random.uniform(0.5, 1.5)
        self._introduce(consumer)
        # A shard refuses a job that no worker it has heard of can run, so a new one must wait.
        if not (found := consumer.look()) or consumer.looked_at < consumer.opens_at:
            return
        offer = consumer.own_offer(slots)
        jobs = sum(other.jobs for other in self._all if other is not consumer)
        if any(is_wanted(there, offer, jobs, is_visiting=consumer.is_open) for there in found):
            consumer.wanted_at = consumer.looked_at
        if slots and self._may_move_to(consumer):
            self._move_to(consumer)

    def _introduce(self, consumer: ShardConsumer) -> None:
        consumer.introduce(consumer.look_within + consumer.lease + _PATIENCE)

    def _ask(self, consumer: ShardConsumer) -> bool | None:
        self._introduce(consumer)  # First, or two that drain together would count on each other.
        return consumer.is_needed()


WorkerQueue = Consumer | ClusterConsumer


def open_queue(redis_url: str, cell: str, shards: Shards, **terms: Any) -> WorkerQueue:
    """One Redis needs no threads between it and the engine. `shards` must have been refreshed."""
    if shards.is_cluster:
        return ClusterConsumer(redis_url, cell, shards, **terms)
    return Consumer(redis_url, cell, shard=shards.home, **terms)


def _by_shard(claims: Iterable[Claim]) -> dict[str, list[Claim]]:
    by_shard = defaultdict(list)
    for claim in claims:
        by_shard[claim.shard].append(claim)
    return by_shard
