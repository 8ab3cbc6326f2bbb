"""Products with one packed matrix, and rows of it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.product import (
    LARGE,
    MEDIUM,
    SMALL,
    Tile,
    Tiles,
    matrix_arguments,
    place_in_bands,
    product,
    read_groups,
    read_row_scales,
    read_weights,
    store,
    tile_for,
)
from tailrace.kernels.interface.packed import Matrix, Packed

TILES: Tiles = {0: SMALL, 2 * SMALL.rows + 1: MEDIUM, LARGE.rows + 1: LARGE}
_PROGRAMS = 512  # A few for each multiprocessor of a large card, so that one hides another's waits.
_INPUTS_PER_ROW = 16  # With fewer in a part, its sums would take more bytes than its weights.
_BAND = 8
_SUM_ROWS, _SUM_COLUMNS = 4, 128
_EMBED_ROWS, _EMBED_DEPTH = 8, 256


def interleave(gate: Packed, up: Matrix) -> Packed:
    both = Packed.empty(gate.packing, 2 * len(gate), gate.inputs, gate.codes.device)
    both[::2].copy_(gate)
    both[1::2].copy_(up)
    return both


class PackedLinear:
    """A `Linear` of packed weights. If `gated`, rows of the gate and the up matrix alternate."""

    def __init__(
        self,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        out_dtype: torch.dtype | None = None,
        tiles: Tiles = TILES,
    ) -> None:
        self._outputs, self._inputs = weight.shape
        self._matrix = matrix_arguments(weight.contiguous())
        self._bias = None if bias is None else bias.contiguous()
        self._gated = gated
        self._out_dtype = out_dtype
        self._tiles = tiles
        self._compiled = False

    @classmethod
    def of_gate(cls, gate: Packed, up: Matrix) -> PackedLinear:
        return cls(interleave(gate, up), gated=True)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self._inputs).contiguous()
        if not self._compiled:
            for tile in self._tiles.values():  # Or a later step of another size would wait.
                self._run(rows[:0], tile)
            self._compiled = True
        out = self._run(rows, tile_for(self._tiles, len(rows)))
        return out.view(*x.shape[:-1], out.shape[1])

    def _run(self, x: Tensor, tile: Tile) -> Tensor:
        tokens, outputs = len(x), self._outputs
        out = x.new_empty(tokens, outputs // 2 if self._gated else outputs, dtype=self._out_dtype)
        length = self._part_length(tile, x.itemsize)
        parts = blocks(self._inputs, length)
        whole = parts == 1
        sums = out if whole else x.new_empty(parts, tokens, outputs, dtype=torch.float32)
        _product[(blocks(tokens, tile.rows) * blocks(outputs, tile.columns), parts)](
            x,
            self._bias if whole else None,
            sums,
            tokens,
            OUTPUTS=outputs,
            INPUTS=self._inputs,
            LENGTH=length,
            GATED=self._gated and whole,
            BAND=_BAND,
            **self._matrix,
            **tile.arguments(x.itemsize),
        )
        if not whole:
            _sum_parts[(blocks(tokens, _SUM_ROWS), blocks(outputs, _SUM_COLUMNS))](
                sums,
                self._bias,
                out,
                tokens,
                PARTS=parts,
                OUTPUTS=outputs,
                GATED=self._gated,
                ROWS=_SUM_ROWS,
                COLUMNS=_SUM_COLUMNS,
            )
        return out

    def _part_length(self, tile: Tile, itemsize: int) -> int:
        """Few tokens and few outputs leave a card idle, unless programs share out the inputs too.

        The parts are added in order, with no atomics, so that a step always gives the same bits.
        """
        if tile.rows >= LARGE.rows:
            return self._inputs
        wanted = _PROGRAMS // blocks(self._outputs, tile.columns)
        parts = max(1, min(wanted, self._inputs // (_INPUTS_PER_ROW * tile.rows)))
        depth = tile.depth_bytes // itemsize
        return blocks(self._inputs, parts * depth) * depth


class PackedEmbedding:
    """An `EmbeddingTable` of packed weights."""

    precision = torch.float32

    def __init__(self, weight: Packed, dtype: torch.dtype) -> None:
        weight = weight.contiguous()
        self._matrix = matrix_arguments(weight)
        self._width = weight.inputs
        self._dtype = dtype
        self._head = PackedLinear(weight, out_dtype=torch.float32)

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        out = tokens.new_empty(len(tokens), self._width, dtype=self._dtype)
        _embed[(blocks(len(tokens), _EMBED_ROWS), blocks(self._width, _EMBED_DEPTH))](
            tokens.contiguous(),
            out,
            len(tokens),
            WIDTH=self._width,
            ROWS=_EMBED_ROWS,
            DEPTH=_EMBED_DEPTH,
            **self._matrix,
        )
        if embeddings is None:
            return out
        given = embeddings[(-1 - tokens).clamp(min=0)].to(self._dtype)
        return torch.where(tokens[:, None] < 0, given, out)

    def logits(self, x: Tensor) -> Tensor:
        return self._head(x)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x,
    biases,
    out,
    tokens,
    matrix,
    scales,
    zeros,
    row_scales,
    minimums,
    subscales,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LENGTH: tl.constexpr,
    GATED: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    token, block = place_in_bands(tokens, OUTPUTS, BAND, ROWS, COLUMNS)
    part = tl.program_id(1)
    column = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live = token < tokens
    total = product(
        x + token * INPUTS,
        live,
        matrix,
        scales,
        zeros,
        row_scales,
        minimums,
        subscales,
        column,
        column < OUTPUTS,
        part * LENGTH,
        LENGTH,
        INPUTS,
        DEPTH,
        FORMAT,
    )
    targets = out + (part * tokens + token) * (OUTPUTS // 2 if GATED else OUTPUTS)
    store(total, targets, live, biases, block, OUTPUTS, GATED, None)


@triton.jit(do_not_specialize=["tokens"])
def _sum_parts(
    sums,
    biases,
    out,
    tokens,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = token < tokens
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for part in tl.static_range(PARTS):
        rows = sums + (part * tokens + token[:, None]) * OUTPUTS
        total += tl.load(rows + column, live[:, None] & (column < OUTPUTS), 0.0)
    targets = out + token * (OUTPUTS // 2 if GATED else OUTPUTS)
    store(total, targets, live, biases, block, OUTPUTS, GATED, None)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens"])
def _embed(
    tokens,
    out,
    count,
    matrix,
    scales,
    zeros,
    row_scales,
    minimums,
    subscales,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    index, base = (
        tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS),
        tl.program_id(1) * DEPTH,
    )
    row = tl.load(tokens + index, index < count, -1).to(tl.int64)
    live = row >= 0
    groups = read_groups(scales, zeros, minimums, subscales, row, live, base, WIDTH, DEPTH, FORMAT)
    row_scale = read_row_scales(row_scales, row, live)
    weights = read_weights(
        matrix, groups, row_scale, row, live, base, WIDTH, DEPTH, FORMAT, out.dtype.element_ty
    )
    column = base + tl.arange(0, DEPTH)[None, :]
    tl.store(out + index[:, None] * WIDTH + column, weights, live[:, None] & (column < WIDTH))
