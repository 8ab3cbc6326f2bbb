"""Mamba-2's selective scan in Triton: short spans token by token, and prompts in chunks.

It is DeltaNet's recurrence without the correction of what a key recalls. So a chunk has no system
to solve, and is four products on the tensor cores.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.delta_chunks import SCAN_TILE, Prompts, ScanTile
from tailrace.kernels.cuda.delta_net import DeltaStep, prompt_spans
from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.cuda.recurrent import state_cells, time_step
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Decay
from tailrace.kernels.interface.state import Cache, HeadMatrices, SequenceMetadata
from tailrace.kernels.reference.attention import ReferenceMetadata

_CHUNK = 64
_COLUMNS = 16
_SMALLEST_PRODUCT = 16  # Of each side of `tl.dot`.
_PROBE_SHORT = (1, 5, 2)


class ScanOperands(NamedTuple):
    """The arguments of `AttentionMetadata.selective_scan`."""

    x: Tensor
    b: Tensor
    c: Tensor
    dt: Tensor
    decay: Decay
    skip: Tensor

    def arguments(self) -> list[object]:
        """For a kernel: each activation and its strides, then the constants."""
        return [*(each for x in self[:4] for each in (x, x.stride())), *self.decay, self.skip]

    def sizes(self) -> dict[str, int]:
        (_, heads, head_dim), (_, groups, state_size) = self.x.shape, self.b.shape
        return {
            "HEADS": heads,
            "SHARING": heads // groups,
            "STATE": state_size,
            "HEAD_DIM": head_dim,
            "ROWS": max(power_of_two(state_size), _SMALLEST_PRODUCT),
        }


Scan = Callable[[ScanOperands, Tensor, SlotTables, DeltaStep, Tensor], None]


class MambaKernels:
    """The fastest `Scan` that is right for each shape of layer, found when the warm-up meets it."""

    def __init__(self) -> None:
        self._scans: dict[tuple[torch.Size, torch.Size], Scan] = {}

    def run(
        self, x: ScanOperands, states: Tensor, slots: SlotTables, step: DeltaStep, out: Tensor
    ) -> None:
        shape = x.x.shape[1:], x.b.shape[1:]
        if shape not in self._scans:
            self._scans[shape] = _choose(x)
        self._scans[shape](x, states, slots, step, out)


def _choose(x: ScanOperands) -> Scan:
    def is_right(name: str, scan: Scan, spans: list[SequenceMetadata]) -> bool:
        return passes(name, partial(_results, scan, x, spans))

    prompts = prompt_spans()
    short = [span._replace(length=n) for span, n in zip(prompts, _PROBE_SHORT, strict=True)]
    if not is_right("mamba_tokens", _by_token, short):
        return _in_torch
    has_tensor_cores = torch.cuda.get_device_capability(x.x.device) >= (8, 0)
    if has_tensor_cores and is_right("mamba_chunks", _by_length, prompts):
        return _by_length
    return _by_token


def _by_length(
    x: ScanOperands, states: Tensor, slots: SlotTables, step: DeltaStep, out: Tensor
) -> None:
    for prompts in step.prompts:
        scan_chunks(x, states, slots, prompts, out)
    if step.longest_other != 0:
        scan_tokens(x, states, slots, out, step.longest_other)


def _by_token(
    x: ScanOperands, states: Tensor, slots: SlotTables, step: DeltaStep, out: Tensor
) -> None:
    scan_tokens(x, states, slots, out)


def _in_torch(
    x: ScanOperands, states: Tensor, slots: SlotTables, step: DeltaStep, out: Tensor
) -> None:
    """It reads the spans back, so a step of short ones can no longer be a graph."""
    lengths = (end - first for first, end in pairwise(slots.token_offsets.tolist()))
    each = zip(lengths, slots.sources.tolist(), slots.targets.tolist(), strict=True)
    spans = [SequenceMetadata(0, length, (), (), *pair) for length, *pair in each if length]
    cache = Cache(HeadMatrices(states.shape[1:]), states)
    result = ReferenceMetadata(spans, 1, out.device).selective_scan(*x, cache)
    out[: len(result)] = result


def _results(
    scan: Scan, like: ScanOperands, spans: list[SequenceMetadata]
) -> tuple[list[Tensor], list[Tensor]]:
    """Its outputs and states, then the reference's."""
    generator, device = torch.Generator().manual_seed(0), like.x.device
    (_, heads, head_dim), tokens = like.x.shape, sum(span.length for span in spans)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device)

    # With the layer's own strides, for which Triton compiles.
    x, b, c, dt = (
        part.new_empty_strided(size := (tokens, *part.shape[1:]), part.stride()).copy_(
            random(*size)
        )
        for part in like[:4]
    )
    operands = ScanOperands(x, b, c, dt, Decay(random(heads).exp() / 64, random(heads)), like.skip)
    states = random(len(spans) + 1, heads, b.shape[2], head_dim)
    states[[span.target for span in spans if span.target != span.source]] = torch.nan
    slots, step = SlotTables(*upload(slot_columns(spans), device)), DeltaStep.of(spans)
    ours, theirs = ([x.new_full(x.shape, torch.nan), states.clone()] for _ in range(2))
    scan(operands, ours[1], slots, step, ours[0])
    _in_torch(operands, theirs[1], slots, step, theirs[0])
    return ours, theirs


def scan_tokens(
    x: ScanOperands, states: Tensor, slots: SlotTables, out: Tensor, longest: int | None = None
) -> None:
    """For the spans of up to `longest`, of which it learns from the device alone."""
    tokens, heads, head_dim = x.x.shape
    _mamba_tokens[(blocks(head_dim, _COLUMNS), heads, len(slots.sources))](
        *x.arguments(),
        states,
        slots.token_offsets,
        slots.sources,
        slots.targets,
        out,
        tokens if longest is None else longest,
        COLUMNS=_COLUMNS,
        num_warps=1,  # The sum of each token then needs no shared memory and no barrier.
        **x.sizes(),
    )


