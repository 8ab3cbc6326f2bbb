"""Triton kernels that work on each row alone: gating, RMS norm and RoPE."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import (
    blocks,
    by_head,
    offset,
    overlapping,
    power_of_two,
    rows_at_once,
    wait_for_inputs,
)
from tailrace.kernels.cuda.product import gelu_tanh, relu2
from tailrace.kernels.cuda.rounding import rounded_twin, store_rounded
from tailrace.kernels.interface.backend import Activation

_BLOCK = 1024
_PER_WARP = 512  # Elements of a norm's row. Few, since a small step waits for one program.


def gate(x: Tensor, by: Tensor, activation: Activation) -> Tensor:
    out = x.new_empty(x.shape)
    x, by = by_head(x), by_head(by.expand_as(x))
    _gate[(blocks(x.numel(), _BLOCK),)](
        x,
        x.stride(),
        by,
        by.stride(),
        out,
        len(x),
        HEADS=x.shape[1],
        WIDTH=x.shape[2],
        ACTIVATION=activation,
        BLOCK=_BLOCK,
        **overlapping(x),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gate(
    x,
    x_strides,
    by,
    by_strides,
    out,
    tokens,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, head, column = index // (HEADS * WIDTH), index // WIDTH % HEADS, index % WIDTH
    inside = token < tokens
    wait_for_inputs()
    value = tl.load(x + offset(x_strides, token, head, column), inside, 0.0).to(tl.float32)
    z = tl.load(by + offset(by_strides, token, head, column), inside, 0.0).to(tl.float32)
    if ACTIVATION == "sigmoid":
        share = tl.sigmoid(z)
    elif ACTIVATION == "silu":
        share = z * tl.sigmoid(z)
    elif ACTIVATION == "relu2":
        share = relu2(z)
    elif ACTIVATION == "gelu_tanh":
        share = gelu_tanh(z)
    else:
        share = z * 0.5 * (1 + tl.erf(z * 0.5**0.5))
    tl.store(out + index, value * share, inside)


def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    *,
    twin: bool = False,
) -> Tensor:
    """A `twin` in FP8, of `[tokens, width]`, saves the product that follows a launch."""
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    codes, scales = rounded_twin(out) if twin else (None, None)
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
        codes,
        scales,
        tokens * heads,
        eps,
        HEADS=heads,
        WIDTH=width,
        BY_HEAD=weight.ndim > 1,
        ROWS=rows,
        BLOCK=power_of_two(width),
        num_warps=min(max(power_of_two(width) // _PER_WARP, 4), 16),
        **overlapping(x),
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
    codes,
    scales,
    count,
    eps,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < WIDTH)
    x += offset(x_strides, row // HEADS, row % HEADS, column)
    wait_for_inputs()
    wide = tl.load(x, inside, 0.0).to(tl.float32)
    if BY_HEAD:
        gain = tl.load(weight + row % HEADS * WIDTH + column, inside, 0.0).to(tl.float32)
    else:
        gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        sums = residual + offset(residual_strides, row // HEADS, row % HEADS, column)
        total = (wide + tl.load(sums, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.debug_barrier()
        tl.store(sums, total, inside)
        wide = total.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / WIDTH + eps)
    normed = (unit * gain).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, normed, inside)
    if codes is not None:
        store_rounded(normed, codes, scales, row, row < count, WIDTH)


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
