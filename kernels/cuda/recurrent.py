"""Triton kernels with recurrent state: the causal convolution, and Gated DeltaNet.

For DeltaNet, a program keeps some columns of one head's state in registers over a span.

They learn a step's spans from the device alone, so a graph can capture them. An empty span touches
no state. Rows past the last span may be padding, whose results mean nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.tables import SlotTables
from tailrace.kernels.interface.backend import Convolution, Decay

_TOKENS = 8
_CHANNELS = 128
_GROUP_INPUTS = 8
_COLUMNS = 16


def convolve(
    x: Tensor,
    convolution: Convolution,
    states: Tensor,
    slots: SlotTables,
    tile: int = _TOKENS,
) -> Tensor:
    """A program takes `tile` tokens."""
    taps, group, channels = convolution.weight.shape
    out = x.new_empty(x.shape)
    inputs = min(power_of_two(group), _GROUP_INPUTS)
    block = _CHANNELS if group == 1 else _CHANNELS // 4
    _convolve[(blocks(len(x), tile), blocks(channels, block))](
        x,
        x.stride(),
        convolution.weight,
        convolution.weight.stride(),
        convolution.bias,
        states,
        slots.token_offsets,
        slots.token_spans,
        slots.sources,
        out,
        len(x),
        TAPS=taps,
        GROUP=group,
        CHANNELS=channels,
        SILU=convolution.silu,
        TOKENS=tile,
        INPUTS=inputs,
        BLOCK=block,
    )
    # A launch of its own, since a span's target may be the source that other programs read.
    _store_inputs[(len(slots.sources), blocks(channels, _CHANNELS))](
        x,
        x.stride(),
        states,
        slots.token_offsets,
        slots.sources,
        slots.targets,
        KEPT=taps - 1,
        CHANNELS=channels,
        ROWS=power_of_two(taps),
        BLOCK=_CHANNELS,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x,
    strides,
    weight,
    weight_strides,
    bias,
    states,
    token_offsets,
    token_spans,
    sources,
    out,
    tokens,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    span = tl.load(token_spans + token, token < tokens, 0)
    first, source = tl.load(token_offsets + span), tl.load(sources + span)
    terms = tl.zeros((TOKENS, INPUTS, BLOCK), tl.float32)
    for base in range(0, GROUP, INPUTS):
        member = base + tl.arange(0, INPUTS)[None, :, None]
        used = (member < GROUP) & (channel < CHANNELS)
        column, inside = channel // GROUP * GROUP + member, used & (token < tokens)
        factors = weight + member * weight_strides[1] + channel * weight_strides[2]
        for tap in tl.static_range(TAPS):
            at = token - (TAPS - 1 - tap)
            value = _input(
                x, strides, states, source, first, at, column, inside, TAPS - 1, CHANNELS
            )
            terms += value * tl.load(factors + tap * weight_strides[0], used, 0.0)
    total = tl.sum(terms, 1)[:, None, :]
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, 0.0)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channel, total, (token < tokens) & (channel < CHANNELS))


@triton.jit
def _store_inputs(
    x,
    strides,
    states,
    token_offsets,
    sources,
    targets,
    KEPT: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    span = tl.program_id(0)
    row = tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < KEPT) & (channel < CHANNELS)
    first, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    if first == end:
        return
    source, at = tl.load(sources + span), end - KEPT + row
    value = _input(x, strides, states, source, first, at, channel, inside, KEPT, CHANNELS)
    tl.debug_barrier()
    tl.store(states + (tl.load(targets + span) * KEPT + row) * CHANNELS + channel, value, inside)


@triton.jit
def _input(
    x, strides, states, source, first, at, channel, mask, KEPT: tl.constexpr, CHANNELS: tl.constexpr
):
    """Row `at` of `x`. Before the span's `first`, it comes from the state."""
    new = tl.load(x + at * strides[0] + channel * strides[1], mask & (at >= first), 0.0)
    past = states + (source * KEPT + KEPT + at - first) * CHANNELS + channel
    return new.to(tl.float32) + tl.load(past, mask & (tl.where(at < first, source, -1) >= 0), 0.0)


