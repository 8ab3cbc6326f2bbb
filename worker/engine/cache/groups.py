"""The kinds of state that a model can have, each in a pool of blocks.

A block is a page of keys and values, or a slot of recurrent state. Boundary `b` lies after a
sequence's first `b` pages. A cached page goes by its own hash, and a cached slot by that of the
page before its boundary.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Container

from tailrace.kernels.interface.state import NOWHERE
from tailrace.worker.engine.cache.pool import BlockPool
from tailrace.worker.engine.sequence import Sequence

UNLIMITED = sys.maxsize
SLOTS_PER_SEQUENCE = 2


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def pages_per_window(window: int, page_size: int) -> int:
    """The most pages that the tokens of one page attend to, that page included."""
    return pages_for(window - 1, page_size) + 1


class CacheGroup(ABC):
    """The layers with one kind of state, and how its blocks are allocated, cached and restored."""

    max_sequences = UNLIMITED

    def __init__(self, pool: BlockPool, page_size: int) -> None:
        self.pool = pool
        self.page_size = page_size

    @abstractmethod
    def restored_from(self, boundary: int) -> range:
        """The pages whose hashes are the keys of the blocks that restore a boundary."""

    @abstractmethod
    def required(self, sequence: Sequence) -> int:
        """How many blocks a sequence must hold to compute its next token."""

    @abstractmethod
    def held(self, sequence: Sequence) -> int: ...

    @abstractmethod
    def restore(self, sequence: Sequence, blocks: list[int]) -> None:
        """Give a sequence the blocks that it needs to start at `computed`."""

    @abstractmethod
    def grow(self, sequence: Sequence) -> None:
        """Allocate the blocks that are `required`."""

    @abstractmethod
    def advance(self, sequence: Sequence, filled: range) -> None:
        """A step has moved `computed` on, and completed these pages: at least one."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    @property
    def free(self) -> int:
        return self.pool.available

    def begin_step(self) -> None:  # noqa: B027
        pass

    def limit_step(self, sequence: Sequence, end: int) -> int:
        """How far this step may take a sequence, up to `end`. Allocates nothing."""
        return end

    def extend(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Allocate what this step needs beyond the blocks that are `required`."""

    def written(self, sequence: Sequence, pages: slice) -> list[int]:
        """The blocks that a step over these of a sequence's pages writes."""
        return []

    def draft_room(self, sequence: Sequence) -> int:
        """How many drafted tokens may follow the known ones in this step, in free blocks."""
        return 0

    def reserve_draft(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Allocate what a draft up to `end` needs, and what undoing it does."""

    def roll_back(self, sequence: Sequence, end: int, kept: int) -> int:
        """A step has run up to `end`, on tokens that were right up to `kept`.

        Frees the blocks of the wrong ones, and returns the position whose state is at hand.
        """
        return kept

    def free_tokens(self, blocks: int, sequences: int) -> int:
        """How many tokens surely fit in these blocks, in up to so many new sequences."""
        return blocks * self.page_size

    def keys(self, sequence: Sequence, boundary: int) -> list[bytes]:
        return sequence.page_hashes(self.restored_from(boundary), self.page_size)

    def can_restore(self, sequence: Sequence, boundary: int) -> bool:
        keys = self.keys(sequence, boundary)
        return self.pool.count_leading(keys) == len(keys)

    def protect(self, sequence: Sequence, boundary: int) -> None:
        """Make the blocks that restore this boundary the last to be evicted."""
        for key in self.keys(sequence, boundary):
            self.pool.protect(key)


class _SharedPages(CacheGroup):
    """Pages that a sequence lists in a table, and that are cached once they are full."""

    def _truncate(self, table: list[int], end: int) -> None:
        while len(table) > pages_for(end, self.page_size):
            self.pool.release([table.pop()])

    def _insert(self, sequence: Sequence, table: list[int], filled: range) -> None:
        for index in filled:
            key = sequence.page_hash(index, self.page_size)
            if (page := self.pool.insert(table[index], key)) != table[index]:
                table[index] = page
                sequence.renew_tables()


class FullPages(_SharedPages):
    """The pages of full attention. A sequence holds them for all of its known tokens."""

    def restored_from(self, boundary: int) -> range:
        return range(boundary)

    def required(self, sequence: Sequence) -> int:
        return pages_for(sequence.length, self.page_size)

    def held(self, sequence: Sequence) -> int:
        return len(sequence.pages)

    def restore(self, sequence: Sequence, blocks: list[int]) -> None:
        sequence.pages = blocks

    def grow(self, sequence: Sequence) -> None:
        for _ in range(len(sequence.pages), self.required(sequence)):
            sequence.pages.append(self.pool.allocate())

    def written(self, sequence: Sequence, pages: slice) -> list[int]:
        return sequence.pages[pages]

    def draft_room(self, sequence: Sequence) -> int:
        return (len(sequence.pages) + self.free) * self.page_size - sequence.length

    def reserve_draft(self, sequence: Sequence, end: int) -> None:
        for _ in range(len(sequence.pages), pages_for(end, self.page_size)):
            sequence.pages.append(self.pool.allocate())

    def roll_back(self, sequence: Sequence, end: int, kept: int) -> int:
        self._truncate(sequence.pages, kept)
        return kept

    def advance(self, sequence: Sequence, filled: range) -> None:
        self._insert(sequence, sequence.pages, filled)

    def protect(self, sequence: Sequence, boundary: int) -> None:
        """Does nothing: every page serves all the boundaries after it, so none is preferred."""

    def release(self, sequence: Sequence) -> None:
        # A page is of no use without those before it, so the last is to be evicted first.
        self.pool.release(reversed(sequence.pages))
        sequence.pages = []


class PrivatePages(CacheGroup):
    """Pages that only account for state which grows with a sequence and is never shared."""

    def __init__(self, size: int, page_size: int) -> None:
        super().__init__(BlockPool(size), page_size)
        self._pages: dict[Sequence, list[int]] = {}

    def restored_from(self, boundary: int) -> range:
        return range(0)

    def required(self, sequence: Sequence) -> int:
        return pages_for(sequence.length, self.page_size)

    def held(self, sequence: Sequence) -> int:
        return len(self._pages.get(sequence, ()))

    def restore(self, sequence: Sequence, blocks: list[int]) -> None:
        self._pages[sequence] = blocks

    def grow(self, sequence: Sequence) -> None:
        for _ in range(self.held(sequence), self.required(sequence)):
            self._pages[sequence].append(self.pool.allocate())

    def advance(self, sequence: Sequence, filled: range) -> None:
        """Does nothing: these pages are never cached."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._pages.pop(sequence))


class WindowPages(_SharedPages):
    """The pages of sliding-window attention. A sequence holds one window, and more in a step.

    While its prompt has blocks to come (see `Media`), it also holds room for one of those.
    """

    def __init__(
        self, size: int, page_size: int, window: int, step_tokens: int, longest_block: int
    ) -> None:
        super().__init__(BlockPool(size), page_size)
        self._width = pages_per_window(window, page_size)
        # Set aside, so that one sequence's prefill never costs another its place.
        spare = size - self._width - pages_for(longest_block, page_size)
        self._margin = max(0, min(pages_for(step_tokens, page_size), spare))
        self._margin_left = self._margin

    @property
    def free(self) -> int:
        return self.pool.available - self._margin_left

    def begin_step(self) -> None:
        self._margin_left = self._margin

    def restored_from(self, boundary: int) -> range:
        return range(max(0, boundary + 1 - self._width), boundary)

    def required(self, sequence: Sequence) -> int:
        most = self._width
        if sequence.media is not None and sequence.computed < sequence.prompt_length:
            most += pages_for(sequence.media.longest_block, self.page_size)
        return min(pages_for(sequence.length, self.page_size), most)

    def held(self, sequence: Sequence) -> int:
        return len(sequence.window_pages) - self._first(sequence)

    def restore(self, sequence: Sequence, blocks: list[int]) -> None:
        sequence.window_pages = [NOWHERE] * self._first(sequence) + blocks

    def grow(self, sequence: Sequence) -> None:
        for _ in range(self.held(sequence), self.required(sequence)):
            sequence.window_pages.append(self.pool.allocate())

    def limit_step(self, sequence: Sequence, end: int) -> int:
        pages = len(sequence.window_pages) + min(self._margin_left, self.pool.available)
        return min(end, pages * self.page_size)

    def extend(self, sequence: Sequence, end: int) -> None:
        for _ in range(len(sequence.window_pages), pages_for(end, self.page_size)):
            sequence.window_pages.append(self.pool.allocate())
            self._margin_left -= 1

    def written(self, sequence: Sequence, pages: slice) -> list[int]:
        return sequence.window_pages[pages]

    def draft_room(self, sequence: Sequence) -> int:
        return self.limit_step(sequence, UNLIMITED) - sequence.length

    def reserve_draft(self, sequence: Sequence, end: int) -> None:
        self.extend(sequence, end)

    def roll_back(self, sequence: Sequence, end: int, kept: int) -> int:
        self._truncate(sequence.window_pages, kept)
        return kept

    def advance(self, sequence: Sequence, filled: range) -> None:
        table = sequence.window_pages
        self._insert(sequence, table, filled)
        for index in range(self.restored_from(filled.start).start, self._first(sequence)):
            self.pool.release([table[index]])
            table[index] = NOWHERE

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.window_pages[self._first(sequence) :]))
        sequence.window_pages = []

    def free_tokens(self, blocks: int, sequences: int) -> int:
        blocks = min(blocks, self.pool.size - self._margin)
        return UNLIMITED if blocks >= max(sequences, 1) * self._width else blocks * self.page_size

    def _first(self, sequence: Sequence) -> int:
        return max(0, sequence.computed // self.page_size + 1 - self._width)


class RecurrentSlots(CacheGroup):
    """The fixed-size state of recurrent layers: for each sequence, a snapshot and a working slot.

    A step that ends on a boundary turns the working slot into the snapshot. The next one reads
    that and writes a new slot, so nothing is copied. The steps in between work in place.
    """

    def __init__(self, size: int, page_size: int, checkpoints: Container[bytes]) -> None:
        super().__init__(BlockPool(size, reuse_first=True), page_size)
        self._checkpoints = checkpoints
        # So a running sequence never lacks a slot, and a fifth are left to the cache.
        self.max_sequences = max(1, size * 4 // 5 // SLOTS_PER_SEQUENCE)

    def restored_from(self, boundary: int) -> range:
        return range(max(0, boundary - 1), boundary)

    def required(self, sequence: Sequence) -> int:
        return 1 + (sequence.snapshot != NOWHERE)

    def held(self, sequence: Sequence) -> int:
        return (sequence.snapshot != NOWHERE) + (sequence.target != NOWHERE)

    def restore(self, sequence: Sequence, blocks: list[int]) -> None:
        sequence.source = sequence.snapshot = blocks[0] if blocks else NOWHERE

    def grow(self, sequence: Sequence) -> None:
        if sequence.target == NOWHERE:
            sequence.target = self.pool.allocate()

    def limit_step(self, sequence: Sequence, end: int) -> int:
        """The state exists only where a step ends, so one must end at each place worth keeping."""
        size = self.page_size
        last = (sequence.length - 1) // size
        for boundary in range(sequence.computed // size + 1, pages_for(end, size)):
            if boundary == last or sequence.page_hash(boundary - 1, size) in self._checkpoints:
                return boundary * size
        return end

    def written(self, sequence: Sequence, pages: slice) -> list[int]:
        return [sequence.target]

    def draft_room(self, sequence: Sequence) -> int:
        """A draft stops at the next boundary, so that every boundary still gets its snapshot."""
        if sequence.source == sequence.target and not self.free:
            return 0
        return -sequence.length % self.page_size

    def reserve_draft(self, sequence: Sequence, end: int) -> None:
        if sequence.source == sequence.target:
            sequence.target = self.pool.allocate()

    def roll_back(self, sequence: Sequence, end: int, kept: int) -> int:
        """One wrong token spoils the whole target. The next step then reads the source again."""
        source, target = sequence.source, sequence.target
        if source not in (sequence.snapshot, target):
            sequence.target, spent = (target, source) if kept == end else (source, target)
            self.pool.release([spent])
        return kept if kept == end else sequence.computed

    def advance(self, sequence: Sequence, filled: range) -> None:
        if sequence.computed % self.page_size == 0:
            key = sequence.page_hash(filled[-1], self.page_size)
            snapshot = self.pool.insert(sequence.target, key)
            sequence.source = sequence.target = NOWHERE
            self.release(sequence)
            self.restore(sequence, [snapshot])

    def release(self, sequence: Sequence) -> None:
        self.pool.release({sequence.snapshot, sequence.source, sequence.target} - {NOWHERE})
        sequence.snapshot = sequence.source = sequence.target = NOWHERE

    def free_tokens(self, blocks: int, sequences: int) -> int:
        return UNLIMITED
