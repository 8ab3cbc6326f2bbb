"""One tile of `x @ matrix.T`, which each kernel wraps in its own choice of rows and ending.

Only this file knows the codes of a packed matrix, as `Packed.unpack` defines them. They are read as
32-bit words, and become floats by moving bits: a card converts integers at a fraction of that rate,
and SM80 has no 8-bit floats. A weight is worked out in float32 and then rounded once, so a scale
may lie far outside the range of float16. E4M3's NaN, which no sound checkpoint holds, reads as 480:
looking for it would slow every product.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tailrace.kernels.interface.packed import CODINGS, Matrix, Packed, planes

_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}
NO_PARTS = dict.fromkeys(["scales", "zeros", "row_scales", "minimums", "subscales"])


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    """What a kernel takes of a contiguous matrix. `FORMAT` is `None` unless that is packed.

    It is then the bits of the low plane, the kind of code, the group, the kind of scale, the bits
    of any high plane, and any subgroup.
    """
    if not isinstance(matrix, Packed):
        return NO_PARTS | {"matrix": matrix, "FORMAT": None}
    packing = matrix.packing
    scales = _BYTE_SCALES.get(packing.scale_dtype, "float")
    bits = CODINGS[packing.codes].bits
    low = planes(bits)[0]
    return {
        "matrix": matrix.codes.view(torch.int32),
        "scales": matrix.scales if scales == "float" else matrix.scales.view(torch.uint8),
        "zeros": matrix.zeros,
        "row_scales": matrix.row_scales,
        "minimums": matrix.minimums,
        "subscales": matrix.subscales,
        "FORMAT": (low, packing.codes, packing.group, scales, bits - low, packing.subgroup or 0),
    }


@triton.jit
def read_groups(
    scales,
    zeros,
    minimums,
    subscales,
    row,
    live,
    base,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """What scales `DEPTH` inputs from `base` on, in each `live` row, as it is stored.

    That is the scales, the zeros or the minimums, and the subscales.
    """
    GROUP: tl.constexpr = FORMAT[2]
    SUBGROUP: tl.constexpr = FORMAT[5]
    PADDED: tl.constexpr = (INPUTS + GROUP - 1) // GROUP * GROUP
    scale = _read_shared(scales, row, live, base, PADDED, DEPTH, GROUP)
    zero = tl.zeros(scale.shape, tl.int8)
    subscale = zero
    if zeros is not None:
        zero = _read_shared(zeros, row, live, base, PADDED, DEPTH, GROUP)
    if minimums is not None:
        zero = _read_shared(minimums, row, live, base, PADDED, DEPTH, GROUP)
    if subscales is not None:
        subscale = _read_shared(subscales, row, live, base, PADDED, DEPTH, SUBGROUP)
    return scale, zero, subscale


@triton.jit
def _read_shared(
    part, row, live, base, PADDED: tl.constexpr, DEPTH: tl.constexpr, SIZE: tl.constexpr
):
    """Of a part that has a value for every `SIZE` inputs."""
    index = base // SIZE + tl.arange(0, (DEPTH + SIZE - 1) // SIZE)[None, :]
    inside = live[:, None] & (index < PADDED // SIZE)
    return tl.load(part + row[:, None] * (PADDED // SIZE) + index, inside, 0)


@triton.jit
def read_row_scales(row_scales, row, live):
    if row_scales is None:
        factor = tl.full(row.shape, 1.0, tl.float32)
    else:
        factor = tl.load(row_scales + row, live, 0.0)
    return factor


@triton.jit
def read_weights(
    matrix,
    groups,
    row_scale,
    row,
    live,
    base,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """`[rows, DEPTH]`, of the inputs from `base` on. Those outside the matrix are finite."""
    BITS: tl.constexpr = FORMAT[0]
    CODES: tl.constexpr = FORMAT[1]
    GROUP: tl.constexpr = FORMAT[2]
    HIGH: tl.constexpr = FORMAT[4]
    RUNS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP * GROUP // 16
    first = matrix + row[:, None] * (RUNS * (BITS + HIGH) // 2)
    words = _read_plane(first, live, base, RUNS * BITS // 2, DEPTH, BITS)
    WORDS: tl.constexpr = words.shape[1]
    high = words
    if HIGH:  # Each word gets the high bits of its own codes.
        high = _read_plane(first + RUNS * BITS // 2, live, base, RUNS * HIGH // 2, DEPTH, HIGH)
        place = tl.arange(0, WORDS)[None, :] % (BITS // HIGH)
        high = _for_each_word(high, WORDS) >> (place * (32 * HIGH // BITS))
    if CODES == "int8":
        words ^= -0x7F7F7F80  # Makes each byte its value plus 128, as a nibble is its value plus 8.
    factor, offset = _factors(groups, row_scale, WORDS, FORMAT)
    codes = _codes(words, high, factor, offset, 0, BITS, FORMAT, DTYPE)
    return tl.reshape(codes, (row.shape[0], DEPTH))


@triton.jit
def _read_plane(rows, live, base, ROW_WORDS: tl.constexpr, DEPTH: tl.constexpr, BITS: tl.constexpr):
    WORDS: tl.constexpr = DEPTH * BITS // 32
    word = base // DEPTH * WORDS + tl.arange(0, WORDS)[None, :]
    return tl.load(rows + word, live[:, None] & (word < ROW_WORDS), 0)


@triton.jit
def _factors(groups, row_scale, WORDS: tl.constexpr, FORMAT: tl.constexpr):
    """For each word: what multiplies its codes, and their minimum or else what reads as zero."""
    CODES: tl.constexpr = FORMAT[1]
    SCALES: tl.constexpr = FORMAT[3]
    SUBGROUP: tl.constexpr = FORMAT[5]
    UNSIGNED: tl.constexpr = CODES == "uint2" or CODES == "uint4" or CODES == "uint5"
    # `_integer` and `_small_float` give values too small by a power of two.
    FLOATS: tl.constexpr = 2.0**14 if CODES == "fp4" else 2.0**8 if CODES == "fp8" else None
    UNIT: tl.constexpr = 1.0 if CODES == "iq4" else 2.0**23 if FLOATS is None else FLOATS
    scale, zero, subscale = groups
    factor = _scale(scale, SCALES) * (row_scale[:, None] * UNIT)
    offset = zero.to(tl.float32)
    if not UNSIGNED:
        offset = (offset + 2 ** (FORMAT[0] + FORMAT[4] - 1)) * (1 / UNIT)
    if SUBGROUP:
        small = subscale.to(tl.int32)
        if UNSIGNED:
            HALF: tl.constexpr = SUBGROUP // 4
            offset = _for_each_word(offset, small.shape[1]) * (small >> HALF).to(tl.float32)
            small &= (1 << HALF) - 1
        factor = _for_each_word(factor, small.shape[1]) * small.to(tl.float32)
    return _for_each_word(factor, WORDS), _for_each_word(offset, WORDS)


@triton.jit
def _for_each_word(x, WORDS: tl.constexpr):
    spread = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], WORDS // x.shape[1]))
    return tl.reshape(spread, (x.shape[0], WORDS))


@triton.jit
def _scale(stored, KIND: tl.constexpr):
    if KIND == "e8m0":
        # The least, 2 ** -127, is the one subnormal.
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        scale = _small_float(stored.to(tl.int32), 0, 8) * 2.0**8
    else:
        scale = stored.to(tl.float32)
    return scale


@triton.jit
def _codes(
    words,
    high,
    factor,
    offset,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """The weights at every `STRIDE` bits from `FIRST` on. A join keeps a word's in one thread."""
    BITS: tl.constexpr = FORMAT[0]
    CODES: tl.constexpr = FORMAT[1]
    if STRIDE < 32:
        weights = tl.join(
            _codes(words, high, factor, offset, FIRST, 2 * STRIDE, FORMAT, DTYPE),
            _codes(words, high, factor, offset, FIRST + STRIDE, 2 * STRIDE, FORMAT, DTYPE),
        )
    elif CODES == "fp4" or CODES == "fp8":
        weights = _small_float(words, FIRST, BITS) * factor
    elif CODES == "iq4":
        weights = _iq4(_integer(words, high, 0.0, FIRST, FORMAT)) * factor
    elif CODES == "uint2" or CODES == "uint4" or CODES == "uint5":
        weights = tl.fma(_integer(words, high, 0.0, FIRST, FORMAT), factor, offset)
    else:
        weights = _integer(words, high, offset, FIRST, FORMAT) * factor
    return weights.to(DTYPE)


