"""Copies of pages and slots between a device's caches and host memory."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

STAGING_BYTES = 32 * 2**20
"""The most device memory that a `Copier` takes for blocks on their way."""

_LARGEST_SLAB = 2**30  # Some drivers refuse to pin more than 2 GiB in one piece.


class HostBlocks:
    """Host memory for `count` blocks of some caches' tensors, pinned if those are on a GPU.

    A block is the bytes at one index of each of the `pieces`, end to end.
    """

    def __init__(self, tensors: Sequence[Tensor], count: int) -> None:
        self.pieces = [x.view(len(x), -1).view(torch.uint8) for x in tensors if x.numel()]
        self.widths = [piece.shape[1] for piece in self.pieces]
        self.block_bytes = size = sum(self.widths)
        if pinned := tensors[0].is_cuda:
            torch._C._host_emptyCache()  # Or what a larger attempt has pinned would stay so.
        self._slabs: list[Tensor] = []  # `[blocks, block_bytes]`.
        self._starts = [0]  # The first block of each, and then `count`.
        while left := count - self._starts[-1]:
            # torch rounds pinned memory up to a power of two, so each slab nearly fills one.
            room = min(1 << (left * size).bit_length() - 1, _LARGEST_SLAB)
            blocks = max(room // size, 1)
            self._slabs.append(_slab(blocks, size, pinned))
            self._starts.append(self._starts[-1] + blocks)
        self._views = [slab.view(-1).numpy().data for slab in self._slabs]

    def view(self, block: int) -> memoryview:
        slab, row = self._locate(block)
        return self._views[slab][row * self.block_bytes : (row + 1) * self.block_bytes]

    def runs(self, blocks: Sequence[int]) -> Iterator[Tensor]:
        """These blocks in order, as `[count, block_bytes]` views of those that are neighbours."""
        first = 0
        while first < len(blocks):
            slab, row = self._locate(blocks[first])
            most, count = min(len(blocks) - first, self._starts[slab + 1] - blocks[first]), 1
            while count < most and blocks[first + count] == blocks[first] + count:
                count += 1
            yield self._slabs[slab][row : row + count]
            first += count

    def _locate(self, block: int) -> tuple[int, int]:
        slab = bisect(self._starts, block) - 1
        return slab, block - self._starts[slab]


def _slab(blocks: int, size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(blocks, size, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError as error:  # A driver may call its refusal an invalid argument.
        raise MemoryError(str(error)) from error


Groups = Mapping[str, HostBlocks]


class Copy(NamedTuple):
    """Blocks of one group, each from its index in `device` to that in `host`, or the reverse."""

    number: int
    group: str
    device: Sequence[int]
    host: Sequence[int]
    to_host: bool


class Copier(Protocol):
    """Makes copies in order, each after the steps that were enqueued before it.

    No call waits for a GPU. All come from the thread that runs the steps.
    """

    def start(self, copy: Copy) -> None: ...

    def fence(self) -> None:
        """Makes the steps enqueued from now on run after the copies that have been started."""

    def poll(self) -> dict[int, float]:
        """The seconds that each copy took, by number, of those that ended since the last call."""
