"""Memory for weights and pages, straight from the operating system."""

import contextlib
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 64 << 20
_CACHE_LINE = 64


def reserve(size: int, *, huge_pages: bool) -> Tensor:
    """Zeroed bytes that take no memory until written, and are given back with their last view."""
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {size / 2**20:,.0f} MiB: {error}") from error
    advice = getattr(mmap, "MADV_HUGEPAGE" if huge_pages else "MADV_NOHUGEPAGE", None)
    if advice is not None:
        with contextlib.suppress(OSError):  # A kernel without huge pages refuses both.
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]


class WeightMemory:
    """An allocator that hands out zeroed bytes end to end, so that matrices share huge pages.

    They stay out of the allocator's heap, where they would pin the holes left by the originals.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size >= _CHUNK_BYTES // 2:
            return reserve(size, huge_pages=True)
        if size > len(self._free):
            self._free = reserve(_CHUNK_BYTES, huge_pages=True)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken
