"""Copies between a GPU and host memory in a few large parts, whatever the number of layers.

One kernel gathers many blocks from all layers into a staging buffer, or scatters them from it. The
copy engine then moves each run of neighbouring host blocks in one piece.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.interface.copies import STAGING_BYTES, Copy, Groups
from tailrace.kernels.reference.copies import StreamCopier, move

_WORD = torch.int32
_TILE = 4096  # Words of a block that one program moves.
_MOST_ROWS = 128  # Each may take a call of its own.


class StagedCopier(StreamCopier):
    """A `StreamCopier` with a staging buffer. A block that outgrows it has large pieces anyway."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        super().__init__(groups, device)
        # The comparison also compiles and loads the kernel, which would hold up a step.
        with torch.cuda.device(device):
            is_right = passes("block_copies", lambda: _probe(device))
        staged = {
            name: blocks
            for name, blocks in groups.items()
            if is_right
            and blocks.block_bytes <= STAGING_BYTES
            and not any(width % _WORD.itemsize for width in blocks.widths)
        }
        self._tiles = {name: tiles_of(blocks.pieces) for name, blocks in staged.items()}
        widest = max((blocks.block_bytes for blocks in staged.values()), default=0)
        size = min(STAGING_BYTES, _MOST_ROWS * widest)
        self._staging = torch.empty(size, dtype=torch.uint8, device=device)
        self._indices = torch.empty(_MOST_ROWS, dtype=torch.int64, device=device)

    def _parts(self, copy: Copy) -> Iterator[int]:
        if copy.group not in self._tiles:
            yield from super()._parts(copy)
            return
        blocks, tiles = self._groups[copy.group], self._tiles[copy.group]
        most = min(_MOST_ROWS, len(self._staging) // blocks.block_bytes)
        pairs = sorted(zip(copy.host, copy.device, strict=True))
        for first in range(0, len(pairs), most):
            host, device = zip(*pairs[first : first + most], strict=True)
            column = Staged([device], self._device).host
            indices = self._indices[: len(column)].copy_(column, non_blocking=True)
            rows = self._staging[: len(host) * blocks.block_bytes].view(len(host), -1)
            runs = list(blocks.runs(host))
            if copy.to_host:
                stage(tiles, indices, rows, gather=True)
            for part, run in zip(rows.split([len(run) for run in runs]), runs, strict=True):
                move(part, run, copy.to_host)
            if not copy.to_host:
                stage(tiles, indices, rows, gather=False)
            yield len(runs) + 2


def tiles_of(pieces: Sequence[Tensor]) -> Tensor:
    """`[tiles, 4]`: each one's address in block 0, then its stride, column and length in words."""
    widths = [piece.shape[1] // _WORD.itemsize for piece in pieces]
    tiles = [
        (piece.data_ptr() + first * _WORD.itemsize, width, column + first, width - first)
        for piece, width, column in zip(pieces, widths, accumulate(widths, initial=0), strict=False)
        for first in range(0, width, _TILE)
    ]
    return torch.tensor(tiles, dtype=torch.int64, device=pieces[0].device)


def stage(tiles: Tensor, indices: Tensor, rows: Tensor, *, gather: bool) -> None:
    """Fills row `i` of the bytes `rows` from block `indices[i]` of the caches, or the reverse."""
    words = rows.view(_WORD)
    _stage[len(rows), len(tiles)](tiles, indices, words, words.shape[1], gather, _TILE)


@triton.jit(do_not_specialize=["row_words"])
def _stage(tiles, indices, rows, row_words, GATHER: tl.constexpr, TILE: tl.constexpr):
    row, tile = tl.program_id(0), tiles + 4 * tl.program_id(1)
    words = tl.arange(0, TILE)
    cached = tl.load(tile).to(tl.pointer_type(tl.int32))
    cached += tl.load(indices + row) * tl.load(tile + 1)
    staged = rows + row * row_words + tl.load(tile + 2)
    inside = words < tl.load(tile + 3)
    if GATHER:
        tl.store(staged + words, tl.load(cached + words, inside), inside)
    else:
        tl.store(cached + words, tl.load(staged + words, inside), inside)


def _probe(device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Blocks 2 and 0 of two pieces go to the places of blocks 1 and 3."""
    generator = torch.Generator().manual_seed(0)
    pieces = [
        torch.randint(256, (4, words * _WORD.itemsize), generator=generator).to(device, torch.uint8)
        for words in (_TILE + 3, 5)
    ]
    whole, tiles = torch.cat(pieces, dim=1), tiles_of(pieces)
    sources, targets, after = (
        torch.tensor(indices, device=device) for indices in ([2, 0], [1, 3], [0, 2, 2, 0])
    )
    rows = torch.zeros_like(whole[:2])
    stage(tiles, sources, rows, gather=True)
    stage(tiles, targets, rows, gather=False)
    return [rows, torch.cat(pieces, dim=1)], [whole[sources], whole[after]]