@triton.jit
def _integer(words, high, offset, AT: tl.constexpr, FORMAT: tl.constexpr):
    """The code at bit `AT`, times 2 ** -23, less `offset`. Masked, a word is a subnormal float."""
    BITS: tl.constexpr = FORMAT[0]
    HIGH: tl.constexpr = FORMAT[4]
    SHIFT: tl.constexpr = AT % 16
    bits = (words >> (AT - SHIFT)) & (((1 << BITS) - 1) << SHIFT)
    if HIGH:
        UP: tl.constexpr = SHIFT + BITS - AT // BITS * HIGH
        moved = high << UP if UP >= 0 else high >> -UP
        bits |= moved & (((1 << HIGH) - 1) << (SHIFT + BITS))
    return tl.fma(bits.to(tl.float32, bitcast=True), 2.0 ** (126 - SHIFT), -offset)


@triton.jit
def _iq4(code):
    """`IQ4[code * 2 ** 23]`. This quartic rounds to each entry, in less time than a look-up."""
    UNIT: tl.constexpr = 2.0**23
    WHOLE: tl.constexpr = 1.5 * 2.0**23  # Adding it leaves the nearest integer.
    total = tl.fma(code, 0.001448018 * UNIT**4, 0.03627325 * UNIT**3)
    total = tl.fma(code, total, -1.438564 * UNIT**2)
    total = tl.fma(code, total, 24.5006 * UNIT)
    return tl.fma(code, total, WHOLE - 127) - WHOLE


