"""Products on the 8-bit tensor cores, of FP8 weights and activations rounded by `round_to_fp8`.

Every step rounds them, however few its tokens, so that a row's inputs do not depend on its batch.
Few tokens wait for the weights, which our narrow tiles read with more of the card than cuBLAS's
would. Many wait for the arithmetic, at which cuBLAS is better.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, overlapping, prefetch, prefetched, wait_for_inputs
from tailrace.kernels.cuda.product import Tile, Tiles, place_in_bands, store, tile_for
from tailrace.kernels.cuda.rounding import gate_and_round, rounded
from tailrace.kernels.interface.packed import FP8_GROUP, Fp8Rows, Packed

_GROUP = tl.constexpr(FP8_GROUP)
_BAND = 8

# A matrix of 4,096 outputs has only 64 narrow tiles. To fill the memory's bandwidth, each must
# have some 40 KiB of weights on their way, which is what the stages are for.
SMALL, MEDIUM = Tile(16, 64, 256, stages=5), Tile(64, 64, 128, stages=6)
LARGE = Tile(128, 128, 128, warps=8)
TILES: Tiles = {0: SMALL, 17: Tile(32, 64, 256, stages=4), 33: MEDIUM, 129: LARGE}
CUBLAS_FROM = 65  # Tokens.


class Fp8Matrix(NamedTuple):
    """The parts of a `Packed` that takes FP8 activations."""

    codes: Tensor  # `[outputs, inputs]`, float8_e4m3fn.
    scales: Tensor  # `[outputs, groups]`, or `[outputs, 1]` if its rows are uniform.

    @staticmethod
    def of(weight: Packed) -> Fp8Matrix:
        """Views."""
        scales = weight.scales[:, :1] if weight.packing.uniform_rows else weight.scales
        return Fp8Matrix(weight.codes.view(torch.float8_e4m3fn)[:, : weight.inputs], scales)

    @property
    def is_uniform(self) -> bool:
        return self.scales.shape[1] == 1

    def arguments(self) -> dict[str, Any]:
        between_groups = None if self.is_uniform else self.scales.stride(1)
        strides = self.codes.stride(0), self.scales.stride(0), between_groups
        return {"matrix": self.codes, "scales": self.scales, "FORMAT": strides}


class Fp8Linear:
    """A `Linear` that rounds its input. If `gated`, rows of the gate and the up matrix alternate.

    Steps of `cublas_from` tokens or more go to cuBLAS, if it takes their shape.
    """

    def __init__(
        self,
        weight: Packed,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        tiles: Tiles = TILES,
        cublas_from: int | None = CUBLAS_FROM,
    ) -> None:
        codes, scales = Fp8Matrix.of(weight)
        by_group = scales.new_empty(scales.shape[::-1], dtype=torch.float32).copy_(scales.T)
        self._matrix = Fp8Matrix(codes.contiguous(), by_group.T)
        self._bias = None if bias is None else bias.clone()  # A slice need not be aligned.
        self._gated = gated
        self._tiles = tiles
        self._cublas_from = cublas_from if self._suits_cublas() else None
        self._compiled = False

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            out = self(x.flatten(0, -2))
            return out.view(*x.shape[:-1], out.shape[1])
        rows, tokens = rounded(x), len(x)
        if not self._compiled:  # Or a later step of another size would wait.
            self._compile(Fp8Rows(rows.codes[:0], rows.scales[:0]), x.dtype)
        if not self._goes_to_cublas(tokens):
            return self._by_tiles(rows, tile_for(self._tiles, tokens), x.dtype)
        out = self._by_cublas(rows, x.dtype)
        return gate_and_round(out) if self._gated else out

    def _suits_cublas(self) -> bool:
        outputs, inputs = self._matrix.codes.shape
        if self._matrix.is_uniform:
            return outputs % 16 == 0 and inputs % 16 == 0
        return outputs % 16 == 0 and inputs % FP8_GROUP == 0 and self._bias is None

    def _goes_to_cublas(self, tokens: int) -> bool:
        """It reads the tokens' scales for a group 16 bytes at a time."""
        many = self._cublas_from is not None and tokens >= self._cublas_from
        return many and (self._matrix.is_uniform or tokens % 4 == 0)

    def _compile(self, nothing: Fp8Rows, dtype: torch.dtype) -> None:
        for least, tile in self._tiles.items():
            if not self._goes_to_cublas(least) or not self._matrix.is_uniform:
                self._by_tiles(nothing, tile, dtype)
        if self._gated and self._cublas_from is not None:
            gate_and_round(nothing.scales.new_empty(0, len(self._matrix.codes), dtype=dtype))
        self._compiled = True

    def _by_cublas(self, x: Fp8Rows, dtype: torch.dtype) -> Tensor:
        (codes, scales), is_uniform = self._matrix, self._matrix.is_uniform
        own = x.scales if is_uniform else x.scales.T.repeat(scales.shape[1], 1).T
        return torch._scaled_mm(
            x.codes, codes.T, own, scales.T, self._bias, out_dtype=dtype, use_fast_accum=is_uniform
        )

    def _by_tiles(self, x: Fp8Rows, tile: Tile, dtype: torch.dtype) -> Tensor:
        tokens, (outputs, inputs) = len(x.codes), self._matrix.codes.shape
        out = x.codes.new_empty(tokens, outputs // 2 if self._gated else outputs, dtype=dtype)
        _fp8_product[(blocks(tokens, tile.rows) * blocks(outputs, tile.columns),)](
            *x,
            self._bias,
            out,
            tokens,
            OUTPUTS=outputs,
            INPUTS=inputs,
            GATED=self._gated,
            BAND=_BAND,
            STAGES=tile.stages,
            PREFETCH=prefetched(self._matrix.codes) if tile.rows < LARGE.rows else 0,
            **overlapping(out),
            **self._matrix.arguments(),
            **tile.arguments(itemsize=1),
        )
        return out


@triton.jit(do_not_specialize=["tokens"])
def _fp8_product(
    x,
    token_scales,
    biases,
    out,
    tokens,
    matrix,
    scales,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    token, block = place_in_bands(tokens, OUTPUTS, BAND, ROWS, COLUMNS)
    row = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, wanted = token < tokens, row < OUTPUTS
    prefetch(matrix + tl.minimum(row, OUTPUTS - 1) * FORMAT[0], PREFETCH)
    wait_for_inputs()
    total = fp8_product(
        x, token_scales, token, live, matrix, scales, row, wanted, INPUTS, DEPTH, STAGES, FORMAT
    )
    targets = out + token * (OUTPUTS // 2 if GATED else OUTPUTS)
    store(total, targets, live, biases, block, OUTPUTS, GATED, None)


@triton.jit
def fp8_product(
    x,
    token_scales,
    token,
    live,
    matrix,
    scales,
    row,
    wanted,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Float32, of each `live` token and each `wanted` row of an `Fp8Matrix`. Indices are int64.

    The scales of groups should be float32, since Triton fetches nothing smaller ahead.
    """
    CODE_STRIDE: tl.constexpr = FORMAT[0]
    SCALE_STRIDE: tl.constexpr = FORMAT[1]
    GROUP_STRIDE: tl.constexpr = FORMAT[2]
    UNIFORM: tl.constexpr = GROUP_STRIDE is None
    PART: tl.constexpr = DEPTH if UNIFORM else _GROUP
    # Hopper takes 64 rows on the left and only 8 on the right, and a thread holds two of the left.
    # So the weights go there if the tokens are few, or if each step has scales to apply.
    TRANSPOSED: tl.constexpr = token.shape[0] < 64 or not UNIFORM
    scales += row * SCALE_STRIDE
    total = tl.zeros((token.shape[0], row.shape[0]), tl.float32)
    if TRANSPOSED:
        total = total.T
    for base in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):  # Set here, it covers the scales.
        for offset in tl.static_range(0, DEPTH, PART):
            first = base + offset
            k = first + tl.arange(0, PART)[None, :]
            inside = (k < INPUTS) | (INPUTS % DEPTH == 0)
            codes = tl.load(matrix + row[:, None] * CODE_STRIDE + k, wanted[:, None] & inside, 0.0)
            values = tl.load(x + token[:, None] * INPUTS + k, live[:, None] & inside, 0.0)
            if not UNIFORM:
                group = tl.minimum(first, INPUTS - 1) // _GROUP
                scale = tl.load(scales + group * GROUP_STRIDE, wanted, 0.0)
                total += tl.dot(codes, values.T) * scale[:, None]
            elif TRANSPOSED:
                total = tl.dot(codes, values.T, total)
            else:
                total = tl.dot(values, codes.T, total)
    if TRANSPOSED:
        total = total.T
    if UNIFORM:
        total *= tl.load(scales, wanted, 0.0).to(tl.float32)[None, :]
    return total * tl.load(token_scales + token, live, 0.0)[:, None]
