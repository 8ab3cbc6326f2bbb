"""One tile of `x @ matrix.T`: the loop that a kernel wraps in its own choice of rows and ending."""

from typing import NamedTuple

import triton
import triton.language as tl

_FEW_TOKENS = 128
STAGES = 3  # This many of the tiles below fit the smallest cards' 99 KiB of shared memory.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int

    @classmethod
    def of(cls, tokens: int, itemsize: int) -> "Tile":
        """Few tokens wait for the weights, which narrow tiles read with more of the card."""
        if tokens <= _FEW_TOKENS:
            return cls(16, 64, 256 // itemsize)
        return cls(64, 128, 128 // itemsize)


@triton.jit
def product(
    rows, live, matrix, column, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, DEPTH: tl.constexpr
):
    """Float32. `rows` point at rows of `x`, of which only the `live` are read."""
    total = tl.zeros((rows.shape[0], column.shape[0]), tl.float32)
    for base in range(0, INPUTS, DEPTH):
        k = base + tl.arange(0, DEPTH)
        x = tl.load(rows[:, None] + k[None, :], live[:, None] & (k[None, :] < INPUTS), 0.0)
        weights = _weights(matrix, k[:, None], column[None, :], OUTPUTS, INPUTS)
        total = tl.dot(x, weights, total, input_precision="ieee")
    return total


@triton.jit
def _weights(matrix, k, column, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """`matrix[column, k]`, or zero outside it. Nothing else knows how a matrix is stored."""
    inside = (k < INPUTS) & (column < OUTPUTS)
    return tl.load(matrix + column.to(tl.int64) * INPUTS + k, inside, 0.0)