@triton.jit
def _small_float(words, AT: tl.constexpr, BITS: tl.constexpr):
    """The E2M1 or E4M3 at bit `AT`, read as a float16, whose subnormals line up with theirs.

    Both halves of the word are moved at once, so the code 16 bits away shares the work.
    """
    GAP: tl.constexpr = 3 if BITS == 4 else 1  # The exponent bits that float16 has more.
    MAGNITUDE: tl.constexpr = 0x0E000E00 if BITS == 4 else 0x3F803F80
    top = words << (16 - BITS - AT % 16)
    halves = (top & -0x7FFF8000) | ((top >> GAP) & MAGNITUDE)
    return (halves >> (AT - AT % 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


class Tile(NamedTuple):
    """One program's part of a product. Its sizes follow from a card's limits, not from timing."""

    rows: int
    columns: int
    depth_bytes: int  # Of a row of activations.
    warps: int = 4
    stages: int = 3  # Those of any default fit the smallest cards' 99 KiB of shared memory.

    def arguments(self, itemsize: int) -> dict[str, int]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth_bytes // itemsize,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


Tiles = Mapping[int, Tile]
"""Each tile under the least number of tokens that it serves, which for one of them is 0."""


def tile_for(tiles: Tiles, tokens: int) -> Tile:
    return tiles[max(least for least in tiles if least <= tokens)]


# Few tokens wait for the weights, which narrow tiles read with more of the card. Many wait for
# the arithmetic, and tall tiles decode each weight fewer times.
SMALL, MEDIUM, LARGE = Tile(16, 64, 256), Tile(64, 128, 128), Tile(128, 128, 128, warps=8)


@triton.jit
def place_in_bands(
    tokens, OUTPUTS: tl.constexpr, BAND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """This program's tokens (int64), and its block of columns.

    `BAND` tiles of tokens pass over the matrix together, and so share it in the cache.
    """
    IN_BAND: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    top, index = tl.program_id(0) // IN_BAND * BAND, tl.program_id(0) % IN_BAND
    height = tl.minimum(BAND, tl.cdiv(tokens, ROWS) - top)
    return (top + index % height).to(tl.int64) * ROWS + tl.arange(0, ROWS), index // height


@triton.jit
def product(
    rows,
    live,
    matrix,
    scales,
    zeros,
    row_scales,
    minimums,
    subscales,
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
        groups = read_groups(
            scales, zeros, minimums, subscales, column, wanted, start, INPUTS, DEPTH, FORMAT
        )
    for step in range((LENGTH + DEPTH - 1) // DEPTH):
        base = start + step * DEPTH
        k = base + tl.arange(0, DEPTH)
        x = tl.load(rows[:, None] + k[None, :], live[:, None] & (k[None, :] < INPUTS), 0.0)
        if FORMAT is None:
            inside = (k[:, None] < INPUTS) & wanted[None, :]
            weights = tl.load(matrix + column[None, :] * INPUTS + k[:, None], inside, 0.0)
        else:
            # Triton fetches ahead only what fills four bytes a thread, which scales do not.
            ahead = read_groups(
                scales,
                zeros,
                minimums,
                subscales,
                column,
                wanted,
                base + DEPTH,
                INPUTS,
                DEPTH,
                FORMAT,
            )
            weights = read_weights(
                matrix, groups, row_scale, column, wanted, base, INPUTS, DEPTH, FORMAT, x.dtype
            ).T
            groups = ahead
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
    CLAMPED: tl.constexpr,
    GELU: tl.constexpr = False,
):
    """Ends block `block` of the columns. If `GATED`, those of the gate and of `up` alternate."""
    COLUMNS: tl.constexpr = total.shape[1]
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if biases is not None:
        total += tl.load(biases + column, column < OUTPUTS, 0.0).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], COLUMNS // 2, 2)))
        pair = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        inner = activate(gate, up, CLAMPED, GELU)
        tl.store(targets[:, None] + pair, inner, live[:, None] & (pair < OUTPUTS // 2))
    else:
        tl.store(targets[:, None] + column, total, live[:, None] & (column < OUTPUTS))


@triton.jit
def activate(gate, up, CLAMPED: tl.constexpr, GELU: tl.constexpr = False):
    if GELU:
        inner = gelu_tanh(gate) * up
    elif CLAMPED is None:
        inner = gate * tl.sigmoid(gate) * up
    else:
        LIMIT: tl.constexpr = CLAMPED[0]
        # Comparisons let NaN through, where `tl.minimum` would hide it.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        inner = gate * tl.sigmoid(CLAMPED[1] * gate) * (up + CLAMPED[2])
    return inner


@triton.jit
def gelu_tanh(x):
    """`(1 + tanh(z)) / 2` is `sigmoid(2 z)`."""
    return x * tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))


@triton.jit
def relu2(x):
    """The comparison lets NaN through."""
    return tl.where(x < 0, 0.0, x * x)
