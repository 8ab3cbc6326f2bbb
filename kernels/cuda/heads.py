"""The work on either side of attention: head norms, RoPE and the cache's append, and the sinks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.executor import CudaMetadata
from tailrace.kernels.cuda.launch import (
    blocks,
    offset,
    overlapping,
    power_of_two,
    wait_for_inputs,
)
from tailrace.kernels.cuda.probing import Results
from tailrace.kernels.interface.backend import AXES, AttentionWeights, ModelInputs
from tailrace.kernels.interface.packed import FP8_MAX, LEAST_SCALE
from tailrace.kernels.interface.state import Cache, PagedKV
from tailrace.kernels.reference.attention import SeparateAttention, cached, positions_for
from tailrace.kernels.reference.backend import ReferenceBackend

_FP8_MAX, _LEAST_SCALE = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_SCALE)
_LN_2 = tl.constexpr(math.log(2))


class HeadTile(NamedTuple):
    """One program's part of a token's heads."""

    elements: int
    warps: int

    def rows(self, width: int) -> int:
        return max(1, self.elements // power_of_two(width))


TILE = HeadTile(1024, 4)  # Each thread moves 16 bytes, in one instruction.


@dataclass(frozen=True)
class FusedAttention:
    """The `SelfAttention` with one kernel before attention's own, and one after it for sinks."""

    weights: AttentionWeights

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, inputs: ModelInputs, cache: Cache
    ) -> Tensor:
        plan, weights = inputs.plan, self.weights
        assert isinstance(plan, CudaMetadata)
        positions, slots = positions_for(weights, inputs), plan.token_slots(cache)
        q = rope_and_append(q, k, v, weights, positions, cache, slots)
        attended, log2_mass = plan.attend_cached(q, cache)
        if weights.sinks is not None:
            assert log2_mass is not None
            attended = apply_sinks(attended, log2_mass, weights.sinks)
        return attended.flatten(1)


def compare_heads(
    reference: ReferenceBackend, shape: PagedKV, weights: AttentionWeights
) -> tuple[Results, Results]:
    """What both kernels make of three tokens with a layer's own weights, and what they should."""
    device, generator = reference.device, torch.Generator().manual_seed(0)
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    qkv = torch.randn(3, sum(heads), shape.head_dim, generator=generator)
    q, k, v = qkv.to(device, reference.dtype).split_with_sizes(heads, dim=1)
    size = (3,) if weights.axes is None else (3, AXES)
    reach = 1 if weights.table is None else len(weights.table)
    positions = torch.randint(reach, size, generator=generator).to(device)
    slots = torch.tensor([reference.page_size + 1, 0, reference.page_size - 1], device=device)
    cache = reference.allocate(shape, 2)
    cache.data.fill_(torch.nan)
    actual = [rope_and_append(q, k, v, weights, positions, cache, slots), *cached(cache, slots, q)]
    # Not rounded to FP8: two roundings may lie a whole step apart, which is past the tolerance.
    expected = [*SeparateAttention(reference, weights).rotate(q, k, positions), v]
    if weights.sinks is not None:
        mass = weights.sinks + torch.randn(3, shape.heads, generator=generator).to(device)
        actual.append(apply_sinks(actual[0], mass / math.log(2), weights.sinks))
        expected.append(actual[0] * torch.sigmoid(mass - weights.sinks)[..., None])
    return actual, expected


