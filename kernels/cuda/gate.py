"""`x * activation(by)`."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, by_head, offset
from tailrace.kernels.interface import Activation

_BLOCK = 1024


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
    value = tl.load(x + offset(x_strides, token, head, column), inside, 0.0).to(tl.float32)
    z = tl.load(by + offset(by_strides, token, head, column), inside, 0.0).to(tl.float32)
    if ACTIVATION == "sigmoid":
        share = tl.sigmoid(z)
    elif ACTIVATION == "silu":
        share = z * tl.sigmoid(z)
    else:
        share = z * 0.5 * (1 + tl.erf(z * 0.5**0.5))
    tl.store(out + index, value * share, inside)
