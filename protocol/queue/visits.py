"""When a worker of a cluster visits a shard other than its own, and how often it looks for one."""

from __future__ import annotations

from tailrace.protocol.queue.summary import Offer, Summary

LOOKS = 50
"""How many times a second the workers that share the looking look at a shard, all together."""

_OVERLOAD = 2  # A shard calls for help if its workers each have so many times a visitor's jobs,
_MARGIN = 2  # and so many more.


def is_wanted(there: Summary, own: Offer, jobs: int, *, is_visiting: bool) -> bool:
    """Whether a shard has work for a worker that has so many `jobs` of other shards.

    A newcomer counts the visitors that are there already. A visitor counts none, or its own help
    would send it away.
    """
    unmet = [need for need in there.needs if not need.met and own.meets(need)]
    if own.draining:
        return any(need.pool for need in unmet)  # It prepares nothing.
    if unmet:
        return True
    workers = there.resident_workers if is_visiting else there.workers
    if not workers:  # The jobs of a worker that has died are not waiting yet.
        return there.jobs > 0
    if jobs >= own.slots:
        return False
    slots = there.resident_slots if is_visiting else there.slots
    is_full = there.waiting > 0 and there.jobs > slots
    return there.lines > 0 or is_full or there.jobs > workers * (_OVERLOAD * jobs + _MARGIN)


def look_interval(here: Summary, own: Offer, shards: int) -> float:
    """Seconds between a worker's looks at other shards, given the summary of its own.

    Like workers share the looking, so one that has no like looks at every beat. Those with the
    largest context share it only with each other, since no smaller one can stand in for them.
    """
    like = [x for x in here.offers if not x.visiting and _abilities(x) == _abilities(own)]
    if any(offer.context > own.context for offer in like):
        sharers = sum(offer.workers for offer in like)
    else:
        sharers = sum(offer.largest_workers for offer in like if offer.context == own.context)
    return sharers * shards / LOOKS


def _abilities(offer: Offer) -> tuple[object, ...]:
    return offer.pool, offer.format, offer.vision, offer.adapters, offer.draining
