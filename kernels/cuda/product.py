"""One tile of `x @ matrix.T`: the loop that a kernel wraps in its own choice of rows and ending."""

from typing import NamedTuple

import triton
import triton.language as tl

from tailrace.kernels.cuda.decode import read_groups, read_row_scales, read_weights

_STAGES = 3  # This many of any tile fit the smallest cards' 99 KiB of shared memory.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int  # Of a row of activations.
    warps: int = 4

    def arguments(self, itemsize: int) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth_bytes // itemsize,
            "num_warps": self.warps,
            "num_stages": _STAGES,
        }


# Few tokens wait for the weights, which narrow tiles read with more of the card. Many wait for
# the arithmetic, and tall tiles decode each weight fewer times.
SMALL, MEDIUM, LARGE = Tile(16, 64, 256), Tile(64, 128, 128), Tile(128, 128, 128, warps=8)


@triton.jit
def product(
    rows,
    live,
    matrix,
    scales,
    zeros,
    row_scales,
    column,
    wanted,
    start,
    LENGTH: tl.constexpr,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Float32, over `LENGTH` inputs from `start` on, which is a multiple of `DEPTH`.

    `rows` point at rows of `x`, and `column` (int64) counts rows of the matrix. Only those that are
    `live` and `wanted` are read.
    """
    total = tl.zeros((rows.shape[0], column.shape[0]), tl.float32)
    if FORMAT is not None:
        row_scale = read_row_scales(row_scales, column, wanted)
        scale, zero = read_groups(scales, zeros, column, wanted, start, INPUTS, DEPTH, FORMAT)
    for step in range((LENGTH + DEPTH - 1) // DEPTH):
        base = start + step * DEPTH
        k = base + tl.arange(0, DEPTH)
        x = tl.load(rows[:, None] + k[None, :], live[:, None] & (k[None, :] < INPUTS), 0.0)
        if FORMAT is None:
            inside = (k[:, None] < INPUTS) & wanted[None, :]
            weights = tl.load(matrix + column[None, :] * INPUTS + k[:, None], inside, 0.0)
        else:
            # Triton fetches ahead only what fills four bytes a thread, which scales do not.
            ahead = read_groups(scales, zeros, column, wanted, base + DEPTH, INPUTS, DEPTH, FORMAT)
            weights = read_weights(
                matrix, scale, zero, row_scale, column, wanted, base, INPUTS, DEPTH, FORMAT, x.dtype
            ).T
            scale, zero = ahead
        total = tl.dot(x, weights, total, input_precision="ieee")
    return total


@triton.jit
def store(
    total,
    targets,
    live,
    biases,
    block,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
):
    """Ends block `block` of the columns. If `GATED`, those of the gate and of `up` alternate."""
    COLUMNS: tl.constexpr = total.shape[1]
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if biases is not None:
        total += tl.load(biases + column, column < OUTPUTS, 0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], COLUMNS // 2, 2)))
        pair = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inner = _activate(gate, up, LIMIT, ALPHA)
        tl.store(targets[:, None] + pair, inner, live[:, None] & (pair < OUTPUTS // 2))
    else:
        tl.store(targets[:, None] + column, total, live[:, None] & (column < OUTPUTS))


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
