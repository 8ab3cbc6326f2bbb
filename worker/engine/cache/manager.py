"""The page boundaries at which a later request is likely to start.

Owns the state of all sequences, of whatever kinds the model has, and the prefix cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

from tailrace.worker.engine.cache.groups import (
    UNLIMITED,
    BlockPool,
    CacheGroup,
    FullPages,
    PrivatePages,
    RecurrentSlots,
    WindowPages,
    pages_for,
)
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.interface import Capacity


class CheckpointBoundaries:
    """Holds the hash of the page before each. One lasts as long as the sequence that set it."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._marks = Counter[bytes]()
        self._marks_of: dict[Sequence, set[bytes]] = {}
        self._pages = Counter[bytes]()  # Of all sequences, computed or not.
        self._pages_of: dict[Sequence, list[bytes]] = {}

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self._marks

    def add(self, sequence: Sequence) -> None:
        """Mark the end of its prompt, and where it parts from the sequences that are here."""
        count = (len(sequence.tokens) - 1) // self._page_size
        pages = sequence.page_hashes(range(count), self._page_size)
        self._marks_of[sequence] = set()
        self.mark(sequence, len(self._pages.keys() & pages))
        self.mark(sequence, self.of_prompt(sequence))
        self._pages_of[sequence] = pages
        self._pages.update(pages)

    def remove(self, sequence: Sequence) -> None:
        _subtract(self._marks, self._marks_of.pop(sequence, ()))
        _subtract(self._pages, self._pages_of.pop(sequence, ()))

    def mark(self, sequence: Sequence, boundary: int) -> None:
        marks = self._marks_of[sequence]
        if boundary and (page := sequence.page_hash(boundary - 1, self._page_size)) not in marks:
            marks.add(page)
            self._marks[page] += 1

    def of_prompt(self, sequence: Sequence) -> int:
        """It leaves a token to compute, so that the same prompt can start there again."""
        return (sequence.prompt_length - 1) // self._page_size


def _subtract(counts: Counter[bytes], names: Iterable[bytes]) -> None:
    for name in names:
        if (count := counts.pop(name)) > 1:
            counts[name] = count - 1


_NOMINAL_PAGES = 2**16


