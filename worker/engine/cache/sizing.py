"""Divides the KV cache's bytes among a model's kinds of state."""

from __future__ import annotations

import bisect
from dataclasses import dataclass

from tailrace.worker.engine.cache.groups import SLOTS_PER_SEQUENCE, pages_for, pages_in_reach
from tailrace.worker.engine.scheduler import StepBudget
from tailrace.worker.models.interface import Capacity, Footprint

_FEWEST_CONVERSATIONS = 16  # To leave cache for, however few sequences may run at once.


@dataclass(frozen=True)
class CacheSizing:
    footprint: Footprint
    page_size: int

    def least(self, length: int) -> Capacity:
        """What one sequence of this length needs."""
        sizes, pages = self.footprint, pages_for(length, self.page_size)
        return Capacity(
            pages if sizes.page else 0,
            min(pages, pages_in_reach(sizes.window, self.page_size)) if sizes.window_page else 0,
            SLOTS_PER_SEQUENCE if sizes.slot else 0,
        )

    def bytes_of(self, capacity: Capacity) -> int:
        return (
            capacity.pages * self.footprint.page
            + capacity.window_pages * self.footprint.window_page
            + capacity.slots * self.footprint.slot
        )

    def longest(self, size: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can hold in `size` bytes."""
        lengths = range(1, limit + 1)
        return bisect.bisect(lengths, size, key=lambda length: self.bytes_of(self.least(length)))

    def share_of(self, other: Footprint, size: int, length: int) -> int:
        """The bytes of `size` that let another model hold as many sequences of `length`."""
        ours, theirs = (
            s.bytes_of(s.least(length)) for s in (self, CacheSizing(other, self.page_size))
        )
        return size * theirs // (ours + theirs)

    def divide(self, size: int, length: int, budget: StepBudget) -> Capacity:
        """One sequence of `length` must fit.

        Slots and window pages get what a full batch holds, and as much again for the cache. But
        slots take at most half of the bytes, and window pages do not outnumber full ones.
        """
        sizes, least = self.footprint, self.least(length)
        holders = 2 * max(budget.sequences, _FEWEST_CONVERSATIONS)
        pages, window_pages, slots = least.pages, least.window_pages, least.slots

        def spare() -> int:
            return size - self.bytes_of(Capacity(pages, window_pages, slots))

        if sizes.slot:
            share = size // 2 if sizes.page or sizes.window_page else size
            wanted = min(holders * SLOTS_PER_SEQUENCE, share // sizes.slot)
            slots += max(0, min(wanted - slots, spare() // sizes.slot))
        if sizes.window_page:
            wanted = (size - slots * sizes.slot) // (sizes.page + sizes.window_page)
            if sizes.page:
                borrowed = pages_for(budget.tokens, self.page_size)
                wanted = min(wanted, holders * least.window_pages + borrowed)
            window_pages += max(0, min(wanted - window_pages, spare() // sizes.window_page))
        if sizes.page:
            pages += spare() // sizes.page
        return Capacity(pages, window_pages, slots)
