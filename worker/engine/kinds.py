"""What each kind of state does to be allocated, cached and restored.

Boundary `b` lies after a sequence's first `b` pages. A cached unit goes by the hash of a page: its
own, or for a snapshot that of the page before it.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod

from tailrace.worker.engine.pool import BlockPool
from tailrace.worker.engine.sequence import Sequence

UNLIMITED = sys.maxsize


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def pages_in_reach(window: int, page_size: int) -> int:
    """The most pages that the tokens of one page attend to, that page included."""
    return pages_for(window - 1, page_size) + 1


class CacheGroup(ABC):
    max_sequences = UNLIMITED

    def __init__(self, pool: BlockPool, page_size: int) -> None:
        self.pool = pool
        self.page_size = page_size

    @abstractmethod
    def needed(self, boundary: int) -> range:
        """The pages under whose hashes lies what a sequence needs to start at a boundary."""

    @abstractmethod
    def quota(self, sequence: Sequence) -> int:
        """How many units a sequence must hold to compute its next token."""

    @abstractmethod
    def held(self, sequence: Sequence) -> int: ...

    @abstractmethod
    def restore(self, sequence: Sequence, units: list[int]) -> None:
        """Give a sequence the units that it needs to start at `computed`."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> None:
        """Allocate up to the quota."""

    @abstractmethod
    def advance(self, sequence: Sequence, filled: range) -> None:
        """A step has moved `computed` on, and completed these pages."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @property
    def free(self) -> int:
        return self.pool.available

    def begin_step(self) -> None:  # noqa: B027
        pass

    def reach(self, sequence: Sequence, end: int) -> int:
        """How far this step may take a sequence, up to `end`. Allocates nothing."""
        return end

    def extend(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Allocate what this step needs beyond the quota."""

    def spare(self, sequence: Sequence) -> int:
        """How many drafted tokens may follow the known ones in this step, in free units."""
        return 0

    def lend(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Allocate what a draft up to `end` needs, and what undoing it does."""

    def settle(self, sequence: Sequence, end: int, kept: int) -> int:
        """A step has run up to `end`, on tokens that were right up to `kept`.

        Frees what only the others needed, and returns the position whose state is at hand.
        """
        return kept

    def room(self, units: int, sequences: int) -> int:
        """How many tokens surely fit in these units, in up to so many new sequences."""
        return units * self.page_size

    def names(self, sequence: Sequence, boundary: int) -> list[bytes]:
        return sequence.page_hashes(self.needed(boundary), self.page_size)

    def can_restore(self, sequence: Sequence, boundary: int) -> bool:
        names = self.names(sequence, boundary)
        return self.pool.count_leading(names) == len(names)

    def keep(self, sequence: Sequence, boundary: int) -> None:
        """Prefer what restores this boundary to what a sequence merely passed."""
        for name in self.names(sequence, boundary):
            self.pool.keep(name)
