"""RMS norm, of any mix of dtypes, with or without a residual."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, by_head, offset, power_of_two, rows_at_once


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    x = by_head(x)
    tokens, heads, width = x.shape
    rows = rows_at_once(width)
    _rms_norm[(blocks(tokens * heads, rows),)](
        x,
        x.stride(),
        residual,
        by_head(x if residual is None else residual).stride(),
        weight,
        out,
        tokens * heads,
        eps,
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        BLOCK=power_of_two(width),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x,
    x_strides,
    residual,
    residual_strides,
    weight,
    out,
    count,
    eps,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < WIDTH)
    x += offset(x_strides, row // HEADS, row % HEADS, column)
    wide = tl.load(x, inside, 0.0).to(tl.float32)
    if residual is not None:
        sums = residual + offset(residual_strides, row // HEADS, row % HEADS, column)
        total = (wide + tl.load(sums, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.debug_barrier()
        tl.store(sums, total, inside)
        wide = total.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + eps)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, unit * scale, inside)
