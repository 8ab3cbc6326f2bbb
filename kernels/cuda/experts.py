"""A bank of experts, run as two grouped products whatever the routing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.group import Groups, group
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.product import STAGES, Tile, product
from tailrace.kernels.experts import Expert, ExpertShape
from tailrace.kernels.packed import Matrix, require_plain


class _Projection(NamedTuple):
    matrices: Tensor  # `[slots, outputs, inputs]`.
    biases: Tensor | None
    gated: bool  # Rows of the gate and of the up matrix alternate, so that a tile holds pairs.


class GroupedBank:
    def __init__(
        self, shape: ExpertShape, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        def projection(outputs: int, inputs: int, gated: bool) -> _Projection:
            matrices = torch.empty(slots, outputs, inputs, device=device, dtype=dtype)
            biases = matrices.new_empty(slots, outputs) if shape.bias else None
            return _Projection(matrices, biases, gated)

        self._shape = shape
        self._slots = slots
        self._up = projection(2 * shape.inner, shape.hidden, gated=True)
        self._down = projection(shape.hidden, shape.inner, gated=False)

    def load(self, slot: int, expert: Expert) -> None:
        def store(up: Tensor, down: Tensor, parts: tuple[Matrix, Matrix, Matrix]) -> None:
            for place, part in zip((up[slot, ::2], up[slot, 1::2], down[slot]), parts, strict=True):
                place.copy_(require_plain(part))

        store(self._up.matrices, self._down.matrices, (expert.gate, expert.up, expert.down))
        if self._up.biases is not None and self._down.biases is not None:
            assert expert.biases is not None
            store(self._up.biases, self._down.biases, expert.biases)

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(*slots.shape, self._shape.hidden)
        tile = Tile.of(len(x), x.itemsize)
        groups = group(slots, self._slots, tile.rows)
        inner = x.new_empty(slots.numel(), self._shape.inner)
        self._project(self._up, x.contiguous(), inner, groups, tile, picks_per_row=slots.shape[1])
        self._project(self._down, inner, out.view(-1, out.shape[-1]), groups, tile, picks_per_row=1)
        return out

    def _project(
        self,
        by: _Projection,
        x: Tensor,
        out: Tensor,
        groups: Groups,
        tile: Tile,
        picks_per_row: int,
    ) -> None:
        _, outputs, inputs = by.matrices.shape
        limit, alpha = self._shape.clamped or (None, None)
        _grouped_product[(len(groups.tiles) * blocks(outputs, tile.columns),)](
            x,
            by.matrices,
            by.biases,
            out,
            out.stride(0),
            groups.order,
            groups.tiles,
            PICKS_PER_ROW=picks_per_row,
            OUTPUTS=outputs,
            INPUTS=inputs,
            GATED=by.gated,
            LIMIT=limit,
            ALPHA=alpha,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            num_stages=STAGES,
        )


@triton.jit
def _grouped_product(
    x,
    matrices,
    biases,
    out,
    out_stride,
    order,
    tiles,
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
    rows, matrix = x + pick // PICKS_PER_ROW * INPUTS, matrices + slot * OUTPUTS * INPUTS
    total = product(rows, live, matrix, column, OUTPUTS, INPUTS, DEPTH)
    if biases is not None:
        bias = tl.load(biases + slot * OUTPUTS + column, column < OUTPUTS, 0.0)
        total += bias.to(tl.float32)[None, :]
    targets = out + pick[:, None] * out_stride
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        pair = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inner = _activate(gate, up, LIMIT, ALPHA)
        tl.store(targets + pair, inner, live[:, None] & (pair < OUTPUTS // 2))
    else:
        tl.store(targets + column[None, :], total, live[:, None] & (column[None, :] < OUTPUTS))


@triton.jit
def _activate(gate, up, LIMIT: tl.constexpr, ALPHA: tl.constexpr):
    if LIMIT is None:
        inner = gate * tl.sigmoid(gate) * up
    else:
        # Comparisons let NaN through, where `tl.minimum` would hide it.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        inner = gate * tl.sigmoid(ALPHA * gate) * (up + 1)
    return inner
