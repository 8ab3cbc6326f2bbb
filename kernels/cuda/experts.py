"""A bank of experts, run as two grouped products whatever the routing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.decode import matrix_arguments
from tailrace.kernels.cuda.group import ExpertGroups, group
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.product import MEDIUM, SMALL, Tile, product, store
from tailrace.kernels.experts import Expert, ExpertShape
from tailrace.kernels.packed import Matrix, copy_matrix, empty_matrix

_FEW_TOKENS = 128  # They are spread over the experts, so each has far fewer.


class _ExpertProjection(NamedTuple):
    outputs: int
    matrices: Matrix  # The rows of one slot after those of another.
    biases: Tensor | None
    gated: bool  # Rows of the gate and of the up matrix alternate, so that a tile holds pairs.


class GroupedExpertBank:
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
