"""RoPE in which neighbours turn together, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two, rows_at_once
from tailrace.kernels.cuda.probing import Results
from tailrace.kernels.interface.backend import Backend


def rotate(x: Tensor, positions: Tensor, table: Tensor, lag: int, inverse: bool) -> None:
    (tokens, heads, _), width = x.shape, table.shape[1]
    turning, rows = x[..., -width:], min(rows_at_once(width), power_of_two(heads))
    _rope_pairs[(tokens, blocks(heads, rows))](
        turning,
        turning.stride(),
        positions,
        table,
        table.stride(0),
        LAG=lag,
        INVERSE=inverse,
        HEADS=heads,
        PAIRS=width // 2,
        ROWS=rows,
        BLOCK=power_of_two(width // 2),
    )


def compare(
    reference: Backend, heads: int, width: int, lag: int, inverse: bool
) -> tuple[Results, Results]:
    drawn = torch.randn(5, heads, width + 16, generator=torch.Generator().manual_seed(0))
    table = drawn[:, 0, -width:].contiguous().to(reference.device)
    ours, theirs = (drawn.to(reference.device, reference.dtype, copy=True) for _ in range(2))
    positions = torch.arange(len(drawn), device=reference.device) + lag
    rotate(ours, positions, table, lag, inverse)
    reference.rope_pairs(theirs, positions, table, lag, inverse)
    return ours, theirs


@triton.jit
def _rope_pairs(
    x,
    strides,
    positions,
    table,
    table_stride,
    LAG: tl.constexpr,
    INVERSE: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, pair = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    angles = table + tl.maximum(tl.load(positions + token) - LAG, 0) * table_stride + pair
    cos, sin = tl.load(angles, pair < PAIRS, 0.0), tl.load(angles + PAIRS, pair < PAIRS, 0.0)
    if INVERSE:
        sin = -sin
    even, inside = x + offset(strides, token, head, 2 * pair), (head < HEADS) & (pair < PAIRS)
    a, b = tl.load(even, inside, 0.0), tl.load(even + strides[2], inside, 0.0)
    tl.debug_barrier()
    tl.store(even, a * cos - b * sin, inside)
    tl.store(even + strides[2], b * cos + a * sin, inside)
