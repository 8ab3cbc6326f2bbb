"""The kind of state that has a fixed size, as that of recurrent layers does."""

from __future__ import annotations

from collections.abc import Container

from tailrace.kernels.state import NOWHERE
from tailrace.worker.engine.kinds import UNLIMITED, CacheGroup, pages_for
from tailrace.worker.engine.pool import BlockPool
from tailrace.worker.engine.sequence import Sequence

SLOTS_PER_SEQUENCE = 2


class RecurrentSlots(CacheGroup):
    """A sequence holds a snapshot of the last boundary that a step ended on, and a working slot.

    A step that ends on a boundary turns the working slot into the snapshot. The next one reads
    that and writes a new slot, so nothing is copied. The steps in between work in place.
    """

    def __init__(self, size: int, page_size: int, landmarks: Container[bytes]) -> None:
        super().__init__(BlockPool(size, thrifty=True), page_size)
        self._landmarks = landmarks
        # So a running sequence never lacks a slot, and a fifth are left to the cache.
        self.max_sequences = max(1, size * 4 // 5 // SLOTS_PER_SEQUENCE)

    def needed(self, boundary: int) -> range:
        return range(max(0, boundary - 1), boundary)

    def quota(self, sequence: Sequence) -> int:
        return 1 + (sequence.snapshot != NOWHERE)

    def held(self, sequence: Sequence) -> int:
        return (sequence.snapshot != NOWHERE) + (sequence.target != NOWHERE)

    def restore(self, sequence: Sequence, units: list[int]) -> None:
        sequence.source = sequence.snapshot = units[0] if units else NOWHERE

    def grow(self, sequence: Sequence) -> None:
        if sequence.target == NOWHERE:
            sequence.target = self.pool.allocate()

    def reach(self, sequence: Sequence, end: int) -> int:
        """The state exists only where a step ends, so one must end at each place worth keeping."""
        size = self.page_size
        last = (len(sequence.tokens) - 1) // size
        for boundary in range(sequence.computed // size + 1, pages_for(end, size)):
            if boundary == last or sequence.page_hash(boundary - 1, size) in self._landmarks:
                return boundary * size
        return end

    def spare(self, sequence: Sequence) -> int:
        """A draft stops at the next boundary, so that every boundary still gets its snapshot."""
        if sequence.source == sequence.target and not self.free:
            return 0
        return -len(sequence.tokens) % self.page_size

    def lend(self, sequence: Sequence, end: int) -> None:
        if sequence.source == sequence.target:
            sequence.target = self.pool.allocate()

    def settle(self, sequence: Sequence, end: int, kept: int) -> int:
        """One wrong token spoils the whole target. The next step then reads the source again."""
        source, target = sequence.source, sequence.target
        if source not in (sequence.snapshot, target):
            sequence.target, spent = (target, source) if kept == end else (source, target)
            self.pool.release([spent])
        return kept if kept == end else sequence.computed

    def advance(self, sequence: Sequence, filled: range) -> None:
        sequence.source = sequence.target
        if sequence.computed % self.page_size == 0:
            name = sequence.page_hash(filled[-1], self.page_size)
            snapshot = self.pool.remember(sequence.target, name)
            sequence.source = sequence.target = NOWHERE
            self.release(sequence)
            self.restore(sequence, [snapshot])

    def release(self, sequence: Sequence) -> None:
        self.pool.release({sequence.snapshot, sequence.source, sequence.target} - {NOWHERE})
        sequence.snapshot = sequence.source = sequence.target = NOWHERE

    def room(self, units: int, sequences: int) -> int:
        return UNLIMITED
