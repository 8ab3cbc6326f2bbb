"""One model in one shard, in brief: its load, what its workers offer, and what its jobs need."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import msgspec


class Need(NamedTuple):
    """What some waiting jobs require of a worker."""

    pool: str  # Empty until they are prepared.
    format: int
    images: bool
    context: int
    adapter: str  # A name or a fingerprint, if any.
    batch: bool
    met: bool  # By a worker that neither drains nor visits.
    jobs: int


class Offer(msgspec.Struct, frozen=True):
    """What the workers of one kind can run."""

    pool: str
    text_pool: str
    format: int
    vision: bool
    adapters: dict[str, bool]  # By name and by fingerprint.
    draining: bool
    visiting: bool
    slots: int  # Of them all.
    context: int = 0  # The largest.
    workers: int = 1
    largest_workers: int = 1  # Those of them that have that context.

    def meets(self, need: Need) -> bool:
        """The rule of lua/placement.lua."""
        return (
            need.pool in ("", self.pool)
            and self.format >= need.format
            and self.context >= need.context
            and (self.vision or not need.images)
            and (not need.adapter or need.adapter in self.adapters)
        )


class Summary(NamedTuple):
    """A model in a shard. Reading it costs no more for more workers, or for more jobs."""

    jobs: int  # All that are unfinished.
    online: int  # Those of them that are no batch's lines.
    bytes: int  # Of all, as admission counts them.
    waiting: int  # Online jobs that no worker has begun.
    lines: int  # The same of the batch class.
    offers: list[Offer]
    needs: list[Need]  # Without the jobs that are being kept for a worker that meets theirs.

    @property
    def workers(self) -> int:
        """Those that take new jobs."""
        return sum(offer.workers for offer in self.offers if offer.slots)

    @property
    def slots(self) -> int:
        return sum(offer.slots for offer in self.offers)

    @property
    def resident_workers(self) -> int:
        return sum(offer.workers for offer in self.offers if offer.slots and not offer.visiting)

    @property
    def resident_slots(self) -> int:
        return sum(offer.slots for offer in self.offers if not offer.visiting)


def summaries(reply: Any) -> list[Summary]:
    """Read the reply of lua/summary.lua, whose arguments are the models' escaped names."""
    return [
        Summary._make([*counts, [_offer(*row) for row in offers], _needs(lanes)])
        for *counts, offers, lanes in reply
    ]


def _offer(kind: bytes, context: int, workers: int, largest: int) -> Offer:
    one = msgspec.json.decode(kind, type=Offer)
    return msgspec.structs.replace(
        one, slots=workers * one.slots, context=context, workers=workers, largest_workers=largest
    )


def _needs(lanes: list[Any]) -> list[Need]:
    jobs: Counter[Need] = Counter()
    for pool, version, images, context, adapter, batch, met, size in lanes:
        terms = pool.decode(), version, bool(images), context, adapter.decode()
        jobs[Need(*terms, bool(batch), bool(met), 0)] += size
    return [need._replace(jobs=count) for need, count in jobs.items()]
