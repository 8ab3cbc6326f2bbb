"""The one interface to the state of all sequences, and to the prefix cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

from tailrace.worker.engine.cache.groups import (
    UNLIMITED,
    CacheGroup,
    FullPages,
    PrivatePages,
    RecurrentSlots,
    WindowPages,
    pages_for,
)
from tailrace.worker.engine.cache.pool import BlockPool
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.offload.interface import Group

_NOMINAL_PAGES = 2**16


class CheckpointBoundaries:
    """The page boundaries at which a later request is likely to start, so that state is kept there.

    Each goes by the hash of the page before it, and lasts as long as the sequence that marked it.
    """

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._marks = Counter[bytes]()
        self._marks_of: dict[Sequence, set[bytes]] = {}
        self._pages = Counter[bytes]()  # Of all sequences, computed or not.
        self._pages_of: dict[Sequence, list[bytes]] = {}

    def __contains__(self, page_hash: object) -> bool:
        return page_hash in self._marks

    def add(self, sequence: Sequence) -> None:
        """Mark the end of its prompt, and where it diverges from the other sequences."""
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
        """The prompt's last boundary that leaves a token to compute, as a repeat of it must."""
        return (sequence.prompt_length - 1) // self._page_size


def _subtract(counts: Counter[bytes], keys: Iterable[bytes]) -> None:
    for key in keys:
        if (count := counts.pop(key)) > 1:
            counts[key] = count - 1


