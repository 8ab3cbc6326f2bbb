"""A causal convolution over each span, which begins from the inputs that its slot holds."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, power_of_two
from tailrace.kernels.cuda.tables import SlotTables
from tailrace.kernels.interface import Convolution

_TOKENS = 8
_CHANNELS = 128
_GROUP_INPUTS = 8


def convolve(x: Tensor, convolution: Convolution, states: Tensor, slots: SlotTables) -> Tensor:
    taps, group, channels = convolution.weight.shape
    out = x.new_empty(x.shape)
    inputs = min(power_of_two(group), _GROUP_INPUTS)
    block = _CHANNELS if group == 1 else _CHANNELS // 4
    _convolve[(blocks(len(x), _TOKENS), blocks(channels, block))](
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
        TOKENS=_TOKENS,
        INPUTS=inputs,
        BLOCK=block,
    )
    # A launch of its own, since a span's target may be the source that other programs read.
    _remember[(len(slots.sources), blocks(channels, _CHANNELS))](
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
def _remember(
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
    first, source = tl.load(token_offsets + span), tl.load(sources + span)
    at = tl.load(token_offsets + span + 1) - KEPT + row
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