def rope_and_append(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: AttentionWeights,
    positions: Tensor,
    cache: Cache,
    slots: Tensor,
    tile: HeadTile = TILE,
) -> Tensor:
    """Returns the queries, contiguous. The keys and values go to their `slots` of the cache."""
    tokens, heads, width = q.shape
    out = q.new_empty(q.shape)
    q_norm, k_norm, eps = weights.norms or (None, None, 0.0)
    rows = tile.rows(width)
    _rope_and_append[(tokens, blocks(heads, rows) + 2 * blocks(k.shape[1], rows))](
        q,
        q.stride(),
        k,
        k.stride(),
        v,
        v.stride(),
        q_norm,
        k_norm,
        eps,
        positions,
        positions.stride(),
        weights.table,
        weights.axes,
        out,
        cache.data if cache.scales is None else cache.data.view(torch.uint8),
        cache.scales,
        slots,
        HEADS=heads,
        KV_HEADS=k.shape[1],
        WIDTH=width,
        HALF=0 if weights.table is None else weights.table.shape[1] // 2,
        PAGE_SIZE=cache.data.shape[2],
        ROWS=rows,
        BLOCK=power_of_two(width),
        num_warps=tile.warps,
        **overlapping(q),
    )
    return out


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def _rope_and_append(
    q,
    q_strides,
    k,
    k_strides,
    v,
    v_strides,
    q_norm,
    k_norm,
    eps,
    positions,
    position_strides,
    table,
    axes,
    out,
    pages,
    scales,
    slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes `ROWS` heads of one token: queries, or keys, or values."""
    Q_BLOCKS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    KV_BLOCKS: tl.constexpr = (KV_HEADS + ROWS - 1) // ROWS
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.arange(0, ROWS)[:, None]
    # Loads of one shape share a layout. Those of one row would pass through shared memory.
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    wait_for_inputs()
    place = positions + token * position_strides[0]
    if axes is not None:
        place += tl.load(axes + column % HALF) * position_strides[1]
    angles = None if table is None else table + tl.load(place) * (2 * HALF) + column % HALF
    if block < Q_BLOCKS:
        head = block * ROWS + row
        inside = (head < HEADS) & (column < WIDTH)
        x = _rotated(q, q_strides, token, head, column, inside, q_norm, eps, angles, WIDTH, HALF)
        tl.store(out + (token * HEADS + head) * WIDTH + column, x, inside)
    else:
        side = (block - Q_BLOCKS) // KV_BLOCKS  # Of a page: keys, then values.
        head = (block - Q_BLOCKS) % KV_BLOCKS * ROWS + row
        inside = (head < KV_HEADS) & (column < WIDTH)
        slot = tl.load(slots + token)
        entry = ((slot // PAGE_SIZE * 2 + side) * PAGE_SIZE + slot % PAGE_SIZE) * KV_HEADS + head
        if side == 0:
            x = _rotated(
                k, k_strides, token, head, column, inside, k_norm, eps, angles, WIDTH, HALF
            )
        else:
            x = tl.load(v + offset(v_strides, token, head, column), inside, 0.0)
        if scales is None:
            tl.store(pages + entry * WIDTH + column, x, inside)
        else:
            codes, scale = _to_fp8(x.to(tl.float32))
            tl.store(pages + entry * WIDTH + column, codes, inside)
            tl.store(scales + entry, scale, head < KV_HEADS)


@triton.jit
def _rotated(
    x,
    strides,
    token,
    head,
    column,
    inside,
    norm,
    eps,
    angles,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
):
    """Each element reads the one that it turns with for itself, so threads exchange only sums."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    own = tl.load(x + offset(strides, token, head, column), inside, 0.0).to(tl.float32)
    if HALF > 0:
        partner = (column + HALF) % (2 * HALF)
        other = tl.load(x + offset(strides, token, head, partner), inside, 0.0).to(tl.float32)
        cos, sin = tl.load(angles), tl.load(angles + HALF)
    if norm is not None:
        own_gain = tl.load(norm + column, column < WIDTH, 0.0).to(tl.float32)
        unit = tl.rsqrt(tl.sum(own * own, 1)[:, None] / WIDTH + eps)
        # Rounded where the separate kernels round.
        own = (own * unit * own_gain).to(DTYPE).to(tl.float32)
        if HALF > 0:
            other = (other * unit * tl.load(norm + partner).to(tl.float32)).to(DTYPE).to(tl.float32)
    if HALF > 0:
        turned = own * cos + other * tl.where(column < HALF, -sin, sin)
        own = tl.where(column < 2 * HALF, turned, own)
    return own.to(DTYPE)


@triton.jit
def _to_fp8(x):
    """As `round_to_fp8`, but worked out on the bits: SM80 has no 8-bit floats."""
    # As integers, magnitudes keep their order and NaN is the largest, where a float's max drops it.
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None].to(tl.float32, bitcast=True)
    scale = tl.maximum(top * (1 / _FP8_MAX), _LEAST_SCALE, propagate_nan=tl.PropagateNan.ALL)
    size = tl.abs(x) * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)  # Ties go to even.
    # In this sum the last bit is worth 2 ** -9, the step of E4M3's subnormals.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & 128
    return (sign | tl.where(size < 2.0**-6, subnormal, normal)).to(tl.uint8), scale


def apply_sinks(attended: Tensor, log2_mass: Tensor, sinks: Tensor) -> Tensor:
    """The tokens keep `mass / (mass + exp(sink))` of the softmax."""
    tokens, heads, width = attended.shape
    out = attended.new_empty(attended.shape)
    rows = TILE.rows(width)
    _apply_sinks[(tokens, blocks(heads, rows))](
        attended.contiguous(),
        log2_mass.contiguous(),
        sinks,
        out,
        HEADS=heads,
        WIDTH=width,
        ROWS=rows,
        BLOCK=power_of_two(width),
        num_warps=TILE.warps,
    )
    return out


@triton.jit
def _apply_sinks(
    attended,
    log2_mass,
    sinks,
    out,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mass = tl.load(log2_mass + token * HEADS + head, head < HEADS, 0.0) * _LN_2
    share = tl.sigmoid(mass - tl.load(sinks + head, head < HEADS, 0.0))
    index, inside = (token * HEADS + head) * WIDTH + column, (head < HEADS) & (column < WIDTH)
    tl.store(out + index, tl.load(attended + index, inside, 0.0).to(tl.float32) * share, inside)
