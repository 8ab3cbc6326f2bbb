"""A mixture of experts in Triton: route, group the picks by expert, multiply, and mix.

All of it stays on the device, in arrays whose sizes the host knows, so a graph can capture it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two, rows_at_once
from tailrace.kernels.cuda.product import MEDIUM, SMALL, Tile, matrix_arguments, product, store
from tailrace.kernels.interface.backend import NO_EXPERT, Expert, ExpertShape, Router, Routing
from tailrace.kernels.interface.packed import Matrix, copy_matrix, empty_matrix

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_BLOCK = 1024
_FEW_TOKENS = 128  # They are spread over the experts, so each has far fewer.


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


class ExpertGroups(NamedTuple):
    """A step's picks, sorted by expert and cut into tiles."""

    order: Tensor  # Indices into the flattened picks, by slot. Those of `NO_EXPERT` are left out.
    tiles: Tensor  # Rows of a slot, and a range of `order` of which a tile takes the first `rows`.


def group(slots: Tensor, bank_size: int, rows: int) -> ExpertGroups:
    """Some tiles have an empty range."""
    picks = slots.numel()
    order = slots.new_empty(picks, dtype=torch.int32)
    tiles = order.new_empty(min(picks, picks // rows + bank_size), 3)
    _group[(bank_size,)](slots.contiguous(), order, tiles, picks, len(tiles), rows, BLOCK=_BLOCK)
    return ExpertGroups(order, tiles)


@triton.jit(do_not_specialize=["picks", "tile_count", "rows"])
def _group(slots, order, tiles, picks, tile_count, rows, BLOCK: tl.constexpr):
    slot = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, picks, BLOCK):
        chosen = tl.load(slots + base + lane, base + lane < picks, -1)
        earlier += ((chosen >= 0) & (chosen < slot)).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for base in range(0, picks, BLOCK):
        ours = (tl.load(slots + base + lane, base + lane < picks, -1) == slot).to(tl.int32)
        tl.store(order + end + tl.cumsum(ours, 0) - 1, base + lane, ours != 0)
        end += tl.sum(ours, 0)
    # Both a tile for each pick, and a spare tile for each slot, leave room for the slots before.
    # So no program needs another's count.
    first_tile = tl.minimum(first, first // rows + slot)
    end_tile = tl.minimum(end, end // rows + slot + 1)
    end_tile = tl.where(slot == tl.num_programs(0) - 1, tile_count, end_tile)
    for base in range(first_tile, end_tile, BLOCK):
        tile = base + lane
        tl.store(tiles + 3 * tile, slot, tile < end_tile)
        tl.store(tiles + 3 * tile + 1, first + (tile - first_tile) * rows, tile < end_tile)
        tl.store(tiles + 3 * tile + 2, end, tile < end_tile)


class _ExpertProjection(NamedTuple):
    outputs: int
    matrices: Matrix  # The rows of one slot after those of another.
    biases: Tensor | None
    gated: bool  # Rows of the gate and of the up matrix alternate, so that a tile holds pairs.


class GroupedExpertBank:
    """An `ExpertBank` that runs as two grouped products, whatever the routing."""

    def __init__(
        self, shape: ExpertShape, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        def projection(outputs: int, inputs: int, gated: bool) -> _ExpertProjection:
            matrices = empty_matrix(shape.packing, slots * outputs, inputs, device, dtype)
            biases = torch.empty(len(matrices), device=device, dtype=dtype) if shape.bias else None
            return _ExpertProjection(outputs, matrices, biases, gated)

        self._shape = shape
        self._slots = slots
        self._up = projection(2 * shape.inner, shape.hidden, gated=True)
        self._down = projection(shape.hidden, shape.inner, gated=False)
        self._compiled = False

    def load(self, slot: int, expert: Expert) -> None:
        def fill(up: Matrix, down: Matrix, parts: tuple[Matrix, Matrix, Matrix]) -> None:
            pairs = up[slot * self._up.outputs : (slot + 1) * self._up.outputs]
            last = down[slot * self._down.outputs : (slot + 1) * self._down.outputs]
            for place, part in zip((pairs[::2], pairs[1::2], last), parts, strict=True):
                copy_matrix(place, part)

        fill(self._up.matrices, self._down.matrices, (expert.gate, expert.up, expert.down))
        if self._up.biases is not None and self._down.biases is not None:
            assert expert.biases is not None
            fill(self._up.biases, self._down.biases, expert.biases)

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        x, inner = x.contiguous(), x.new_empty(slots.numel(), self._shape.inner)
        rows = out.view(-1, out.shape[-1])

        def run(groups: ExpertGroups, tile: Tile) -> None:
            self._project(self._up, x, inner, groups, tile, picks_per_row=slots.shape[1])
            self._project(self._down, inner, rows, groups, tile, picks_per_row=1)

        tile, other = (SMALL, MEDIUM) if len(x) <= _FEW_TOKENS else (MEDIUM, SMALL)
        groups = group(slots, self._slots, tile.rows)
        run(groups, tile)
        if not self._compiled:  # Or a later step of another size would wait.
            run(groups._replace(tiles=groups.tiles[:0]), other)
            self._compiled = True
        return out

    def _project(
        self,
        by: _ExpertProjection,
        x: Tensor,
        out: Tensor,
        groups: ExpertGroups,
        tile: Tile,
        picks_per_row: int,
    ) -> None:
        limit, alpha = self._shape.clamped or (None, None)
        _grouped_product[(len(groups.tiles) * blocks(by.outputs, tile.columns),)](
            x,
            by.biases,
            out,
            out.stride(0),
            groups.order,
            groups.tiles,
            PICKS_PER_ROW=picks_per_row,
            OUTPUTS=by.outputs,
            INPUTS=by.matrices.shape[1],
            GATED=by.gated,
            LIMIT=limit,
            ALPHA=alpha,
            **matrix_arguments(by.matrices),
            **tile.arguments(x.itemsize),
        )


@triton.jit
def _grouped_product(
    x,
    biases,
    out,
    out_stride,
    order,
    tiles,
    matrix,
    scales,
    zeros,
    row_scales,
    FORMAT: tl.constexpr,
    PICKS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Programs that run together share rows of `x` and an expert, which the cache then holds.
    across = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, block = tiles + 3 * (tl.program_id(0) // across), tl.program_id(0) % across
    slot, first, end = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if first >= end:
        return
    entry = first + tl.arange(0, ROWS)
    live = entry < end
    pick = tl.load(order + entry, live, 0).to(tl.int64)
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    total = product(
        x + pick // PICKS_PER_ROW * INPUTS,
        live,
        matrix,
        scales,
        zeros,
        row_scales,
        slot * OUTPUTS + column,
        column < OUTPUTS,
        0,
        INPUTS,
        INPUTS,
        DEPTH,
        FORMAT,
    )
    if biases is not None:
        biases += slot * OUTPUTS
    store(total, out + pick * out_stride, live, biases, block, OUTPUTS, GATED, LIMIT, ALPHA)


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
