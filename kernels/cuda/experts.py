"""A mixture of experts in Triton: route, group the picks by expert, multiply, and mix.

All of it stays on the device, in arrays whose sizes the host knows, so a graph can capture it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda import fp8
from tailrace.kernels.cuda.fp8 import Fp8Matrix, fp8_product
from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.product import (
    LARGE,
    MEDIUM,
    NO_PARTS,
    SMALL,
    Tile,
    Tiles,
    activate,
    matrix_arguments,
    product,
    relu2,
    store,
    tile_for,
)
from tailrace.kernels.cuda.rounding import rounded
from tailrace.kernels.interface.experts import NO_EXPERT, Expert, ExpertShape, Router, Routing
from tailrace.kernels.interface.packed import Matrix, Packed, Packing, copy_matrix, empty_matrix

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_ROUTE_ROWS = 4  # One for each warp: the turns cannot overlap, so each must be short.
_GROUP_BLOCK, _GROUP_WARPS = 4096, 8  # Each block of picks costs a wait for memory.
_MIXED_AT_ONCE = 1024


class ExpertPlan(NamedTuple):
    """How a bank runs a step. It goes by the step's size alone, so that all banks sum alike."""

    tiles: Tiles  # The tokens are spread over the experts, so each has far fewer.
    unsorted: int = 0  # With up to so many picks (a power of two), each tile finds its own.
    fp8: bool = False  # Rounds the activations, for the 8-bit tensor cores.


BASIC_PLAN = ExpertPlan({0: SMALL, 129: MEDIUM})
# Even when it is mostly empty, a tile of 128 rows takes about as long as reading its weights.
PLAN = ExpertPlan({0: SMALL, 129: MEDIUM, 513: LARGE}, unsorted=128)
FP8_PLAN = ExpertPlan({0: fp8.SMALL, 129: fp8.MEDIUM, 513: fp8.LARGE}, unsorted=128, fp8=True)


