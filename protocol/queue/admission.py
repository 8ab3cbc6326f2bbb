"""Admission: the terms on which lua/submit.lua queues a job, and what its reply means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.jobs import Embed, Generate, Job, Score
from tailrace.protocol.tenants import Tenant

_BYTES_PER_TOKEN = 4
_SPARE_JOBS, _SPARE_BYTES = 2000, 2**28  # More than gateways add between two summaries.
REFUSALS = {
    "queue_full": "The model's queue is full.",
    "redis_full": "Redis is out of memory.",
    "storage": (
        "This API key holds as much of Redis's memory as it may; "
        "delete stored responses or files, or let its requests finish."
    ),
    "concurrency": "This API key has too many open requests.",
    "rate": "This API key has sent too many requests in the last minute.",
    "token_rate": "This API key has used too many tokens in the last minute.",
}


@dataclass(frozen=True, kw_only=True)
class AdmissionLimits:
    """What all gateways admit, together. A key's limits are off at 0."""

    queue_jobs: int = 10_000  # Unfinished, per model.
    queue_bytes: int = 2**30
    key_concurrency: int = 0  # This and the next are for keys that have no limit of their own.
    key_rate: int = 0  # Requests a minute.

    def restrict(self, tenant: Tenant) -> bool:
        """Whether a key has a limit on its rates or its concurrency."""
        own = tenant.limits
        rates = own.requests_per_minute, own.tokens_per_minute, self.key_rate
        return any((*rates, own.concurrency, self.key_concurrency))

    def are_near(self, jobs: int, size: int) -> bool:
        """Whether a queue that was last heard to hold this much may be full by now."""
        return jobs + _SPARE_JOBS >= self.queue_jobs or size + _SPARE_BYTES >= self.queue_bytes

    def terms(self, tenant: Tenant, job: Job, body: bytes) -> tuple[str | int, ...]:
        """The limits among the arguments of lua/submit.lua. `body` is the job as it is stored."""
        own = tenant.limits
        return (
            *(self.queue_jobs, self.queue_bytes, own.concurrency or self.key_concurrency),
            *(own.requests_per_minute or self.key_rate, own.tokens_per_minute),
            *(_likely_tokens(job, body), own.storage, tenant.name),
        )


def _likely_tokens(job: Job, body: bytes) -> int:
    """What a job takes from its key's tokens at once. Its true count then replaces this."""
    match job.task:
        case Generate(prompts, n, stopping=stopping):
            return len(body) // _BYTES_PER_TOKEN + len(prompts) * n * (stopping.max_tokens or 0)
        case Score((query,), documents):  # The model reads it again with each document.
            return (len(body) + len(query) * (len(documents) - 1)) // _BYTES_PER_TOKEN
        case Embed() | Score():
            return len(body) // _BYTES_PER_TOKEN
    return 0


class Allowance(NamedTuple):
    """What is left of one of a key's limits for a minute."""

    limit: int
    remaining: int
    reset: int  # Milliseconds until all of it is back.


@dataclass(frozen=True)
class Admission:
    """What Redis made of a submitted job."""

    outcome: str  # "queued", "exists", "differs", or one of `REFUSALS`.
    wait: int  # Milliseconds after which a job that was refused may be admitted.
    requests: Allowance
    tokens: Allowance

    @classmethod
    def from_reply(cls, reply: Sequence[Any]) -> Admission:
        outcome, wait, requests, tokens = reply
        return cls(outcome.decode(), wait, Allowance(*requests), Allowance(*tokens))

    @property
    def is_new(self) -> bool:
        return self.outcome == "queued"

    @property
    def headers(self) -> dict[str, str]:
        """The `x-ratelimit-*` headers of the limits that the key has, for a refusal too."""
        headers = {}
        for unit, allowance in (("requests", self.requests), ("tokens", self.tokens)):
            if allowance.limit:
                headers[f"x-ratelimit-limit-{unit}"] = str(allowance.limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(allowance.remaining)
                headers[f"x-ratelimit-reset-{unit}"] = f"{allowance.reset / 1000:g}s"
        return headers

    def check(self) -> None:
        """Raise `RequestError` unless the job is in the queue, or has been."""
        if self.outcome == "differs":
            raise RequestError(
                "This idempotency key was first used for a different request.",
                code="idempotency_key_reused",
                status=422,
            )
        if self.outcome in REFUSALS:
            raise refusal(self.outcome, self.wait)


def refusal(code: str, wait: int = 1000) -> TooManyRequests:
    return TooManyRequests(REFUSALS[code], code, math.ceil(wait / 1000))
