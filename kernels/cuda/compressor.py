"""The compressor in Triton. Its slots are the reference's, which is the plainer kernel behind it.

Each entry is pooled by the program of the token that completes it, so a prompt takes no more turns
than a decode. The kernels learn a step's spans from the device alone.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.probing import Results, passes
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata
from tailrace.kernels.reference import compressor as plain

_LOWEST = tl.constexpr(plain.LOWEST)
_TILE = 4096  # Elements of one series of an entry's tokens.


def compress(
    values: Tensor,
    gates: Tensor,
    bias: Tensor,
    positions: Tensor,
    states: Tensor,
    slots: SlotTables,
) -> Tensor:
    """By the faster kernel that serves. The first call, which a warm-up makes, finds that out."""
    kernel = tiled if _tiled_serves(values.device, values.dtype, bias.shape) else plain.compress
    return kernel(values, gates, bias, positions, states, *slots)


def tiled(
    values: Tensor, gates: Tensor, bias: Tensor, positions: Tensor, states: Tensor, *tables: Tensor
) -> Tensor:
    (stride, series, width), slots = bias.shape, SlotTables(*tables)
    rows = power_of_two(stride)
    block = min(power_of_two(width), max(_TILE // rows, 1))
    tokens = values, values.stride(), gates, gates.stride(), bias.contiguous(), positions
    spans = states, slots.token_offsets, slots.sources
    sizes = {"STRIDE": stride, "SERIES": series, "WIDTH": width, "ROWS": rows, "BLOCK": block}
    out = values.new_empty(len(values), width)
    _compress[(len(values), blocks(width, block))](*tokens, *spans, slots.token_spans, out, **sizes)
    # A launch of its own, since a span's target may be the source that other programs read.
    _store_open[(len(slots.sources), blocks(width, block))](*tokens, *spans, slots.targets, **sizes)
    return out


@cache
def _tiled_serves(device: torch.device, dtype: torch.dtype, size: torch.Size) -> bool:
    return passes("compressor", partial(_compare, device, dtype, size))


def _compare(device: torch.device, dtype: torch.dtype, size: torch.Size) -> tuple[Results, Results]:
    """Stops just short of an entry's end, and then goes on in place to the end of the next."""
    stride, series, width = size
    drawn = torch.randn(3, 2 * stride, series, width, generator=torch.Generator().manual_seed(0))
    (values, gates), bias = drawn[:2].to(device, dtype), drawn[2, :stride].to(device)
    results: tuple[list[Tensor], list[Tensor]] = [], []
    kernels: list[Callable[..., Tensor]] = [tiled, plain.compress]
    for kernel, found in zip(kernels, results, strict=True):
        states = bias.new_full((1, *Recurrent.of_compressor(series, width).size), torch.nan)
        for start, end, source in (0, stride - 1, NOWHERE), (stride - 1, 2 * stride, 0):
            span = SequenceMetadata(start, end - start, [], source=source, target=0)
            positions, *slots = upload([range(start, end), *slot_columns([span])], device)
            found.append(
                kernel(values[start:end], gates[start:end], bias, positions, states, *slots)
            )
    return results


@triton.jit
def _compress(
    values,
    value_strides,
    gates,
    gate_strides,
    bias,
    positions,
    states,
    token_offsets,
    sources,
    token_spans,
    out,
    STRIDE: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    span = tl.load(token_spans + token)
    first, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    start = tl.load(positions + first)
    position = start + token - first
    entry = tl.zeros((BLOCK,), tl.float32)
    if (token < end) & (position % STRIDE == STRIDE - 1):
        _, mass, total = _pool(
            values, value_strides, gates, gate_strides, bias, states, tl.load(sources + span),
            first, end, start, position // STRIDE, column, STRIDE, SERIES, WIDTH, ROWS,
        )  # fmt: skip
        entry = total / mass
    tl.store(out + token * WIDTH + column, entry, column < WIDTH)


@triton.jit
def _store_open(
    values,
    value_strides,
    gates,
    gate_strides,
    bias,
    positions,
    states,
    token_offsets,
    sources,
    targets,
    STRIDE: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    span = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    if first == end:
        return
    start, source = tl.load(positions + first), tl.load(sources + span)
    # In order, since an entry moves only towards the front of a slot that is its own source.
    for ahead in tl.static_range(SERIES):
        top, mass, total = _pool(
            values, value_strides, gates, gate_strides, bias, states, source, first, end, start,
            (start + end - first) // STRIDE + ahead, column, STRIDE, SERIES, WIDTH, ROWS,
        )  # fmt: skip
        tl.debug_barrier()
        cells = states + (tl.load(targets + span) * SERIES + ahead) * 3 * WIDTH + column
        tl.store(cells, top, column < WIDTH)
        tl.store(cells + WIDTH, mass, column < WIDTH)
        tl.store(cells + 2 * WIDTH, total, column < WIDTH)


@triton.jit
def _pool(
    values,
    value_strides,
    gates,
    gate_strides,
    bias,
    states,
    source,
    first,
    end,
    start,
    entry,
    column,
    STRIDE: tl.constexpr,
    SERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """An entry as a slot holds it, after the span of rows `first` to `end`, which is at `start`."""
    ahead = entry - start // STRIDE
    cells = states + (source * SERIES + ahead) * 3 * WIDTH + column
    begun = tl.where((column < WIDTH) & (ahead < SERIES), source, -1) >= 0
    top = tl.load(cells, begun, _LOWEST)
    mass, total = tl.load(cells + WIDTH, begun, 0.0), tl.load(cells + 2 * WIDTH, begun, 0.0)
    place, across = tl.arange(0, ROWS)[:, None], column[None, :]
    used = (place < STRIDE) & (across < WIDTH)
    for series in tl.static_range(SERIES):
        row = first + (entry - (SERIES - 1 - series)) * STRIDE + place - start
        inside = used & (row >= first) & (row < end)
        value = tl.load(values + offset(value_strides, row, series, across), inside, 0.0)
        gate = tl.load(gates + offset(gate_strides, row, series, across), inside, 0.0)
        gate += tl.load(bias + (place * SERIES + series) * WIDTH + across, used, 0.0)
        gate = tl.where(inside, gate, -float("inf"))
        higher = tl.maximum(top, tl.max(gate, 0))
        fade, weight = tl.exp(top - higher), tl.exp(gate - higher[None, :])
        mass, total = mass * fade + tl.sum(weight, 0), total * fade + tl.sum(weight * value, 0)
        top = higher
    return top, mass, total
