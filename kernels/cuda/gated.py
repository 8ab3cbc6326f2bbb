"""The gate and up products of an MLP with plain weights, and their SiLU, in one kernel.

It serves steps of few tokens, which wait for the weights, so that any kernel that keeps the memory
busy is as fast as cuBLAS. With more tokens cuBLAS gains more than the launch that this saves.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.probing import Results


class GatedTile(NamedTuple):
    """One program's part of the product."""

    tokens: int
    outputs: int  # Each is a row of the gate and a row of `up`.
    depth: int
    warps: int = 4
    stages: int = 4


# Each keeps 48 KiB of weights in flight, and fits the smallest cards' 99 KiB of shared memory.
# Every program reads all the tokens, so more of them take a tile of more outputs.
TILES = (GatedTile(16, 32, 128), GatedTile(32, 32, 128), GatedTile(64, 64, 64))


def tile_for(tokens: int) -> GatedTile | None:
    return next((tile for tile in TILES if tokens <= tile.tokens), None)


def compare_gated(both: Tensor) -> tuple[Results, Results]:
    """What each tile makes of a layer's own weights, and what it should. Compiles them all."""
    x = torch.randn(TILES[-1].tokens - 1, both.shape[1], generator=torch.Generator().manual_seed(0))
    x = x.to(both.device, both.dtype)
    gate, up = functional.linear(x, both).chunk(2, dim=-1)
    expected = functional.silu(gate) * up
    return (
        [gated_product(x[: tile.tokens], both, tile) for tile in TILES],
        [expected[: tile.tokens] for tile in TILES],
    )


def gated_product(x: Tensor, both: Tensor, tile: GatedTile) -> Tensor:
    """`both` is contiguous: the gate's rows, then those of `up`."""
    tokens, outputs = len(x), len(both) // 2
    out = x.new_empty(tokens, outputs)
    _gated_product[(blocks(tokens, tile.tokens), blocks(outputs, tile.outputs))](
        x.contiguous(),
        both,
        out,
        tokens,
        OUTPUTS=outputs,
        INPUTS=both.shape[1],
        TOKENS=tile.tokens,
        ROWS=tile.outputs,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gated_product(
    x,
    both,
    out,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """The weights are the left operand, of which Hopper's tensor cores want 64 rows."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    first = tl.program_id(1).to(tl.int64) * ROWS
    pair, k = tl.arange(0, 2 * ROWS), tl.arange(0, DEPTH)
    # Rows past an end read the last one again, and are not stored.
    row = tl.minimum(first + pair // 2, OUTPUTS - 1) + pair % 2 * OUTPUTS
    weights = both + row[:, None] * INPUTS + k[None, :]
    inputs = x + token[None, :] * INPUTS + k[:, None]
    total = tl.zeros((2 * ROWS, TOKENS), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        within = k < INPUTS - base
        left = tl.load(weights + base, within[None, :], 0.0)
        right = tl.load(inputs + base, within[:, None] & (token < tokens)[None, :], 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    gate, up = tl.split(tl.reshape(total.T, (TOKENS, ROWS, 2)))
    output = first + tl.arange(0, ROWS)[None, :]
    inside = (token < tokens)[:, None] & (output < OUTPUTS)
    tl.store(out + token[:, None] * OUTPUTS + output, gate * tl.sigmoid(gate) * up, inside)