class DeltaOperands(NamedTuple):
    """The arguments of `AttentionMetadata.delta_rule`."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    decay: Decay

    def arguments(self) -> list[object]:
        """For a kernel: each tensor and its strides, then the decay's."""
        return [*(each for x in self[:5] for each in (x, x.stride())), *self.decay]


def delta_rule(
    x: DeltaOperands,
    states: Tensor,
    slots: SlotTables,
    out: Tensor,
    key_last: bool = False,
    longest: int | None = None,
    columns: int = _COLUMNS,
) -> None:
    """Token by token, for the spans of up to `longest`.

    A head's state is `[key_dim, value_dim]`, or with `key_last` the transpose of that.
    """
    (tokens, key_heads, key_dim), (_, heads, value_dim) = x.k.shape, x.v.shape
    _delta_rule[(blocks(value_dim, columns), heads, len(slots.sources))](
        *x.arguments(),
        states,
        slots.token_offsets,
        slots.sources,
        slots.targets,
        out,
        tokens if longest is None else longest,
        HEADS=heads,
        SHARING=heads // key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_LAST=key_last,
        ROWS=power_of_two(key_dim),
        COLUMNS=columns,
        num_warps=1,  # The sums of each token then need no shared memory and no barrier.
    )


@triton.jit(do_not_specialize=["longest"])
def _delta_rule(
    q,
    q_strides,
    k,
    k_strides,
    v,
    v_strides,
    a,
    a_strides,
    b,
    b_strides,
    rates,
    biases,
    states,
    token_offsets,
    sources,
    targets,
    out,
    longest,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head, span = tl.program_id(1), tl.program_id(2)
    token, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    if (token == end) | (end - token > longest):
        return
    row = tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = row < KEY_DIM, column < VALUE_DIM
    inside = in_key[:, None] & in_value[None, :]
    cells = states + state_cells(head, row, column, KEY_DIM, VALUE_DIM, KEY_LAST)
    source, target = tl.load(sources + span), tl.load(targets + span)
    stored = tl.where(inside, source, -1) >= 0
    state = tl.load(cells + source * (HEADS * KEY_DIM * VALUE_DIM), stored, 0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    while token < end:
        query = tl.load(q + offset(q_strides, token, head // SHARING, row), in_key, 0.0)
        key = tl.load(k + offset(k_strides, token, head // SHARING, row), in_key, 0.0)
        value = tl.load(v + offset(v_strides, token, head, column), in_value, 0.0)
        time = tl.load(a + token * a_strides[0] + head * a_strides[1])
        strength = tl.load(b + token * b_strides[0] + head * b_strides[1]).to(tl.float32)
        state *= retention(time, rate, bias)
        unit_key = _unit(key)[:, None]
        update = tl.sigmoid(strength) * (value.to(tl.float32) - tl.sum(unit_key * state, 0))
        state += unit_key * update[None, :]
        answer = tl.sum(_unit(query)[:, None] * state, 0) * KEY_DIM**-0.5
        tl.store(out + (token * HEADS + head) * VALUE_DIM + column, answer, in_value)
        token += 1
    tl.debug_barrier()
    tl.store(cells + target * (HEADS * KEY_DIM * VALUE_DIM), state, inside)


@triton.jit
def state_cells(
    head, row, column, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEY_LAST: tl.constexpr
):
    """Within a slot, as `[row, column]`: a row for each element of a key."""
    if KEY_LAST:
        cells = (head * VALUE_DIM + column[None, :]) * KEY_DIM + row[:, None]
    else:
        cells = (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    return cells


@triton.jit
def retention(a, rate, bias):
    """The share of its state that a head keeps."""
    return tl.exp(-rate * time_step(a, bias))


@triton.jit
def time_step(a, bias):
    """`softplus(a + bias)`."""
    time = a.to(tl.float32) + bias
    return tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))


@triton.jit
def _unit(x):
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 0) + 1e-6)
