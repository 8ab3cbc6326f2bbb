"""Pages or slots of one kind, and their cache: a released unit keeps its contents until reuse.

What each kind of state does to be allocated, cached and restored.

Boundary `b` lies after a sequence's first `b` pages. A cached unit goes by the hash of a page: its
own, or for a snapshot that of the page before it.

The kinds of state that grow by a page at a time.

The kind of state that has a fixed size, as that of recurrent layers does.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import takewhile

from tailrace.kernels.interface.backend import NOWHERE
from tailrace.worker.engine.sequence import Sequence


class BlockPool:
    """A cached unit is passing until it is kept. Passing ones are evicted first, then by age.

    A thrifty pool reuses a passing unit rather than touch new memory.
    """

    def __init__(self, size: int, *, thrifty: bool = False) -> None:
        self.size = size
        self._thrifty = thrifty
        self._users: dict[int, int] = {}
        self._blank: list[int] = []
        self._untouched = 0  # Units from here on have never been used, and take no memory.
        self._unit_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._kept: set[int] = set()
        self._idle_passing: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._idle_kept: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def count_leading(self, names: Iterable[bytes]) -> int:
        """How many are cached, up to the first that is not."""
        return len(list(takewhile(self._unit_of.__contains__, names)))

    def in_use(self, name: bytes) -> bool:
        return self._unit_of[name] in self._users

    def share(self, name: bytes) -> int:
        """Use a unit that is cached."""
        unit = self._unit_of[name]
        self._idle(unit).pop(unit, None)
        self._users[unit] = self._users.get(unit, 0) + 1
        return unit

    def allocate(self) -> int:
        if not self._blank:
            if self._untouched < self.size and not (self._thrifty and self._idle_passing):
                self._blank.append(self._untouched)
                self._untouched += 1
            else:
                self.forget(self._hash_of[next(iter(self._idle_passing or self._idle_kept))])
        unit = self._blank.pop()
        self._users[unit] = 1
        return unit

    def release(self, units: Iterable[int]) -> None:
        for unit in units:
            self._users[unit] -= 1
            if not self._users[unit]:
                del self._users[unit]
                if unit in self._hash_of:
                    self._idle(unit)[unit] = None
                else:
                    self._blank.append(unit)

    def remember(self, unit: int, name: bytes) -> int:
        """Cache a unit that has just been filled. Returns it, or trades it for its cached twin."""
        if name in self._unit_of:
            self.release([unit])
            return self.share(name)
        self._unit_of[name] = unit
        self._hash_of[unit] = name
        return unit

    def keep(self, name: bytes) -> None:
        """Make a unit the last to be evicted, if it is cached."""
        if (unit := self._unit_of.get(name)) is not None:
            self._idle(unit).pop(unit, None)
            self._kept.add(unit)
            if unit not in self._users:
                self._idle_kept[unit] = None

    def forget(self, name: bytes) -> None:
        if (unit := self._unit_of.pop(name, None)) is not None:
            del self._hash_of[unit]
            if unit not in self._users:
                del self._idle(unit)[unit]
                self._blank.append(unit)
            self._kept.discard(unit)

    def _idle(self, unit: int) -> OrderedDict[int, None]:
        return self._idle_kept if unit in self._kept else self._idle_passing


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
