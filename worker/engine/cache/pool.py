"""Which blocks are in use, which are cached under which key, and which is evicted next."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, takewhile

from tailrace.kernels.interface.state import NOWHERE


class BlockPool:
    """The blocks of one cache group: a free list, and a segmented LRU of those kept for reuse.

    A released block stays cached until it is evicted: first the unprotected, then the oldest.
    With `reuse_first`, an unprotected block is evicted before new memory is touched.
    """

    def __init__(self, size: int, *, reuse_first: bool = False) -> None:
        self.size = size
        # Told of each block that makes way for another: its key, and whether it was protected.
        self.on_eviction: Callable[[bytes, int, bool], None] | None = None
        self._reuse_first = reuse_first
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._untouched = 0  # Blocks from here on have never been used, and take no memory.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._protected: set[int] = set()
        self._idle_unprotected: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._idle_protected: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    @property
    def available(self) -> int:
        return self.size - len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._block_of)

    def block_of(self, key: bytes) -> int:
        return self._block_of[key]

    def next_evicted(self, count: int) -> Iterator[tuple[bytes, int, bool]]:
        """What `on_eviction` would be told in the course of so many allocations."""
        unused = len(self._free) + self.size - self._untouched
        idle = chain(self._idle_unprotected, self._idle_protected)
        for block in islice(idle, max(0, count - unused)):
            yield self._hash_of[block], block, block in self._protected

    def count_leading(self, keys: Iterable[bytes]) -> int:
        """How many are cached, up to the first that is not."""
        return len(list(takewhile(self._block_of.__contains__, keys)))

    def in_use(self, key: bytes) -> bool:
        return self._block_of.get(key) in self._ref_counts

    def share(self, key: bytes) -> int:
        """Use a block that is cached."""
        block = self._block_of[key]
        self._idle(block).pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def allocate(self) -> int:
        if not self._free:
            if self._untouched < self.size and not (self._reuse_first and self._idle_unprotected):
                self._free.append(self._untouched)
                self._untouched += 1
            else:
                oldest = next(iter(self._idle_unprotected or self._idle_protected))
                if self.on_eviction:
                    self.on_eviction(self._hash_of[oldest], oldest, oldest in self._protected)
                self.evict(self._hash_of[oldest])
        block = self._free.pop()
        self._ref_counts[block] = 1
        return block

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._hash_of:
                    self._idle(block)[block] = None
                else:
                    self._free.append(block)

    def insert(self, block: int, key: bytes) -> int:
        """Cache a block that has just been filled. Returns it, or an equal one that is cached."""
        if key in self._block_of:
            self.release([block])
            return self.share(key)
        self._block_of[key] = block
        self._hash_of[block] = key
        return block

    def protect(self, key: bytes) -> None:
        """Make a block the last to be evicted, if it is cached."""
        if (block := self._block_of.get(key)) is not None:
            self._idle(block).pop(block, None)
            self._protected.add(block)
            if block not in self._ref_counts:
                self._idle_protected[block] = None

    def unprotect(self, key: bytes) -> None:
        """Undo `protect`, if the block is cached. It must be in use."""
        self._protected.discard(self._block_of.get(key, NOWHERE))

    def evict(self, key: bytes) -> None:
        if (block := self._block_of.pop(key, None)) is not None:
            del self._hash_of[block]
            if block not in self._ref_counts:
                del self._idle(block)[block]
                self._free.append(block)
            self._protected.discard(block)

    def _idle(self, block: int) -> OrderedDict[int, None]:
        return self._idle_protected if block in self._protected else self._idle_unprotected
