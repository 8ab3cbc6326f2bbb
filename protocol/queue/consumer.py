"""The worker's end of the queue. Its methods may be called from several threads."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import redis
import structlog
from redis.client import PubSub

from tailrace.protocol import catalog, scripts
from tailrace.protocol.catalog import ModelCard
from tailrace.protocol.claims import PREFIX_BLOCK, Capacity, Claim, Demand, prefix_hashes
from tailrace.protocol.connection import connect
from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import FORMAT, TEXT_FORMAT
from tailrace.protocol.keys import Keys, escape
from tailrace.protocol.line import _PipelinedScript
from tailrace.protocol.scripts import milliseconds

_RETRY = 0.1
_PREFIX_LIFETIME = milliseconds(600)

log = structlog.get_logger()


class Consumer:
    """While Redis is away, calls that write a log wait for it, and the others find nothing."""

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
    ) -> None:
        self.id = secrets.token_hex(8)
        self.lease = lease
        self.queued = threading.Event()  # There may be a job to take.
        self.prepared = threading.Event()  # There may be a job to claim.
        self.drain_asked = threading.Event()  # By an operator.
        self.jobs_wait = False  # The last claim left some behind, or got no reply.
        self._names = names
        self._model = escape(names[0])
        # Workers in one pool can continue each other's logs.
        pool = repr((names[0], fingerprint, TEXT_FORMAT))
        self._pool = hashlib.sha256(pool.encode()).hexdigest()[:16]
        self._has_vision = has_vision
        self._max_model_len = max_model_len
        self._created = int(time.time())
        self._keys = Keys(cell)
        self._client = connect(redis_url)
        self._script = functools.cache(lambda n: self._client.register_script(scripts.source(n)))
        self._line = _PipelinedScript(
            self._client.connection_pool, scripts.source("commit"), self._keys.prefix
        )
        self._unsettled: Sequence[Claim] = ()
        self._held: set[Claim] = set()
        self._away = False
        self._given_up = threading.Event()

    def announce(self, implementation: str = "native") -> None:
        cards = [
            ModelCard(name, self._names[0], self._created, self._max_model_len, implementation)
            for name in self._names
        ]
        with contextlib.suppress(redis.RedisError):
            catalog.announce(self._client, self._keys, cards)

    def listen(self) -> None:
        """Set the three events on news, until `give_up`. Poll too: news can get lost."""
        signals = {self._keys.queue(name).encode(): self.queued for name in self._names}
        signals[self._keys.ready(self._pool).encode()] = self.prepared
        signals[self._keys.drain(self.id).encode()] = self.drain_asked
        pool = self._client.connection_pool
        while not self._given_up.is_set():
            with contextlib.suppress(redis.RedisError), PubSub(pool) as channel:
                channel.subscribe(*signals)  # type: ignore[no-untyped-call]
                # A dead link raises nothing, so a long silence ends in a new subscription.
                while not self._given_up.is_set() and (message := channel.get_message(timeout=30)):
                    signal = signals[message["channel"]]
                    # A new subscription stands for the news that was missed, but is no order.
                    if message["type"] == "message" or signal is not self.drain_asked:
                        signal.set()
            self._given_up.wait(_RETRY)

    def take(self) -> tuple[Claim, bytes] | None:
        """A job to prepare, and its stored form. Then `offer` it, or `commit` its last record."""
        token = secrets.token_hex(8)
        queues = (escape(name) for name in self._names)
        terms = self.id, token, self._lease_ms, FORMAT, +self._has_vision
        if not (taken := self._try("take", *terms, *queues)):
            return None
        job_id, batch, stored, image_data = taken
        claim = Claim(job_id.decode(), token, image_data=image_data, batch=batch.decode())
        self._held.add(claim)
        return claim, stored

    def offer(self, claim: Claim, job: Accepted) -> None:
        """Log that a job is accepted, and let any worker of this pool claim it."""
        claim.add([job])
        self._insist(
            "offer",
            *(claim.job_id, claim.token, bytes(claim.log), self._pool, int(job.priority)),
            *(*Demand.of(job), prefix_hashes(job), PREFIX_BLOCK, _PREFIX_LIFETIME),
        )
        self._held.discard(claim)
        self.prepared.set()

    def claim(self, rooms: Sequence[Capacity]) -> list[Claim]:
        """Claim prepared jobs. `rooms` has one entry per priority class, highest first."""
        token = secrets.token_hex(8)
        arguments = [self.id, token, self._lease_ms, self._pool, _PREFIX_LIFETIME]
        arguments += [self._max_model_len, scripts.PROBATION, FORMAT]
        for slots, tokens, overdue in rooms:
            arguments += [slots, tokens, -1 if overdue is None else milliseconds(overdue)]
        claimed, left = self._try("claim", *arguments) or ((), True)
        self.jobs_wait = bool(left)
        claims = [
            Claim(job_id.decode(), token, records, bool(suspect), image_data, batch.decode())
            for job_id, records, suspect, image_data, batch in claimed
        ]
        self._held.update(claims)
        return claims

    def commit(self, claims: Sequence[Claim]) -> None:
        """Store and publish what was added to each claim, or mark it lost."""
        while claims:
            lengths = self._insist("commit", *self._additions(claims)) or [-1] * len(claims)
            claims = self._unwritten(claims, lengths)

    def start_commit(self, claims: Sequence[Claim]) -> None:
        """Like `commit`, but leaves the reply for `settle`. One thread calls both, in turn."""
        if claims:
            self._line.send(self._additions(claims))
            self._unsettled = claims

    def settle(self) -> None:
        """Finish the commit that is under way, if any. One that got no reply is repeated."""
        claims, self._unsettled = self._unsettled, ()
        if claims:
            lengths = self._line.receive()
            self.commit(claims if lengths is None else self._unwritten(claims, lengths))

    def release(self, claims: Iterable[Claim], *, for_good: bool = False) -> None:
        """Hand jobs over at once. Should Redis be away, they move when their leases end."""
        claims = list(claims)
        self._held.difference_update(claims)
        self._try("release", self.id if for_good else "", *_fences(claims))

    def heartbeat(self, slots: int, report: object = None, *, alive: bool = True) -> bool:
        """Renew every lease, or end them all if not `alive`. Returns whether Redis answered.

        New jobs are steered to workers in proportion to `slots`.
        """
        claims = list(self._held)
        lease = self._lease_ms if alive else 0
        about = msgspec.json.encode(report)
        held = self._try("heartbeat", self.id, lease, self._pool, slots, about, *_fences(claims))
        if held is None:
            return False
        for claim, still in zip(claims, held, strict=True):
            if not still:
                claim.lost = True
                self._held.discard(claim)
        self._try("sweep", *scripts.SWEEP_ARGUMENTS)
        return True

    def count(self, counters: Mapping[str, int]) -> None:
        """Bring the model's totals up to date with what this worker has counted since its start."""
        pairs = (part for pair in counters.items() if pair[1] for part in pair)
        self._try("count", self._model, self.id, *pairs)

    def give_up(self) -> None:
        """Stop listening, and stop waiting for a Redis that is away."""
        self._given_up.set()

    @property
    def _lease_ms(self) -> int:
        return milliseconds(self.lease)

    def _additions(self, claims: Sequence[Claim]) -> list[object]:
        arguments: list[object] = [self._model]
        for claim in claims:
            fresh = bytes(claim.log[claim.committed :])
            arguments += (claim.job_id, claim.token, claim.committed, fresh)
            arguments += (claim.uncounted, claim.account.outcome)
        return arguments

    def _unwritten(self, claims: Sequence[Claim], lengths: list[int]) -> list[Claim]:
        """Take a commit's reply. Returns the claims whose logs Redis still lacks a part of."""
        unwritten = []
        for claim, length in zip(claims, lengths, strict=True):
            if 0 <= length <= len(claim.log):
                claim.confirm(length)
            else:
                claim.lost = True
            if claim.lost or (claim.complete and length == len(claim.log)):
                self._held.discard(claim)
            elif length < len(claim.log):  # It has lost its end in a restart or a failover.
                unwritten.append(claim)
        return unwritten

    def _insist(self, name: str, *arguments: object) -> Any:
        while (reply := self._try(name, *arguments)) is None and not self._given_up.wait(_RETRY):
            pass
        return reply

    def _try(self, name: str, *arguments: Any) -> Any:
        try:
            reply = self._script(name)([self._keys.prefix], arguments)
        except redis.RedisError as error:
            if isinstance(error, redis.ReadOnlyError):  # The address may lead to a new master.
                self._client.connection_pool.disconnect(inuse_connections=False)
            if not self._away:
                log.warning("Redis is away", script=name, cause=repr(error))
            self._away = True
            return None
        if self._away:
            self._away = False
            log.info("Redis is back")
        return reply


def _fences(claims: Sequence[Claim]) -> list[str]:
    return [part for claim in claims for part in (claim.job_id, claim.token)]
