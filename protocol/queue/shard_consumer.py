"""A worker's connection to one shard of a cluster, where no call may wait for a slow shard."""

from __future__ import annotations

import contextlib
import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import redis

from tailrace.protocol.events import Accepted, Failed
from tailrace.protocol.queue.cell import escape, milliseconds
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.commit import Commit
from tailrace.protocol.queue.consumer import RETRY, Consumer, FreeCapacity, Occupancy
from tailrace.protocol.queue.errands import Errand, ErrandThread
from tailrace.protocol.queue.shards import Shard
from tailrace.protocol.queue.summary import Offer, Summary, summaries
from tailrace.protocol.reports import WorkerReport

_BRIEF = 0.01  # Seconds for which the engine, or the taking of other shards' jobs, may wait.
_ANSWER = 0.1  # The same for a thread that has prepared a job.
_QUESTION = 1.0  # The same for a worker that starts or stops.
_LINES_EVERY = 2.0  # Seconds between commits of batch lines, for which no client waits.

Item = TypeVar("Item")


class ShardConsumer(Consumer):
    """A `Consumer` whose calls run on threads of its own.

    Jobs that come after their caller has stopped waiting are returned by its next call.
    """

    def __init__(self, redis_url: str, cell: str, shard: Shard, **terms: Any) -> None:
        super().__init__(redis_url, cell, shard=shard, **terms)
        self.is_open = False  # The worker takes and claims jobs here.
        self.is_present = False  # It has a lease here.
        self.opens_at = -math.inf  # It takes and claims none before.
        self.wanted_at = -math.inf  # When a look last found a reason to be here.
        self.looked_at = -math.inf
        self.look_within = 0.0  # Seconds, as promised at the last look.
        self.summary: Summary | None = None  # Of the model, if the shard answered that look.
        self.upkeep = ErrandThread("upkeep", _QUESTION)
        self.questions = ErrandThread("questions", _QUESTION)
        self._takes = ErrandThread("take", _BRIEF)
        self._claims = ErrandThread("claim", _BRIEF)
        self._commits = ErrandThread("commit", _BRIEF)
        self._answers = ErrandThread("answer", _ANSWER)
        self._taken: deque[tuple[Claim, bytes]] = deque()
        self._claimed: deque[list[Claim]] = deque()
        self._running: Sequence[Claim] = ()
        self.unanswered: Errand | None = None  # The commit that is under way.
        self._lines_due = 0.0

    @property
    def jobs(self) -> int:
        """How many the worker holds here, but for batch lines, which make way for others."""
        return sum(not claim.batch for claim in self._held.copy())

    @property
    def is_claiming(self) -> bool:
        return self._claims.is_busy or bool(self._claimed)

    @property
    def has_business(self) -> bool:
        """Whether the worker needs a lease here."""
        return self.is_open or self._takes.is_busy or self._claims.is_busy or bool(self._held)

    def own_offer(self, slots: int) -> Offer:
        return msgspec.convert({"visiting": False, "slots": slots} | self._terms(), Offer)

    def look(self) -> list[Summary]:
        """One for each of the worker's names, or none if the shard is away."""
        found = summaries(self._run("summary", *map(escape, self._names)) or ())
        self.summary = found[0] if found else None
        return found

    def introduce(self, seconds: float) -> None:
        """Tell the shard that this worker would come, so that it fails no job for want of one."""
        self._run("elsewhere", self._offer(), milliseconds(seconds))

    def reserve_arrival(self, seconds: float) -> bool:
        """Whether this worker may move in. No other of its model may for so long."""
        key = f"{self._keys.prefix}arrival:{self._model}"
        try:
            return bool(self._client.set(key, self.id, nx=True, px=max(1, milliseconds(seconds))))
        except redis.RedisError:
            return False

    def take(self, pass_over: Collection[str] = ()) -> tuple[Claim, bytes] | None:
        if self.is_open and not self._taken:
            self._takes.replace(self._take, pass_over).wait()
        return next(_drained(self._taken), None)

    def _take(self, pass_over: Collection[str]) -> None:
        if taken := super().take(pass_over):
            self._taken.append(taken)
            self.queued.set()

    def offer(self, claim: Claim, job: Accepted) -> None:
        self._answers.start(super().offer, claim, job).wait()

    def commit(self, claims: Sequence[Claim]) -> None:
        self._answers.start(super().commit, claims).wait()

    def refuse(self, claim: Claim, failure: Failed) -> None:
        self._answers.start(super().refuse, claim, failure).wait()

    def release(self, claims: Iterable[Claim], *, context: int | None = None) -> None:
        self._answers.start(partial(super().release, list(claims), context=context)).wait()

    def ask_for_claims(self, capacities: Sequence[FreeCapacity], occupancy: Occupancy) -> None:
        if self.is_open and not self.is_claiming:
            self._claims.start(self._claim, capacities, occupancy).wait()

    def collect_claims(self) -> list[Claim]:
        return next(_drained(self._claimed), [])

    def _claim(self, capacities: Sequence[FreeCapacity], occupancy: Occupancy) -> None:
        if claims := self.claim(capacities, occupancy):
            self._claimed.append(claims)
            self.prepared.set()

    def start_commit(self, claims: Sequence[Claim]) -> None:
        """While a commit is unanswered, new records wait for a later call."""
        self._running = claims
        if self.unanswered or not claims:
            return
        if (now := time.monotonic()) >= self._lines_due:
            self._lines_due = now + _LINES_EVERY
        else:
            claims = [c for c in claims if not c.batch or c.complete or c.must_run_alone]
        if claims:
            self.unanswered = self._commits.start(self._send, self._committer.prepare(claims))

    def _send(self, commit: Commit) -> tuple[Commit, Any] | None:
        if (reply := self._run("commit", *commit.arguments)) is None:
            self._given_up.wait(RETRY)
            return None
        return commit, reply

    def is_committing(self) -> bool:
        return self.unanswered is not None and self.unanswered.is_expected

    def settle(self) -> bool:
        """What Redis turns out to lack goes with the next commit."""
        if self.unanswered and self.unanswered.wait():
            answered, self.unanswered = self.unanswered.future.result(), None
            if answered:
                self._unwritten(*answered)
        return bool(self._running)

    def hand_over(self, claims: Sequence[Claim]) -> Errand:
        """`release`, once the records that were waiting for a commit have had it."""
        running = set(self._running)
        unwritten = [c for c in claims if c in running and c.committed < len(c.log)]
        return self._commits.start(self._hand_over, claims, unwritten)

    def _hand_over(self, claims: Sequence[Claim], unwritten: Sequence[Claim]) -> None:
        while unwritten and (answered := self._send(self._committer.prepare(unwritten))):
            unwritten = self._unwritten(*answered)
        super().release(claims)

    def heartbeat(
        self,
        slots: int,
        report: WorkerReport | None = None,
        counters: Mapping[str, int] = {},
        *,
        alive: bool = True,
    ) -> bool:
        """It blocks, so call it through `upkeep`."""
        # Jobs that came late, and that nobody is going to collect.
        late = [claim for claim, _ in _drained(self._taken)] if self.draining else []
        if not (alive and (slots or self.draining)):  # As while a job runs alone.
            late += [claim for claims in _drained(self._claimed) for claim in claims]
        if late:
            super().release(late)
        self.is_present = alive
        report = report and msgspec.structs.replace(report, visiting=self.visiting)
        return super().heartbeat(slots, report, counters, alive=alive)


def _drained(items: deque[Item]) -> Iterator[Item]:
    """Two threads may drain the same items, and each goes to one of them."""
    with contextlib.suppress(IndexError):
        while True:
            yield items.popleft()
