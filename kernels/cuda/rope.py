"""RoPE in place, on part of a head or all of it, by one axis or several."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two, rows_at_once


def rope(q: Tensor, k: Tensor, positions: Tensor, table: Tensor, axes: Tensor | None) -> None:
    half = table.shape[1] // 2
    rows = rows_at_once(half)
    for x in (q, k):
        count = len(x) * x.shape[1]
        _rope[(blocks(count, rows),)](
            x,
            x.stride(),
            positions,
            positions.stride(),
            table,
            axes,
            count,
            HEADS=x.shape[1],
            HALF=half,
            ROWS=rows,
            BLOCK=power_of_two(half),
        )


@triton.jit(do_not_specialize=["count"])
def _rope(
    x,
    strides,
    positions,
    position_strides,
    table,
    axes,
    count,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < HALF)
    places = positions + row // HEADS * position_strides[0]
    if axes is None:
        position = tl.load(places, row < count, 0)
    else:
        axis = tl.load(axes + column, column < HALF, 0)
        position = tl.load(places + axis * position_strides[1], inside, 0)
    angles = table + position * (2 * HALF) + column
    cos = tl.load(angles, inside, 0.0)
    sin = tl.load(angles + HALF, inside, 0.0)
    first = x + offset(strides, row // HEADS, row % HEADS, column)
    second = first + HALF * strides[2]
    a = tl.load(first, inside, 0.0).to(tl.float32)
    b = tl.load(second, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(first, a * cos - b * sin, inside)
    tl.store(second, b * cos + a * sin, inside)