class KVCacheManager:
    """Gives sequences their blocks in each of a model's cache groups, and finds cached prefixes.

    A prefix is reused up to the last page boundary that every group can restore.
    """

    def __init__(
        self,
        capacity: Capacity,
        page_size: int,
        *,
        window: int = 0,
        private_pages: bool = False,
        rope_switch: int | None = None,
        step_tokens: int = 0,
        longest_block: int = 0,
        max_length: int = 0,
    ) -> None:
        self.page_size = page_size
        self.max_length = max_length or UNLIMITED
        self.running: set[Sequence] = set()
        self.restoring: Container[Sequence] = ()  # Running, but waiting for blocks from a tier.
        self._checkpoints = CheckpointBoundaries(page_size)
        self._movable: dict[Group, CacheGroup] = {}  # Those whose blocks hold state.
        if capacity.slots:
            self._movable[Group.SLOTS] = RecurrentSlots(
                capacity.slots, page_size, self._checkpoints
            )
        if capacity.window_pages:
            sizes = page_size, window, step_tokens, longest_block
            self._movable[Group.WINDOW_PAGES] = WindowPages(capacity.window_pages, *sizes)
        self._groups = list(self._movable.values())
        if private_pages:
            self._groups.append(PrivatePages(capacity.pages, page_size))
        self.pools = [group.pool for group in self._groups]
        if capacity.pages and not private_pages:
            self._pages = BlockPool(capacity.pages)
            self.pools.append(self._pages)
        else:  # Nominal pages take no memory. Their hashes show where prefixes diverge.
            longest = pages_for(max_length, page_size)
            self._pages = BlockPool(max(_NOMINAL_PAGES, capacity.pages, longest))
        self._groups.append(FullPages(self._pages, page_size))  # Last: the slowest to ask.
        if self._pages in self.pools:
            self._movable[Group.PAGES] = self._groups[-1]
        self.max_sequences = min(group.max_sequences for group in self._groups)
        self._added: list[Sequence] = []
        self._rope_switch = rope_switch

    @property
    def size(self) -> int:
        """Pages and slots together."""
        return sum(pool.size for pool in self.pools)

    @property
    def available(self) -> int:
        return sum(pool.available for pool in self.pools)

    def add(self, sequence: Sequence) -> None:
        """Its tokens and media may still change before the next step."""
        self._added.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.release(sequence)
        self._checkpoints.remove(sequence)
        if sequence in self._added:
            self._added.remove(sequence)

    def begin_step(self, sequences: Iterable[Sequence] = ()) -> None:
        """Any of the `sequences` that has passed the model's RoPE switch starts again."""
        if switch := self._rope_switch:
            for sequence in sequences:
                if sequence.length > switch and not (sequence.first_place or sequence.is_ending):
                    self.release(sequence)
                    sequence.move_to(switch)
        for sequence in self._added:
            self._checkpoints.add(sequence)
        self._added.clear()
        for group in self._groups:
            group.begin_step()

    def free_tokens(self, staying: list[Sequence], leaving: list[Sequence], sequences: int) -> int:
        """Tokens for up to so many new sequences, once some have grown and others made way."""
        limits = []
        for group in self._groups:
            blocks = group.free + sum(map(group.held, leaving))
            blocks -= sum(group.required(sequence) - group.held(sequence) for sequence in staying)
            limits.append(group.free_tokens(min(blocks, group.pool.size), sequences))
        return min(limits)

    def cached_prefix(self, sequence: Sequence, filling: Container[bytes]) -> int | None:
        """The last boundary that every group can restore.

        `None` if another sequence is computing one of the pages after it: wait for that.
        """
        matched, boundary = self._resident(sequence)
        ahead = range(boundary, min(matched + 1, sequence.first_wanted // self.page_size))
        if any(page in filling for page in sequence.page_hashes(ahead, self.page_size)):
            return None
        self._checkpoints.mark(sequence, matched)  # An earlier request diverged here.
        return boundary

    def admit(self, sequence: Sequence, boundary: int) -> bool:
        """Start a sequence at a boundary from `cached_prefix`, unless there is no room."""
        if not self._has_room(sequence, boundary):
            return False
        needs = {group: group.keys(sequence, boundary) for group in self._groups}
        self.running.add(sequence)
        sequence.renew_tables()
        sequence.computed = boundary * self.page_size
        for group, blocks in zip(needs, self._take(sequence, needs), strict=True):
            group.restore(sequence, blocks)
            group.protect(sequence, boundary)
            group.grow(sequence)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make sure of a running sequence's next token, unless there is no room."""
        for group in self._groups:
            if (lacking := group.required(sequence) - group.held(sequence)) > 0:
                if lacking > group.free:
                    return False
                group.grow(sequence)
        return True

    def extend(self, sequence: Sequence, end: int) -> int:
        """Prepare a step up to `end`, or to a nearer position, which is returned."""
        if end > sequence.computed + 1:
            end = self._limit_step(sequence, end)
            if sequence.media is not None:
                end = max(sequence.computed, sequence.media.block_around(end).start)
            for group in self._groups:
                group.extend(sequence, end)
        return end

    def draft_room(self, sequence: Sequence) -> int:
        """How long a draft may follow a step's last known token. It takes nothing from others."""
        room = self.max_length - 1 - sequence.length  # A token follows even a whole draft.
        if self._rope_switch and not sequence.first_place:
            room = min(room, self._rope_switch - sequence.length)
        return max(0, min(room, *(group.draft_room(sequence) for group in self._groups)))

    def reserve_draft(self, sequence: Sequence, draft: list[int]) -> int:
        """Give a sequence as much of a draft as fits, and return how much that is."""
        sequence.draft = draft[: self.draft_room(sequence)]
        if sequence.draft:
            for group in self._groups:
                group.reserve_draft(sequence, sequence.length + len(sequence.draft))
        return len(sequence.draft)

    def roll_back(self, sequence: Sequence, end: int, kept: int) -> None:
        """`advance`, after a step whose tokens turned out to be right only up to `kept`."""
        sequence.draft = []
        reached = min([group.roll_back(sequence, end, kept) for group in self._groups])
        if reached > sequence.computed:
            self.advance(sequence, reached)

    def upcoming_hashes(self, sequence: Sequence, end: int) -> list[bytes]:
        """The hashes of the pages that a step up to `end` completes, and of the next if known."""
        last = min(end + self.page_size, len(sequence.tokens))
        pages = range(sequence.computed // self.page_size, last // self.page_size)
        return sequence.page_hashes(pages, self.page_size)

    def advance(self, sequence: Sequence, end: int) -> None:
        start, sequence.computed = sequence.computed, end
        sequence.source = sequence.target
        if start // self.page_size == end // self.page_size:
            return
        filled = range(start // self.page_size, end // self.page_size)
        for group in self._groups:
            group.advance(sequence, filled)
        for index in filled:
            if sequence.page_hash(index, self.page_size) in self._checkpoints:
                self._protect(sequence, index + 1)

    def release(self, sequence: Sequence) -> None:
        """Leaves in the cache what lets this sequence, or its next turn, go on."""
        if sequence in self.running:
            self.running.remove(sequence)
            for group in self._groups:
                group.release(sequence)
            self._protect(sequence, self._checkpoints.of_prompt(sequence))
            self._protect(sequence, sequence.computed // self.page_size)
            sequence.computed, sequence.draft = 0, []

    def evict(self, sequence: Sequence) -> None:
        """Take all that a sequence may have read or written out of the cache."""
        pages = range(len(sequence.tokens) // self.page_size)
        for page in sequence.page_hashes(pages, self.page_size):
            for group in self._groups:
                group.pool.evict(page)

    # A cache with tiers has work to do around each step.

    def before_forward(self, batch: Iterable[tuple[Sequence, int, int]]) -> None:
        """These positions of these sequences are about to be written."""

    def record_step(self, tokens: int, sequences: int, *, waited: bool) -> None:
        """Every step that was advanced has been read, and what went wrong in it is evicted."""

    def end_step(self, *, is_idle: bool) -> None:
        """`is_idle` if there was nothing to compute."""

    def flush(self, timeout: float) -> None:
        """Wait, for up to so many seconds, until the disk has what it was to get."""

    def tier_stats(self) -> dict[str, TierStats]:
        return {}

    def _resident(self, sequence: Sequence) -> tuple[int, int]:
        """How many of its pages are cached, and the last boundary that every group can restore."""
        limit = sequence.first_wanted // self.page_size
        matched = self._pages.count_leading(sequence.page_hashes(range(limit), self.page_size))
        boundary = matched
        while not all(group.can_restore(sequence, boundary) for group in self._groups):
            boundary -= 1
        return matched, boundary

    def _has_room(self, sequence: Sequence, boundary: int) -> bool:
        for group in self._groups:
            shared = sum(map(group.pool.in_use, group.keys(sequence, boundary)))
            if group.required(sequence) - shared > group.free:
                return False
        return True

    def _take(self, sequence: Sequence, needs: dict[CacheGroup, list[bytes]]) -> list[list[int]]:
        """Each group's blocks for these keys."""
        return [[group.pool.share(key) for key in keys] for group, keys in needs.items()]

    def _limit_step(self, sequence: Sequence, end: int) -> int:
        for group in self._groups:
            end = group.limit_step(sequence, end)
        return end

    def _protect(self, sequence: Sequence, boundary: int) -> None:
        for group in self._groups:
            group.protect(sequence, boundary)