class KVCacheManager:
    def __init__(
        self,
        capacity: Capacity,
        page_size: int,
        *,
        window: int = 0,
        private_pages: bool = False,
        step_tokens: int = 0,
        max_length: int = 0,
    ) -> None:
        self.page_size = page_size
        self.max_length = max_length or UNLIMITED
        self.running: set[Sequence] = set()
        self._landmarks = CheckpointBoundaries(page_size)
        self._kinds: list[CacheGroup] = []
        if capacity.slots:
            self._kinds.append(RecurrentSlots(capacity.slots, page_size, self._landmarks))
        if capacity.window_pages:
            self._kinds.append(WindowPages(capacity.window_pages, page_size, window, step_tokens))
        if private_pages:
            self._kinds.append(PrivatePages(capacity.pages, page_size))
        self.pools = [kind.pool for kind in self._kinds]
        if capacity.pages and not private_pages:
            self._pages = BlockPool(capacity.pages)
            self.pools.append(self._pages)
        else:  # Nominal pages take no memory. Their hashes show where prefixes part.
            longest = pages_for(max_length, page_size)
            self._pages = BlockPool(max(_NOMINAL_PAGES, capacity.pages, longest))
        self._kinds.append(FullPages(self._pages, page_size))  # Last: the slowest to ask.
        self.max_sequences = min(kind.max_sequences for kind in self._kinds)
        self._newcomers: list[Sequence] = []

    @property
    def size(self) -> int:
        """Pages and slots together."""
        return sum(pool.size for pool in self.pools)

    @property
    def available(self) -> int:
        return sum(pool.available for pool in self.pools)

    def add(self, sequence: Sequence) -> None:
        """Its tokens and media may still change before the next step."""
        self._newcomers.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.release(sequence)
        self._landmarks.remove(sequence)
        if sequence in self._newcomers:
            self._newcomers.remove(sequence)

    def begin_step(self) -> None:
        for sequence in self._newcomers:
            self._landmarks.add(sequence)
        self._newcomers.clear()
        for kind in self._kinds:
            kind.begin_step()

    def room(self, staying: list[Sequence], leaving: list[Sequence], sequences: int) -> int:
        """Tokens for up to so many new sequences, once some have grown and others made way."""
        rooms = []
        for kind in self._kinds:
            units = kind.free + sum(map(kind.held, leaving))
            units -= sum(kind.quota(sequence) - kind.held(sequence) for sequence in staying)
            rooms.append(kind.room(min(units, kind.pool.size), sequences))
        return min(rooms)

    def cached_prefix(self, sequence: Sequence, filling: Container[bytes]) -> int | None:
        """The last boundary that every kind can restore.

        `None` if another sequence is computing one of the pages after it: wait for that.
        """
        limit = sequence.first_wanted // self.page_size
        matched = self._pages.count_leading(sequence.page_hashes(range(limit), self.page_size))
        boundary = matched
        while not all(kind.can_restore(sequence, boundary) for kind in self._kinds):
            boundary -= 1
        ahead = range(boundary, min(matched + 1, limit))
        if any(self._hash(sequence, index) in filling for index in ahead):
            return None
        self._landmarks.mark(sequence, matched)  # An earlier request went another way from here.
        return boundary

    def admit(self, sequence: Sequence, boundary: int) -> bool:
        """Start a sequence at a boundary from `cached_prefix`, unless there is no room."""
        needs = [(kind, kind.names(sequence, boundary)) for kind in self._kinds]
        for kind, names in needs:
            if kind.quota(sequence) - sum(map(kind.pool.in_use, names)) > kind.free:
                return False
        self.running.add(sequence)
        sequence.computed = boundary * self.page_size
        for kind, names in needs:
            kind.restore(sequence, [kind.pool.share(name) for name in names])
            kind.keep(sequence, boundary)
            kind.grow(sequence)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make sure of a running sequence's next token, unless there is no room."""
        for kind in self._kinds:
            if (lacking := kind.quota(sequence) - kind.held(sequence)) > 0:
                if lacking > kind.free:
                    return False
                kind.grow(sequence)
        return True

    def extend(self, sequence: Sequence, end: int) -> int:
        """Prepare a step up to `end`, or to a nearer position, which is returned."""
        if end > sequence.computed + 1:
            for kind in self._kinds:
                end = kind.reach(sequence, end)
            for kind in self._kinds:
                kind.extend(sequence, end)
        return end

    def spare(self, sequence: Sequence) -> int:
        """How long a draft may follow a step's last known token. It takes nothing from others."""
        room = self.max_length - 1 - len(sequence.tokens)  # A token follows even a whole draft.
        return max(0, min(room, *(kind.spare(sequence) for kind in self._kinds)))

    def lend(self, sequence: Sequence, draft: list[int]) -> int:
        """Give a sequence as much of a draft as fits, and return how much that is."""
        sequence.draft = draft[: self.spare(sequence)]
        if sequence.draft:
            for kind in self._kinds:
                kind.lend(sequence, len(sequence.tokens) + len(sequence.draft))
        return len(sequence.draft)

    def settle(self, sequence: Sequence, end: int, kept: int) -> None:
        """`advance`, after a step whose tokens turned out to be right only up to `kept`."""
        sequence.draft = []
        reached = min([kind.settle(sequence, end, kept) for kind in self._kinds])
        if reached > sequence.computed:
            self.advance(sequence, reached)

    def coming(self, sequence: Sequence, end: int) -> list[bytes]:
        """The hashes of the pages that a step up to `end` completes, and of the next if known."""
        last = min(end + self.page_size, len(sequence.tokens))
        return [self._hash(sequence, index) for index in self._filled(sequence, last)]

    def advance(self, sequence: Sequence, end: int) -> None:
        filled = self._filled(sequence, end)
        sequence.computed = end
        for kind in self._kinds:
            kind.advance(sequence, filled)
        for index in filled:
            if self._hash(sequence, index) in self._landmarks:
                self._keep(sequence, index + 1)

    def release(self, sequence: Sequence) -> None:
        """Leaves in the cache what lets this sequence, or its next turn, go on."""
        if sequence in self.running:
            self.running.remove(sequence)
            for kind in self._kinds:
                kind.release(sequence)
            self._keep(sequence, self._landmarks.of_prompt(sequence))
            self._keep(sequence, sequence.computed // self.page_size)
            sequence.computed, sequence.draft = 0, []

    def forget(self, sequence: Sequence) -> None:
        """Take all that a sequence has read or written out of the cache."""
        for index in range(sequence.computed // self.page_size):
            for kind in self._kinds:
                kind.pool.forget(self._hash(sequence, index))

    def _keep(self, sequence: Sequence, boundary: int) -> None:
        for kind in self._kinds:
            kind.keep(sequence, boundary)

    def _filled(self, sequence: Sequence, end: int) -> range:
        return range(sequence.computed // self.page_size, end // self.page_size)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        return sequence.page_hash(index, self.page_size)
