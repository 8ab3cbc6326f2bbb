"""Activations rounded to FP8, a token at a time, for the products on the 8-bit tensor cores.

A kernel that has whole rows at hand, such as a norm, can round its result too and so save the
product a launch: it fills `rounded_twin(result)` with `store_rounded`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tailrace.kernels.cuda.launch import (
    blocks,
    overlapping,
    power_of_two,
    rows_at_once,
    wait_for_inputs,
)
from tailrace.kernels.cuda.product import activate
from tailrace.kernels.interface.packed import FP8_MAX, LEAST_SCALE, Fp8Rows

_FP8_MAX, _LEAST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_SCALE)
_PER_WARP = 1024  # Elements of a row, all of which stay in registers until its scale is known.

_twins = WeakTensorKeyDictionary()


def rounded_twin(x: Tensor) -> Fp8Rows:
    """Room for what `rounded(x)` returns from now on. `x` is new, and nothing will change it."""
    _twins[x] = twin = _room_for(x)
    return twin


def rounded(x: Tensor) -> Fp8Rows:
    """Of `[tokens, width]`."""
    rows: Fp8Rows | None = _twins.get(x)
    if rows is None:
        _launch(x.contiguous(), None, rows := _room_for(x))
    return rows


def gate_and_round(pairs: Tensor) -> Tensor:
    """`silu(gate) * up`, of columns that alternate. The result has a rounded twin."""
    out = pairs.new_empty(len(pairs), pairs.shape[1] // 2)
    _launch(pairs, out, rounded_twin(out))
    return out


def _room_for(x: Tensor) -> Fp8Rows:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return Fp8Rows(codes, x.new_empty(len(x), 1, dtype=torch.float32))


def _launch(x: Tensor, gated: Tensor | None, into: Fp8Rows) -> None:
    tokens, width = into.codes.shape
    rows, block = rows_at_once(width), power_of_two(width)
    warps = min(max(block // _PER_WARP, 4), 16)
    _round_rows[(blocks(tokens, rows),)](
        x,
        gated,
        *into,
        tokens,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
        num_warps=warps,
        **overlapping(x),
    )


@triton.jit(do_not_specialize=["tokens"])
def _round_rows(
    x, gated, codes, scales, tokens, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, live = tl.arange(0, BLOCK)[None, :], token < tokens
    wait_for_inputs()
    if gated is None:
        y = tl.load(x + token * WIDTH + column, live & (column < WIDTH), 0.0)
    else:
        both = tl.arange(0, 2 * BLOCK)[None, :]
        pairs = tl.load(x + token * (2 * WIDTH) + both, live & (both < 2 * WIDTH), 0.0)
        gate, up = tl.split(tl.reshape(pairs, (ROWS, BLOCK, 2)))
        y = activate(gate.to(tl.float32), up.to(tl.float32), None).to(pairs.dtype)
        tl.store(gated + token * WIDTH + column, y, live & (column < WIDTH))
    store_rounded(y, codes, scales, token, live, WIDTH)


@triton.jit
def store_rounded(y, codes, scales, token, live, WIDTH: tl.constexpr):
    """As `round_to_fp8`. `y` is `[rows, block]`, in the activations' dtype.

    `token` (int64) and `live` are `[rows, 1]`.
    """
    column = tl.arange(0, y.shape[1])[None, :]
    wide = tl.where(column < WIDTH, y.to(tl.float32), 0.0)
    scale = tl.maximum(tl.max(tl.abs(wide), 1)[:, None] * (1 / _FP8_MAX), _LEAST_SCALE)
    # A card's usual division is not exact, and 16-bit values often lie halfway between two codes.
    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    values = (wide * inverse).to(tl.float8e4nv)
    tl.store(codes + token * WIDTH + column, values, live & (column < WIDTH))
    tl.store(scales + token, scale, live)
