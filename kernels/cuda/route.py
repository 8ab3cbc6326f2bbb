"""Picks each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, power_of_two, rows_at_once
from tailrace.kernels.experts import NO_EXPERT, Router, Routing

_NO_EXPERT = tl.constexpr(NO_EXPERT)


def route(logits: Tensor, router: Router) -> Routing:
    tokens, width = logits.shape
    experts = logits.new_empty(tokens, router.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, router.top_k, dtype=torch.float32)
    rows = rows_at_once(width)
    held = router.local
    _route[(blocks(tokens, rows),)](
        logits,
        logits.stride(),
        router.bias,
        experts,
        weights,
        tokens,
        WIDTH=width,
        FIRST=held.start,
        END=held.stop,
        TOP_K=router.top_k,
        NORMALIZE=router.normalize,
        ROWS=rows,
        BLOCK=power_of_two(width),
    )
    return Routing(experts, weights)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits,
    strides,
    bias,
    experts,
    weights,
    tokens,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    x = tl.load(logits + token * strides[0] + column * strides[1], inside, 0.0).to(tl.float32)
    x = tl.where(column < WIDTH, x, -float("inf"))
    mass = tl.exp(x - tl.max(x, 1)[:, None])
    probability = mass / tl.sum(mass, 1)[:, None]
    score = probability
    if bias is not None:
        score += tl.load(bias + column, column < WIDTH, 0.0)
    score = tl.where(score == score, score, -float("inf"))  # NaN would match no column below.
    rank = tl.full((ROWS, BLOCK), TOP_K, tl.int32)
    for turn in range(TOP_K):
        free = inside & (rank == TOP_K)
        best = tl.max(tl.where(free, score, -float("inf")), 1)[:, None]
        pick = tl.min(tl.where(free & (score == best), column, BLOCK), 1)[:, None]
        rank = tl.where(column == pick, turn, rank)
    picked = rank < TOP_K
    if NORMALIZE:
        probability /= tl.sum(tl.where(picked, probability, 0.0), 1)[:, None]
    expert = tl.where((column >= FIRST) & (column < END), column - FIRST, _NO_EXPERT)
    tl.store(experts + token * TOP_K + rank, expert, picked)
    tl.store(weights + token * TOP_K + rank, probability, picked)
