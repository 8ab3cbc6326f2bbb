"""The worker's end of the queue: take a job, offer it once prepared, claim it, commit its log."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import sys
import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import redis
import structlog
from msgspec.structs import replace

from tailrace.protocol.events import Accepted, Event, Failed
from tailrace.protocol.jobs import (
    FORMAT,
    TEXT_FORMAT,
    Adapter,
    ModelTask,
    Priority,
    adapter_of,
    counted_tokens,
)
from tailrace.protocol.queue.cell import (
    PROBATION,
    SWEEP_ARGUMENTS,
    PipelinedScript,
    Scripts,
    escape,
    milliseconds,
)
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.queue.commit import Commit, Committer
from tailrace.protocol.queue.shards import Shard, Shards
from tailrace.protocol.queue.subscription import subscribe
from tailrace.protocol.records import final_record
from tailrace.protocol.reports import CARD_LIFETIME, ModelCard, WorkerReport, encode_cards

PREFIX_BLOCK = 64
"""Tokens per hash of a prompt, for finding the worker that has its prefix."""

RETRY = 0.1
"""Seconds between attempts on a Redis that is away."""

_ANSWER_ALLOWANCE = 64  # Tokens. More would idle the pool; less would preempt at once.
_PREFIX_LIFETIME = milliseconds(600)
_RUN_AGAIN = 1  # A reply of take.lua.
_SILENCE = 30  # Seconds, after which a subscription is made anew.

log = structlog.get_logger()


class FreeCapacity(NamedTuple):
    """What a worker can take of one priority class. Work that it could preempt counts as free."""

    slots: int
    tokens: int
    overdue: float | None = None  # Seconds after which a waiting job is taken, fit or not.


class Occupancy(NamedTuple):
    """A worker's size, and what its jobs hold of it. One owner's excess makes way for another."""

    slots: int = sys.maxsize
    tokens: int = sys.maxsize
    holdings: Sequence[tuple[str, Priority, int, int]] = ()  # Owner, class, slots and tokens.


_EMPTY = Occupancy()


class AdapterOffer(NamedTuple):
    """The adapters that a worker has."""

    served: Sequence[Adapter] = ()
    in_memory: Sequence[str] = ()  # Fingerprints, perhaps of ones that have since been replaced.


class TierOffer(NamedTuple):
    """The tiers from which a worker can restore a prefix."""

    host_size: int = 0  # Bytes.
    host_stored: int = 0  # Since its start. A prefix is gone once `host_size` more have followed.
    folder: str = ""  # Equal among workers that can read each other's blocks.


class Demand(NamedTuple):
    """What a job needs of a worker."""

    slots: int
    tokens: int  # Of cache, to get started.
    length: int  # The most that one sequence can reach.

    @classmethod
    def of(cls, job: Accepted) -> Demand:
        lengths = [len(prompt) for prompt in job.prompts]
        if job.pooling:
            return cls(1, counted_tokens(sum(lengths)), max(lengths))
        answer = job.max_model_len if job.stopping.max_tokens is None else job.stopping.max_tokens
        slots = job.n * len(lengths)
        tokens = sum(lengths) + slots * min(answer, _ANSWER_ALLOWANCE)
        return cls(slots, tokens, min(max(lengths) + answer, job.max_model_len))


def prefix_hashes(job: Accepted) -> str:
    """Sixteen hex digits for each whole block of the first prompt, and all that precedes it."""
    if job.pooling:  # One input among many says little of where the job would run best.
        return ""
    prompt = array("I", job.prompts[0])
    running = hashlib.blake2b(f"{len(job.cache_salt)}:{job.cache_salt}".encode(), digest_size=8)
    running.update(job.adapter.fingerprint.encode() if job.adapter else b"")
    images: dict[int, str] = {}
    for image in job.images:
        if image.prompt == 0:
            block = image.start // PREFIX_BLOCK
            images[block] = images.get(block, "") + image.hash
    hashes: list[str] = []
    for end in range(PREFIX_BLOCK, len(prompt) + 1, PREFIX_BLOCK):
        running.update(prompt[end - PREFIX_BLOCK : end])
        running.update(images.get(len(hashes), "").encode())
        hashes.append(running.hexdigest())
    return "".join(hashes)


class Consumer:
    """A worker's connection to one Redis, or to one shard. Several threads may call it.

    While Redis is away, calls that write a log wait for it, and the others find nothing.
    """

    def __init__(
        self,
        redis_url: str,
        cell: str,
        *,
        names: Sequence[str],
        fingerprint: str,
        max_model_len: int,
        lease: float = 3.0,
        has_vision: bool = False,
        text_fingerprint: str | None = None,
        task: ModelTask = "generate",
        adapters: Callable[[], AdapterOffer] = AdapterOffer,
        shard: Shard | None = None,
        worker_id: str | None = None,
    ) -> None:
        """`text_fingerprint` is what `fingerprint` would be without vision."""
        self.id = worker_id or secrets.token_hex(8)
        self.shard = shard or Shards(redis_url, cell).home
        self.lease = lease
        self.queued = threading.Event()  # There may be a job to take.
        self.prepared = threading.Event()  # There may be a job to claim.
        self.drain_asked = threading.Event()  # By an operator.
        self.jobs_wait = False  # The last claim left some behind, or got no reply.
        self.draining = False  # Then it claims only what no other worker can run.
        self.visiting = False  # It belongs to another shard.
        self.tiers = TierOffer()
        self._names = names
        self._model = escape(names[0])
        self.pool = _pool_id(names[0], fingerprint)
        self._text_pool = _pool_id(names[0], text_fingerprint or fingerprint)
        self._has_vision = has_vision
        self._adapters = adapters
        self._task = task
        self._max_model_len = self.largest_context = max_model_len
        self._created = int(time.time())
        self._keys = self.shard.keys
        self._client = self.shard.connect()
        self._scripts = Scripts(self._client, self._keys)
        self._commit_script = PipelinedScript(
            self._client.connection_pool, self._scripts.source("commit"), self._keys.prefix
        )
        self._committer = Committer(self._model, self.id)
        self._unsettled: Commit | None = None
        self._held: set[Claim] = set()
        self._away = False
        self._given_up = threading.Event()

    def announce(self, implementation: str = "native", *, batched: bool = True) -> None:
        facts = self._names[0], self._created, self.largest_context, implementation, batched
        cards = [ModelCard(name, *facts, self._task) for name in self._names]
        adapted = (replace(cards[0], name=x.name, adapter=x) for x in self._adapters().served)
        with contextlib.suppress(redis.RedisError):
            self._scripts.run("announce", CARD_LIFETIME, *encode_cards(cards))
            self._scripts.run("adapters", self._model, self._names[0], *encode_cards(adapted))

    def listen(self) -> None:
        """Set the three events on signals, until `give_up`. Poll too: a signal can get lost."""
        keys, wake = self._keys, self._keys.wake(self.id).encode()
        # Only while release 63162d4 runs does anything wake all workers at once.
        signals = {(keys.queue(name).encode(), b""): self.queued for name in self._names}
        signals[keys.ready(self.pool).encode(), b""] = self.prepared
        signals |= {(wake, b"queued"): self.queued, (wake, b"prepared"): self.prepared}
        drain = keys.drain(self.id).encode()
        channels = {drain, *(channel for channel, _ in signals)}
        while not self._given_up.is_set():
            with contextlib.suppress(redis.RedisError):
                for channel, message in subscribe(self._client, channels, _SILENCE):
                    if self._given_up.is_set():
                        return
                    if message is None:  # A new subscription stands for the signals it missed.
                        self.queued.set()
                        self.prepared.set()
                    elif channel == drain:
                        self.drain_asked.set()
                    elif signal := signals.get((channel, message)):
                        signal.set()
            self._given_up.wait(RETRY)

    def take(self, pass_over: Collection[str] = ()) -> tuple[Claim, bytes] | None:
        """A job to prepare, of any owner but these, and its stored form.

        Unless `pass_on` then takes it back, `offer` it or `commit` its last record.
        """
        token = secrets.token_hex(8)
        terms = self._offer(), token, self._lease_ms, *pass_over
        while (taken := self._run("take", *terms)) == _RUN_AGAIN or self._leaves(taken, token):
            pass
        if not taken:
            return None
        job_id, owner, batch, trace, largest_context, stored, images = taken
        claim = Claim(
            job_id.decode(), token, b"", False, images, batch.decode(), trace, owner.decode()
        )
        claim.largest_context = largest_context
        self._hold(claim)
        return claim, stored

    def _leaves(self, taken: Any, token: str) -> bool:
        """Hands a job straight back if only other workers have its adapter, and notes that need."""
        if not taken:
            return False
        job_id, *_, stored, _ = taken
        adapter = adapter_of(stored)
        if adapter is None or any(own.name == adapter.name for own in self._adapters().served):
            return False
        return bool(self._run("leave", job_id, token, adapter.name))

    def pass_on(self, claim: Claim, first: Event) -> bool:
        """Hand a job back unprepared, if its first event shows that another worker should have it.

        That is one with a larger context, or any that will still be there to run it.
        """
        largest = claim.largest_context
        if largest > self._max_model_len and _outgrows_context(first, largest):
            self.release([claim], context=self._max_model_len + 1)
        elif self.draining and isinstance(first, Accepted):
            self.release([claim])
        else:
            return False
        return True

    def offer(self, claim: Claim, job: Accepted) -> None:
        """Log that a job is accepted, and let any worker of this pool claim it."""
        claim.add([job])
        self._held.discard(claim)  # Or a heartbeat could find it offered, and take that for a loss.
        self._run_with_retries(
            "offer",
            *(claim.job_id, claim.token, bytes(claim.log), self.pool, int(job.priority)),
            *(*Demand.of(job), prefix_hashes(job), PREFIX_BLOCK, _PREFIX_LIFETIME),
            job.adapter.fingerprint if job.adapter else "",
        )
        self._let_go(claim, "accepted")
        self.prepared.set()

    def claim(
        self, capacities: Sequence[FreeCapacity], occupancy: Occupancy = _EMPTY
    ) -> list[Claim]:
        """Claim prepared jobs. `capacities` has one entry per priority class, highest first."""
        token = secrets.token_hex(8)
        terms = self._offer(), token, self._lease_ms, _PREFIX_LIFETIME, PROBATION
        room = map(msgspec.json.encode, (capacities, occupancy))
        claimed, left = self._run("claim", *terms, *room) or ((), True)
        self.jobs_wait = bool(left)
        claims = [
            Claim(
                id_.decode(), token, log, bool(alone), images, batch.decode(), trace, owner.decode()
            )
            for id_, log, alone, images, batch, trace, owner in claimed
        ]
        for claim in claims:
            self._hold(claim)
        return claims

    def commit(self, claims: Sequence[Claim]) -> None:
        """Store and publish what was added to each claim, or mark it lost."""
        while claims:
            commit = self._committer.prepare(claims)
            claims = self._unwritten(commit, self._run_with_retries("commit", *commit.arguments))

    def start_commit(self, claims: Sequence[Claim]) -> None:
        """Like `commit`, but leaves the reply for `settle`. One thread calls both, in turn."""
        if claims:
            self._unsettled = self._committer.prepare(claims)
            self._commit_script.send(self._unsettled.arguments)

    def is_committing(self) -> bool:
        """Whether `settle` would have to wait for Redis's reply."""
        return bool(self._unsettled) and self._commit_script.is_running()

    def settle(self) -> bool:
        """Finish the commit that is under way, or return false. One with no reply is repeated."""
        commit, self._unsettled = self._unsettled, None
        if commit:
            reply = self._commit_script.receive()
            self.commit(commit.claims if reply is None else self._unwritten(commit, reply))
        return bool(commit)

    def release(self, claims: Iterable[Claim], *, context: int | None = None) -> None:
        """Hand jobs over at once, to workers with at least this `context`.

        Should Redis be away, they move when their leases end.
        """
        claims = list(claims)
        for claim in claims:
            self._let_go(claim, "handed_over")
        self._run("release", context or "", *_fences(claims))

    def refuse(self, claim: Claim, failure: Failed) -> None:
        """Leave a job to the workers that have yet to try it, or end it if there are none."""
        self._let_go(claim, "handed_over")
        self._run("refuse", self._offer(), claim.job_id, claim.token, final_record(failure))

    def is_needed(self) -> bool | None:
        """Whether the model has other workers, and a job that none but this one can finish."""
        reply = self._run("needed", self._offer())
        return None if reply is None else bool(reply)

    def heartbeat(
        self,
        slots: int,
        report: WorkerReport | None = None,
        counters: Mapping[str, int] = {},
        *,
        alive: bool = True,
    ) -> bool:
        """Renew every lease, or end them all if not `alive`. Returns whether Redis answered.

        New jobs are steered to workers in proportion to `slots`. `counters` are stored as further
        fields of the report.
        """
        claims = list(self._held)
        lease = self._lease_ms if alive else 0
        about = msgspec.json.encode(report and {**msgspec.structs.asdict(report), **counters})
        reply = self._run("heartbeat", self._offer(), lease, slots, about, *_fences(claims))
        if reply is None:
            return False
        largest, held, is_sweep_due = reply
        self.largest_context = largest or self._max_model_len
        for claim, still in zip(claims, held, strict=True):
            if not still and claim in self._held:
                claim.lost = True
                self._let_go(claim)
        if is_sweep_due:
            self._run("sweep", *SWEEP_ARGUMENTS)
        return True

    def count(self, counters: Mapping[str, int]) -> None:
        """Bring the model's totals up to date with what this worker has counted since its start."""
        pairs = (part for pair in counters.items() if pair[1] for part in pair)
        self._run("count", self._model, self.id, *pairs)

    def give_up(self) -> None:
        """Stop listening, and stop waiting for a Redis that is away."""
        self._given_up.set()

    @property
    def _lease_ms(self) -> int:
        return milliseconds(self.lease)

    def _offer(self) -> bytes:
        return msgspec.json.encode(self._terms())

    def _terms(self) -> dict[str, object]:
        """What this worker can run. lua/placement.lua compares it with what a job needs."""
        served, in_memory = self._adapters()
        adapters = [*in_memory, *(key for x in served for key in (x.name, x.fingerprint))]
        offer: dict[str, object] = {
            "worker": self.id,
            "queues": [escape(name) for name in self._names],
            "pool": self.pool,
            "text_pool": self._text_pool,
            "format": FORMAT,
            "context": self._max_model_len,
            "vision": self._has_vision,
            "adapters": dict.fromkeys(adapters, True),
            "draining": self.draining,
        }
        if (tiers := self.tiers).host_size or tiers.folder:
            offer["tiers"] = tiers._asdict()
        if self.visiting:
            offer["visiting"] = True
        return offer

    def _hold(self, claim: Claim) -> None:
        claim.trace.start(claim.job_id, self._names[0])
        claim.shard = self.shard.name
        self._held.add(claim)

    def _let_go(self, claim: Claim, how: str = "") -> None:
        self._held.discard(claim)
        claim.trace.end(claim.usage, how)

    def _unwritten(self, commit: Commit, reply: Any) -> list[Claim]:
        """Take a commit's reply, if it has one. Returns the claims to commit again."""
        again = commit.apply(reply)
        for claim in commit.claims:
            if claim.is_over:
                self._let_go(claim)
        return again

    def _run_with_retries(self, name: str, *arguments: object) -> Any:
        while (reply := self._run(name, *arguments)) is None and not self._given_up.wait(RETRY):
            pass
        return reply

    def _run(self, name: str, *arguments: Any) -> Any:
        try:
            reply = self._scripts.run(name, *arguments)
        except redis.RedisError as error:
            if isinstance(error, redis.ReadOnlyError):  # The address may lead to a new master.
                self._client.connection_pool.disconnect(inuse_connections=False)
            if not self._away:
                log.warning("Redis is away", shard=self.shard.name, script=name, cause=repr(error))
            self._away = True
            return None
        if self._away:
            self._away = False
            log.info("Redis is back", shard=self.shard.name)
        return reply


def _outgrows_context(first: Event, largest: int) -> bool:
    if isinstance(first, Accepted):
        own, prompt = first.max_model_len, max(map(len, first.prompts))
        if first.pooling:
            return prompt == own  # It may have been cut to fit.
        if (wanted := first.stopping.max_tokens) is not None:
            return prompt + wanted > own
        # Like workers differ a little in context, and their largest cannot run every job.
        return 2 * (own - prompt) <= largest - prompt
    return isinstance(first, Failed) and first.code == "context_length_exceeded"


def _fences(claims: Sequence[Claim]) -> list[str]:
    return [part for claim in claims for part in (claim.job_id, claim.token)]


def _pool_id(model: str, fingerprint: str) -> str:
    """Workers in one pool can continue each other's logs."""
    return hashlib.sha256(repr((model, fingerprint, TEXT_FORMAT)).encode()).hexdigest()[:16]
