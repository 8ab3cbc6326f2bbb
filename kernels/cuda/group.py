"""Groups a step's picks by expert, on the device, into arrays whose sizes the host knows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


class ExpertGroups(NamedTuple):
    order: Tensor  # Indices into the flattened picks, by slot. Those of `NO_EXPERT` are left out.
    tiles: Tensor  # Rows of a slot, and a range of `order` of which a tile takes the first `rows`.


def group(slots: Tensor, bank_size: int, rows: int) -> ExpertGroups:
    """Some tiles have an empty range."""
    picks = slots.numel()
    order = slots.new_empty(picks, dtype=torch.int32)
    tiles = order.new_empty(min(picks, picks // rows + bank_size), 3)
    _group[(bank_size,)](slots.contiguous(), order, tiles, picks, len(tiles), rows, BLOCK=_BLOCK)
    return ExpertGroups(order, tiles)


@triton.jit(do_not_specialize=["picks", "tile_count", "rows"])
def _group(slots, order, tiles, picks, tile_count, rows, BLOCK: tl.constexpr):
    slot = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, picks, BLOCK):
        chosen = tl.load(slots + base + lane, base + lane < picks, -1)
        earlier += ((chosen >= 0) & (chosen < slot)).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for base in range(0, picks, BLOCK):
        ours = (tl.load(slots + base + lane, base + lane < picks, -1) == slot).to(tl.int32)
        tl.store(order + end + tl.cumsum(ours, 0) - 1, base + lane, ours != 0)
        end += tl.sum(ours, 0)
    # Both a tile for each pick, and a spare tile for each slot, leave room for the slots before.
    # So no program needs another's count.
    first_tile = tl.minimum(first, first // rows + slot)
    end_tile = tl.minimum(end, end // rows + slot + 1)
    end_tile = tl.where(slot == tl.num_programs(0) - 1, tile_count, end_tile)
    for base in range(first_tile, end_tile, BLOCK):
        tile = base + lane
        tl.store(tiles + 3 * tile, slot, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, first + (tile - first_tile) * rows, tile < end_tile)
        tl.store(tiles + 3 * tile + 2, end, tile < end_tile)
