"""`reference.sampling` in one launch. A program takes a row, and finds its cutoffs by bisection."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import power_of_two
from tailrace.kernels.interface.sampling import NO_TOKEN, Draw

_BLOCK = 4096
_NO_TOKEN = tl.constexpr(NO_TOKEN)
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
COLDEST = tl.constexpr(torch.finfo(torch.float32).tiny)  # A card may take less for zero.


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    rows, size = logits.shape
    # Float64 holds each of these exactly.
    settings = [
        (draw.key % 2**32, draw.key >> 32, draw.temperature, min(draw.top_k, size), *draw[3:])
        for draw in draws
    ]
    table = torch.tensor(settings, dtype=torch.float64).to(logits.device, non_blocking=True)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    block = min(_BLOCK, power_of_two(size))
    _sample[(rows,)](logits.contiguous(), table, tokens, size, BLOCK=block, num_warps=16)
    return tokens.tolist()


@triton.jit
def _sample(logits, settings, tokens, size, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0).to(tl.int64) * size
    draw = settings + tl.program_id(0) * 6
    lane = tl.arange(0, BLOCK)
    highest, holder = tl.full((BLOCK,), -INF, tl.float32), lane
    for base in range(0, size, BLOCK):
        x = tl.load(row + base + lane, base + lane < size, -INF)
        x = tl.where(x == x, x, INF)
        holder = tl.where(x > highest, base + lane, holder)
        highest = tl.maximum(x, highest)
    best, token = first_highest(highest, holder, size)
    temperature = tl.load(draw + 2).to(tl.float32)
    if tl.abs(best) == INF:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature >= COLDEST:
        scaling = (row, size, best, temperature)
        top_k, top_p = tl.load(draw + 3), tl.load(draw + 4)
        cutoff = tl.full((), LOWEST, tl.float32)
        if top_k > 0:
            cutoff = _lowest_kept(scaling, cutoff, top_k, False, BLOCK)
        if top_p < 1:
            cutoff = _lowest_kept(
                scaling, cutoff, top_p * _mass(scaling, cutoff, BLOCK), True, BLOCK
            )
        cutoff = tl.maximum(cutoff, tl.log(tl.load(draw + 5).to(tl.float32)))
        token = _noisy_best(scaling, cutoff, tl.load(draw), tl.load(draw + 1), BLOCK)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def scaled(scaling, token):
    row, size, best, temperature = scaling
    return tl.div_rn(tl.load(row + token, token < size, -INF) - best, temperature)


@triton.jit
def first_highest(values, tokens, size):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, size))


@triton.jit
def _mass(scaling, cutoff, BLOCK: tl.constexpr):
    mass = tl.zeros((BLOCK,), tl.float32)
    for base in range(0, scaling[1], BLOCK):
        x = scaled(scaling, base + tl.arange(0, BLOCK))
        mass += tl.where(x >= cutoff, tl.exp(x), 0.0)
    return tl.sum(mass.to(tl.float64), 0)


@triton.jit
def _lowest_kept(scaling, low, limit, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The lowest value, from `low` up, above which the count or the mass is less than `limit`.

    Each pass moves a bound onto a value of the row, so gaps between values cost no passes.
    """
    high = tl.zeros((), tl.float32)
    while low < high:
        pivot = between(low, high)
        weight = tl.zeros((BLOCK,), tl.float32)
        above, below = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for base in range(0, scaling[1], BLOCK):
            x = scaled(scaling, base + tl.arange(0, BLOCK))
            if BY_MASS:
                weight += tl.where(x > pivot, tl.exp(x), 0.0)
            else:
                weight += tl.where(x > pivot, 1.0, 0.0)
            above = tl.where((x > pivot) & (x < above), x, above)
            below = tl.where((x <= pivot) & (x > below), x, below)
        if tl.sum(weight.to(tl.float64), 0) < limit:
            high = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    return low


@triton.jit
def _noisy_best(scaling, cutoff, key_low, key_high, BLOCK: tl.constexpr):
    low, high = key_low.to(tl.int64).to(tl.uint32), key_high.to(tl.int64).to(tl.uint32)
    highest, holder = tl.full((BLOCK,), -INF, tl.float32), tl.arange(0, BLOCK)
    for base in range(0, scaling[1], BLOCK):
        token = base + tl.arange(0, BLOCK)
        x = scaled(scaling, token)
        score = tl.where(x >= cutoff, noisy(x, token, (low, high)), -INF)
        holder = tl.where(score > highest, token, holder)
        highest = tl.maximum(score, highest)
    _, winner = first_highest(highest, holder, scaling[1])
    return winner


@triton.jit
def between(low, high):
    """A pivot from `low` up to, but never at, `high`."""
    middle = low * 0.5 + high * 0.5
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def noisy(x, token, key):
    bits = _hash(_hash(token.to(tl.uint32) ^ key[0]) ^ key[1])
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return x - tl.log(-tl.log(uniform))


@triton.jit
def _hash(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
