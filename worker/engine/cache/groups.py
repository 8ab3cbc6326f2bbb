"""The kinds of state that grow by a page at a time."""

from __future__ import annotations

from tailrace.kernels.state import NOWHERE
from tailrace.worker.engine.kinds import UNLIMITED, CacheGroup, pages_for, pages_in_reach
from tailrace.worker.engine.pool import BlockPool
from tailrace.worker.engine.sequence import Sequence


class _SharedPages(CacheGroup):
    """A sequence lists them in a table, and full ones are cached."""

    def _cut(self, table: list[int], end: int) -> None:
        while len(table) > pages_for(end, self.page_size):
            self.pool.release([table.pop()])

    def _remember(self, sequence: Sequence, table: list[int], filled: range) -> None:
        for index in filled:
            name = sequence.page_hash(index, self.page_size)
            table[index] = self.pool.remember(table[index], name)


class FullPages(_SharedPages):
    """A sequence holds a page for all of its known tokens."""

    def needed(self, boundary: int) -> range:
        return range(boundary)

    def quota(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.tokens), self.page_size)

    def held(self, sequence: Sequence) -> int:
        return len(sequence.pages)

    def restore(self, sequence: Sequence, units: list[int]) -> None:
        sequence.pages = units

    def grow(self, sequence: Sequence) -> None:
        for _ in range(len(sequence.pages), self.quota(sequence)):
            sequence.pages.append(self.pool.allocate())

    def spare(self, sequence: Sequence) -> int:
        return (len(sequence.pages) + self.free) * self.page_size - len(sequence.tokens)

    def lend(self, sequence: Sequence, end: int) -> None:
        for _ in range(len(sequence.pages), pages_for(end, self.page_size)):
            sequence.pages.append(self.pool.allocate())

    def settle(self, sequence: Sequence, end: int, kept: int) -> int:
        self._cut(sequence.pages, kept)
        return kept

    def advance(self, sequence: Sequence, filled: range) -> None:
        self._remember(sequence, sequence.pages, filled)

    def keep(self, sequence: Sequence, boundary: int) -> None:
        """Every page serves all the boundaries after it, so none is preferred."""

    def release(self, sequence: Sequence) -> None:
        # A page is of no use without those before it, so the last is to be evicted first.
        self.pool.release(reversed(sequence.pages))
        sequence.pages = []


class PrivatePages(CacheGroup):
    """Stand for state that grows with a sequence, and that it shares with no other."""

    def __init__(self, size: int, page_size: int) -> None:
        super().__init__(BlockPool(size), page_size)
        self._pages: dict[Sequence, list[int]] = {}

    def needed(self, boundary: int) -> range:
        return range(0)

    def quota(self, sequence: Sequence) -> int:
        return pages_for(len(sequence.tokens), self.page_size)

    def held(self, sequence: Sequence) -> int:
        return len(self._pages.get(sequence, ()))

    def restore(self, sequence: Sequence, units: list[int]) -> None:
        self._pages[sequence] = units

    def grow(self, sequence: Sequence) -> None:
        for _ in range(self.held(sequence), self.quota(sequence)):
            self._pages[sequence].append(self.pool.allocate())

    def advance(self, sequence: Sequence, filled: range) -> None:
        """They hold nothing to cache."""

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._pages.pop(sequence))


class WindowPages(_SharedPages):
    """A sequence holds one window of pages, and borrows more for the length of a step."""

    def __init__(self, size: int, page_size: int, window: int, step_tokens: int) -> None:
        super().__init__(BlockPool(size), page_size)
        self._width = pages_in_reach(window, page_size)
        # Set aside, so that one sequence's prefill never costs another its place.
        self._margin = max(0, min(pages_for(step_tokens, page_size), size - self._width))
        self._lendable = self._margin

    @property
    def free(self) -> int:
        return self.pool.available - self._lendable

    def begin_step(self) -> None:
        self._lendable = self._margin

    def needed(self, boundary: int) -> range:
        return range(max(0, boundary + 1 - self._width), boundary)

    def quota(self, sequence: Sequence) -> int:
        return min(pages_for(len(sequence.tokens), self.page_size), self._width)

    def held(self, sequence: Sequence) -> int:
        return len(sequence.window_pages) - self._first(sequence)

    def restore(self, sequence: Sequence, units: list[int]) -> None:
        sequence.window_pages = [NOWHERE] * self._first(sequence) + units

    def grow(self, sequence: Sequence) -> None:
        for _ in range(self.held(sequence), self.quota(sequence)):
            sequence.window_pages.append(self.pool.allocate())

    def reach(self, sequence: Sequence, end: int) -> int:
        pages = len(sequence.window_pages) + min(self._lendable, self.pool.available)
        return min(end, pages * self.page_size)

    def extend(self, sequence: Sequence, end: int) -> None:
        for _ in range(len(sequence.window_pages), pages_for(end, self.page_size)):
            sequence.window_pages.append(self.pool.allocate())
            self._lendable -= 1

    def spare(self, sequence: Sequence) -> int:
        return self.reach(sequence, UNLIMITED) - len(sequence.tokens)

    def lend(self, sequence: Sequence, end: int) -> None:
        self.extend(sequence, end)

    def settle(self, sequence: Sequence, end: int, kept: int) -> int:
        self._cut(sequence.window_pages, kept)
        return kept

    def advance(self, sequence: Sequence, filled: range) -> None:
        table = sequence.window_pages
        self._remember(sequence, table, filled)
        for index in range(self.needed(filled.start).start, self._first(sequence)):
            self.pool.release([table[index]])
            table[index] = NOWHERE

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.window_pages[self._first(sequence) :]))
        sequence.window_pages = []

    def room(self, units: int, sequences: int) -> int:
        units = min(units, self.pool.size - self._margin)
        return UNLIMITED if units >= max(sequences, 1) * self._width else units * self.page_size

    def _first(self, sequence: Sequence) -> int:
        return max(0, sequence.computed // self.page_size + 1 - self._width)
