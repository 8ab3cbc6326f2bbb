"""The weighted sum of each token's experts."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset
from tailrace.kernels.experts import NO_EXPERT, Routing

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_BLOCK = 1024


def mix(outputs: Tensor, routing: Routing) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    _mix[(blocks(out.numel(), _BLOCK),)](
        outputs,
        outputs.stride(),
        routing.experts.contiguous(),
        routing.weights.contiguous(),
        out,
        tokens,
        TOP_K=top_k,
        WIDTH=width,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    outputs,
    strides,
    experts,
    weights,
    out,
    tokens,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    token, column = index // WIDTH, index % WIDTH
    inside = token < tokens
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        used = tl.load(experts + token * TOP_K + k, inside, _NO_EXPERT) != _NO_EXPERT
        output = tl.load(outputs + offset(strides, token, k, column), used, 0.0)
        total += output.to(tl.float32) * tl.load(weights + token * TOP_K + k, used, 0.0)
    tl.store(out + index, total, inside)