def route(logits: Tensor, router: Router) -> Routing:
    tokens, width = logits.shape
    experts = logits.new_empty(tokens, router.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, router.top_k, dtype=torch.float32)
    held = router.local
    _route[(blocks(tokens, _ROUTE_ROWS),)](
        logits,
        logits.stride(),
        router.bias,
        router.scales,
        experts,
        weights,
        tokens,
        WIDTH=width,
        FIRST=held.start,
        END=held.stop,
        TOP_K=router.top_k,
        NORMALIZE=router.normalize,
        SCORING=router.scoring,
        GROUPS=router.groups,
        TOP_GROUPS=router.top_groups,
        ROWS=_ROUTE_ROWS,
        BLOCK=power_of_two(width),
    )
    return Routing(experts, weights)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits,
    strides,
    bias,
    scales,
    experts,
    weights,
    tokens,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    x = tl.load(logits + token * strides[0] + column * strides[1], inside, 0.0).to(tl.float32)
    x = tl.where(column < WIDTH, x, -float("inf"))
    weight = _scores(x, SCORING)
    score = weight
    if bias is not None:
        score += tl.load(bias + column, column < WIDTH, 0.0)
    score = tl.where(score == score, score, -float("inf"))  # NaN would match no column below.
    if TOP_GROUPS < GROUPS:
        score = _in_best_groups(score, column, WIDTH // GROUPS, GROUPS, TOP_GROUPS, BLOCK)
    rank = tl.full((ROWS, BLOCK), TOP_K, tl.int32)
    for turn in range(TOP_K):
        pick = _highest(score, inside & (rank == TOP_K), column, BLOCK)[1]
        rank = tl.where(column == pick, turn, rank)
    picked = rank < TOP_K
    if NORMALIZE:
        weight /= tl.sum(tl.where(picked, weight, 0.0), 1)[:, None] + 1e-20
    if scales is not None:
        weight *= tl.load(scales + column, column < WIDTH, 0.0)
    expert = tl.where((column >= FIRST) & (column < END), column - FIRST, _NO_EXPERT)
    tl.store(experts + token * TOP_K + rank, expert, picked)
    tl.store(weights + token * TOP_K + rank, weight, picked)


def route_by_token(logits: Tensor, tokens: Tensor, table: Tensor, router: Router) -> Routing:
    experts = logits.new_empty(len(logits), router.top_k, dtype=torch.int32)
    weights = logits.new_empty(len(logits), router.top_k, dtype=torch.float32)
    _route_by_token[(len(logits),)](
        logits,
        logits.stride(),
        tokens,
        table.contiguous(),
        router.scales,
        experts,
        weights,
        WIDTH=logits.shape[1],
        FIRST=router.local.start,
        END=router.local.stop,
        TOP_K=router.top_k,
        NORMALIZE=router.normalize,
        SCORING=router.scoring,
        PICKS=power_of_two(router.top_k),
        BLOCK=power_of_two(logits.shape[1]),
    )
    return Routing(experts, weights)


@triton.jit
def _route_by_token(
    logits,
    strides,
    tokens,
    table,
    scales,
    experts,
    weights,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    PICKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, rank = tl.program_id(0).to(tl.int64), tl.arange(0, PICKS)
    column = tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + token * strides[0] + column * strides[1], column < WIDTH, -float("inf"))
    pick = tl.load(table + tl.load(tokens + token) * TOP_K + rank, rank < TOP_K, -1)
    weight = tl.sum(tl.where(column == pick[:, None], _scores(x.to(tl.float32), SCORING), 0.0), 1)
    if NORMALIZE:
        weight /= tl.sum(weight, 0) + 1e-20
    if scales is not None:
        weight *= tl.load(scales + pick, rank < TOP_K, 0.0)
    expert = tl.where((pick >= FIRST) & (pick < END), pick - FIRST, _NO_EXPERT)
    tl.store(experts + token * TOP_K + rank, expert, rank < TOP_K)
    tl.store(weights + token * TOP_K + rank, weight, rank < TOP_K)


@triton.jit
def _scores(x, SCORING: tl.constexpr):
    if SCORING == "softmax":
        mass = tl.exp(x - tl.max(x, 1)[:, None])
        scores = mass / tl.sum(mass, 1)[:, None]
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    else:
        small = tl.exp(-tl.abs(x))
        # The series of `log(1 + small)`, where the sum would round most of `small` away.
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        softplus = tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
        scores = tl.sqrt(softplus)
    return scores


@triton.jit
def _highest(score, among, column, BLOCK: tl.constexpr):
    """Each row's best score, and the first column that has it."""
    best = tl.max(tl.where(among, score, -float("inf")), 1)[:, None]
    return best, tl.min(tl.where(among & (score == best), column, BLOCK), 1)[:, None]


@triton.jit
def _in_best_groups(
    score, column, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr
):
    group = column // SIZE
    sums = tl.zeros_like(score)  # Each column has its group's.
    for index in range(GROUPS):
        best, first = _highest(score, group == index, column, BLOCK)
        second = tl.max(tl.where((group == index) & (column != first), score, -float("inf")), 1)
        sums = tl.where(group == index, best + second[:, None], sums)
    kept = tl.zeros(score.shape, tl.int1)
    for _ in range(TOP):
        leader = _highest(sums, (group < GROUPS) & ~kept, column, BLOCK)[1]
        kept |= group == leader // SIZE
    return tl.where(kept, score, -float("inf"))


class ExpertGroups(NamedTuple):
    """A step's picks, sorted by expert and cut into tiles."""

    order: Tensor  # Indices into the flattened picks, by slot. Those of `NO_EXPERT` are left out.
    tiles: Tensor  # Rows of a slot, and a range of `order` of which a tile takes the first `rows`.


def group(slots: Tensor, bank_size: int, rows: int) -> ExpertGroups:
    """Some tiles have an empty range."""
    picks = slots.numel()
    order = slots.new_empty(picks, dtype=torch.int32)
    tiles = order.new_empty(min(picks, picks // rows + bank_size), 3)
    _group[(bank_size,)](
        slots.contiguous(),
        order,
        tiles,
        picks,
        len(tiles),
        rows,
        BLOCK=_GROUP_BLOCK,
        num_warps=_GROUP_WARPS,
    )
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


# Where an up matrix finds its gate. Packed alike, their rows alternate, so that a tile holds pairs.
# Otherwise the gate's product is taken first, and waits in the output. With no gate, it is its own.
_Gate = Literal["pairs", "output", "relu2"] | None


class _ExpertProjection(NamedTuple):
    outputs: int
    matrices: Matrix  # The rows of one slot after those of another.
    biases: Tensor | None
    gate: _Gate

    def fill(self, slot: int, matrices: Sequence[Matrix], biases: Sequence[Tensor] | None) -> None:
        """Rows of those given alternate."""
        for index, matrix in enumerate(matrices):
            rows = slice(slot * self.outputs + index, (slot + 1) * self.outputs, len(matrices))
            copy_matrix(self.matrices[rows], matrix)
            if self.biases is not None:
                assert biases is not None
                self.biases[rows].copy_(biases[index])


class GroupedExpertBank:
    """An `ExpertBank` that runs as two grouped products, whatever the routing."""

    def __init__(
        self,
        shape: ExpertShape,
        slots: int,
        device: torch.device,
        dtype: torch.dtype,
        plan: ExpertPlan = PLAN,
    ) -> None:
        def projection(
            packing: Packing | None, outputs: int, inputs: int, gate: _Gate = None
        ) -> _ExpertProjection:
            matrices = empty_matrix(packing, slots * outputs, inputs, device, dtype)
            biases = torch.empty(len(matrices), device=device, dtype=dtype) if shape.bias else None
            return _ExpertProjection(outputs, matrices, biases, gate)

        self._shape = shape
        self._slots = slots
        self._plan = plan
        (gate, up, down), inner, hidden = shape.packings, shape.inner, shape.hidden
        if not shape.gated:
            self._up = [projection(up, inner, hidden, "relu2")]
        elif gate == up:
            self._up = [projection(gate, 2 * inner, hidden, "pairs")]
        else:
            self._up = [projection(gate, inner, hidden), projection(up, inner, hidden, "output")]
        self._down = projection(down, hidden, inner)
        self._compiled = False

    def load(self, slot: int, expert: Expert) -> None:
        matrices = [x for x in (expert.gate, expert.up, expert.down) if x is not None]
        bounds = pairwise((0, len(matrices) - 1, len(matrices)) if len(self._up) == 1 else range(4))
        for projection, (first, end) in zip((*self._up, self._down), bounds, strict=True):
            projection.fill(slot, matrices[first:end], expert.biases and expert.biases[first:end])

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        plan, slots = self._plan, slots.contiguous()
        if not self._compiled:  # Or a later step of another size would wait.
            self._compile(x[:0], slots[:0], out[:0])
        tile = tile_for(plan.tiles, len(x))
        is_few = 0 < slots.numel() <= plan.unsorted
        self._run(x, slots, out, tile, None if is_few else group(slots, self._slots, tile.rows))
        return out

    def _compile(self, x: Tensor, slots: Tensor, out: Tensor) -> None:
        groups = group(slots, self._slots, 1)
        for tile in self._plan.tiles.values():
            self._run(x, slots, out, tile, groups)
        if self._plan.unsorted:
            self._run(x, slots, out, self._plan.tiles[0], None)
        self._compiled = True

    def _run(
        self, x: Tensor, slots: Tensor, out: Tensor, tile: Tile, groups: ExpertGroups | None
    ) -> None:
        clamped = self._shape.clamped and tuple(self._shape.clamped)
        order, tiles = groups or (slots, None)
        picks = slots.numel()

        def project(by: _ExpertProjection, x: Tensor, out: Tensor, picks_per_row: int) -> None:
            if self._plan.fp8:
                assert isinstance(by.matrices, Packed)
                (x, token_scales), matrix = rounded(x), Fp8Matrix.of(by.matrices).arguments()
            else:
                x, token_scales, matrix = x.contiguous(), None, matrix_arguments(by.matrices)
            count = picks if tiles is None else len(tiles)
            _grouped_product[(count * blocks(by.outputs, tile.columns),)](
                x,
                token_scales,
                by.biases,
                out,
                out.stride(0),
                order,
                tiles,
                picks,
                picks_per_row,
                UNSORTED=self._plan.unsorted if tiles is None else None,
                OUTPUTS=by.outputs,
                INPUTS=by.matrices.shape[1],
                GATE=by.gate,
                CLAMPED=clamped,
                GELU=self._shape.gelu,
                STAGES=tile.stages,
                **NO_PARTS | matrix,
                **tile.arguments(x.itemsize),
            )

        inner = x.new_empty(picks, self._shape.inner)
        for projection in self._up:
            project(projection, x, inner, picks_per_row=slots.shape[1])
        project(self._down, inner, out.view(picks, self._shape.hidden), picks_per_row=1)


@triton.jit(do_not_specialize=["picks", "picks_per_row"], do_not_specialize_on_alignment=["order"])
def _grouped_product(
    x,
    token_scales,
    biases,
    out,
    out_stride,
    order,
    tiles,
    picks,
    picks_per_row,
    matrix,
    scales,
    zeros,
    row_scales,
    minimums,
    subscales,
    FORMAT: tl.constexpr,
    UNSORTED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    CLAMPED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """With no `tiles`, `order` holds each pick's slot."""
    # Programs that run together share rows of `x` and an expert, which the cache then holds.
    across = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, block = tl.program_id(0) // across, tl.program_id(0) % across
    if tiles is None:
        slot, count, pick = _unsorted_tile(order, picks, tile, ROWS, UNSORTED)
    else:
        slot, count, pick = _sorted_tile(order, tiles + 3 * tile, ROWS)
    if count <= 0:
        return
    live, first = tl.arange(0, ROWS) < count, slot.to(tl.int64) * OUTPUTS
    token = (pick // picks_per_row).to(tl.int64)
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    row, wanted = first + column, column < OUTPUTS
    if token_scales is None:
        rows = x + token * INPUTS
        total = product(
            rows,
            live,
            matrix,
            scales,
            zeros,
            row_scales,
            minimums,
            subscales,
            row,
            wanted,
            0,
            INPUTS,
            INPUTS,
            DEPTH,
            FORMAT,
        )
    else:
        total = fp8_product(
            x, token_scales, token, live, matrix, scales, row, wanted, INPUTS, DEPTH, STAGES, FORMAT
        )
    if biases is not None:
        biases += first
    targets = out + pick.to(tl.int64) * out_stride
    if GATE == "relu2":
        total = relu2(total)
    if GATE == "output":
        places, inside = targets[:, None] + column[None, :], live[:, None] & wanted[None, :]
        if biases is not None:
            total += tl.load(biases + column, wanted, 0.0).to(tl.float32)[None, :]
        gate = tl.load(places, inside, 0.0).to(tl.float32)
        tl.store(places, activate(gate, total, CLAMPED, GELU), inside)
    else:
        store(total, targets, live, biases, block, OUTPUTS, GATE == "pairs", CLAMPED, GELU)


@triton.jit
def _sorted_tile(order, tile, ROWS: tl.constexpr):
    """A slot, how many picks it has left, and the first `ROWS` of those."""
    slot, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    entry = first + tl.arange(0, ROWS)
    return slot, end - first, tl.load(order + entry, entry < end, 0)


@triton.jit
def _unsorted_tile(slots, picks, own, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """As `_sorted_tile`, from pick `own` on. Of a slot's picks, one in `ROWS` starts a tile."""
    index = tl.arange(0, BLOCK)
    slot = tl.load(slots + own)
    same = tl.load(slots + index, index < picks, _NO_EXPERT) == slot
    earlier = tl.sum((same & (index < own)).to(tl.int32), 0)
    ours = (same & (index >= own)).to(tl.int32)
    # The pick of row `r` is preceded by all that have at most `r` of ours up to themselves.
    before = tl.cumsum(ours, 0)[None, :] <= tl.arange(0, ROWS)[:, None]
    starts = (slot != _NO_EXPERT) & (earlier % ROWS == 0)
    return slot, tl.where(starts, tl.sum(ours, 0), 0), tl.sum(before.to(tl.int32), 1)


def mix(outputs: Tensor, routing: Routing) -> Tensor:
    tokens, top_k, width = outputs.shape
    out = outputs.new_empty(tokens, width)
    block = min(power_of_two(width), _MIXED_AT_ONCE)
    rows = _MIXED_AT_ONCE // block
    _mix[(blocks(tokens, rows), blocks(width, block))](
        outputs,
        outputs.stride(),
        routing.experts.contiguous(),
        routing.weights.contiguous(),
        out,
        tokens,
        TOP_K=top_k,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for k in tl.static_range(TOP_K):
        used = tl.load(experts + token * TOP_K + k, token < tokens, _NO_EXPERT) != _NO_EXPERT
        output = tl.load(outputs + offset(strides, token, k, column), used & (column < WIDTH), 0.0)
        total += output.to(tl.float32) * tl.load(weights + token * TOP_K + k, used, 0.0)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))