@triton.jit(do_not_specialize=["longest"])
def _mamba_tokens(
    x,
    x_strides,
    b,
    b_strides,
    c,
    c_strides,
    dt,
    dt_strides,
    rates,
    biases,
    skips,
    states,
    token_offsets,
    sources,
    targets,
    out,
    longest,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    STATE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head, span = tl.program_id(1), tl.program_id(2)
    token, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    if (token == end) | (end - token > longest):
        return
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_state, in_head = row < STATE, column < HEAD_DIM
    inside = in_state[:, None] & in_head[None, :]
    cells = states + state_cells(head, row, column, STATE, HEAD_DIM, False)
    source, target = tl.load(sources + span), tl.load(targets + span)
    stored = tl.where(inside, source, -1) >= 0
    state = tl.load(cells + source * (HEADS * STATE * HEAD_DIM), stored, 0.0)
    rate, bias, skip = tl.load(rates + head), tl.load(biases + head), tl.load(skips + head)
    group = head // SHARING
    while token < end:
        value = tl.load(x + offset(x_strides, token, head, column), in_head, 0.0).to(tl.float32)
        key = tl.load(b + offset(b_strides, token, group, row), in_state, 0.0).to(tl.float32)
        query = tl.load(c + offset(c_strides, token, group, row), in_state, 0.0).to(tl.float32)
        step = time_step(tl.load(dt + token * dt_strides[0] + head * dt_strides[1]), bias)
        state = state * tl.exp(-rate * step) + key[:, None] * (step * value)[None, :]
        answer = tl.sum(query[:, None] * state, 0) + skip * value
        tl.store(out + (token * HEADS + head) * HEAD_DIM + column, answer, in_head)
        token += 1
    tl.debug_barrier()
    tl.store(cells + target * (HEADS * STATE * HEAD_DIM), state, inside)


def scan_chunks(
    x: ScanOperands,
    states: Tensor,
    slots: SlotTables,
    prompts: Prompts,
    out: Tensor,
    tile: ScanTile = SCAN_TILE,
) -> None:
    """All but `prompts` are the whole step's."""
    _, heads, head_dim = x.x.shape
    _mamba_chunks[(blocks(head_dim, tile.columns), heads, len(prompts.lengths))](
        *x.arguments(),
        states,
        slots.token_offsets,
        slots.sources,
        slots.targets,
        out,
        prompts.first_span,
        COLUMNS=tile.columns,
        CHUNK=_CHUNK,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **x.sizes(),
    )


@triton.jit(do_not_specialize=["first_span"])
def _mamba_chunks(
    x,
    x_strides,
    b,
    b_strides,
    c,
    c_strides,
    dt,
    dt_strides,
    rates,
    biases,
    skips,
    states,
    token_offsets,
    sources,
    targets,
    out,
    first_span,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    STATE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    head, span = tl.program_id(1), first_span + tl.program_id(2)
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_state, in_head = (row < STATE)[None, :], (column < HEAD_DIM)[None, :]
    inside = (row < STATE)[:, None] & in_head
    cells = states + state_cells(head, row, column, STATE, HEAD_DIM, False)
    source, target = tl.load(sources + span), tl.load(targets + span)
    stored = tl.where(inside, source, -1) >= 0
    state = tl.load(cells + source * (HEADS * STATE * HEAD_DIM), stored, 0.0)
    rate, bias, skip = tl.load(rates + head), tl.load(biases + head), tl.load(skips + head)
    begin = tl.load(token_offsets + span)
    length = (tl.load(token_offsets + span + 1) - begin).to(tl.int32)
    half: tl.constexpr = x.dtype.element_ty
    place, group = tl.arange(0, CHUNK), head // SHARING
    for done in range(0, length, CHUNK):
        token, live = begin + done + place, place < length - done
        at, taken = token[:, None], live[:, None]
        value = tl.load(x + offset(x_strides, at, head, column[None, :]), taken & in_head, 0.0)
        key = tl.load(b + offset(b_strides, at, group, row[None, :]), taken & in_state, 0.0)
        query = tl.load(c + offset(c_strides, at, group, row[None, :]), taken & in_state, 0.0)
        time = tl.load(dt + token * dt_strides[0] + head * dt_strides[1], live, 0.0)
        step = tl.where(live, time_step(time, bias), 0.0)
        # The floor keeps the sums small enough for their differences to be exact to 1e-4.
        logs = tl.maximum(-rate * step, -23.0)
        log_decay, whole = tl.cumsum(logs, 0), tl.sum(logs, 0)
        gaps = log_decay[:, None] - log_decay[None, :]
        between = tl.where(place[:, None] >= place[None, :], tl.exp(gaps), 0.0)
        scores = (tl.dot(query, tl.trans(key)) * between * step[None, :]).to(half)
        recalled = tl.exp(log_decay)[:, None] * tl.dot(query, state.to(half))
        answer = tl.dot(scores, value, recalled) + skip * value.to(tl.float32)
        tl.store(out + (at * HEADS + head) * HEAD_DIM + column[None, :], answer, taken & in_head)
        lasting = value.to(tl.float32) * (step * tl.exp(whole - log_decay))[:, None]
        state = tl.dot(tl.trans(key), lasting.to(half), state * tl.exp(whole))
    tl.debug_barrier()
    tl.store(cells + target * (HEADS * STATE * HEAD_DIM), state, inside)
