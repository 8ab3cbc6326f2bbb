"""Hyper-connections in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.probing import Results
from tailrace.kernels.interface.backend import Backend, HyperConnection

_BLOCK = 1024


def collapse(
    streams: Tensor, products: Tensor, connection: HyperConnection
) -> tuple[Tensor, Tensor]:
    tokens, count, width = streams.shape
    out, mixing = streams.new_empty(tokens, width), products.new_empty(tokens, count + 1, count)
    _collapse_streams[(tokens,)](
        streams,
        streams.stride(),
        products.contiguous(),
        out,
        mixing,
        *connection,
        COUNT=count,
        WIDTH=width,
        ROWS=power_of_two(count),
        BLOCK=min(power_of_two(width), _BLOCK),
    )
    return out, mixing


def expand(x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
    (tokens, count, width), out = streams.shape, streams.new_empty(streams.shape)
    block = min(power_of_two(width), _BLOCK)
    _expand_streams[(tokens, blocks(width, block))](
        x,
        x.stride(),
        streams,
        streams.stride(),
        mixing.contiguous(),
        out,
        COUNT=count,
        WIDTH=width,
        ROWS=power_of_two(count),
        BLOCK=block,
    )
    return out


def compare_collapse(
    reference: Backend, count: int, width: int, iterations: int
) -> tuple[Results, Results]:
    streams, drawn = _drawn(reference, 3, count, width), _drawn(reference, 5, count * (count + 2))
    connection = HyperConnection(drawn[0], drawn[1], 1e-6, 1e-6, iterations)
    operands = streams.to(reference.dtype), drawn[2:], connection
    return collapse(*operands), reference.collapse_streams(*operands)


def compare_expand(reference: Backend, count: int, width: int) -> tuple[Results, Results]:
    drawn = _drawn(reference, 4, count, width).to(reference.dtype)
    operands = drawn[1:, 0], drawn[:-1], _drawn(reference, 3, count + 1, count)
    return expand(*operands), reference.expand_streams(*operands)


def _drawn(reference: Backend, *size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(reference.device)


@triton.jit
def _collapse_streams(
    streams,
    strides,
    products,
    out,
    mixing,
    scale,
    bias,
    norm_eps,
    eps,
    ITERATIONS: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for base in range(0, WIDTH, BLOCK):
        x = _block(streams, strides, token, row, base + tl.arange(0, BLOCK), COUNT, WIDTH)
        squares += x * x
    unit = tl.rsqrt(tl.sum(tl.sum(squares, 1), 0) / (COUNT * WIDTH) + norm_eps)
    products += token * COUNT * (COUNT + 2)

    reads = tl.sigmoid(_logits(products, unit, scale, bias, row, row < COUNT)) + eps
    for base in range(0, WIDTH, BLOCK):
        element = base + tl.arange(0, BLOCK)
        x = _block(streams, strides, token, row, element, COUNT, WIDTH)
        tl.store(out + token * WIDTH + element, tl.sum(reads * x, 0), element < WIDTH)

    cells = mixing + token * (COUNT + 1) * COUNT + column
    writes = _logits(products, unit, scale, bias, COUNT + column, column < COUNT)
    tl.store(cells, 2 * tl.sigmoid(writes), column < COUNT)

    real = (row < COUNT) & (column < COUNT)
    logits = _logits(products, unit, scale, bias, (row + 2) * COUNT + column, real)
    logits = tl.where(column < COUNT, logits, -float("inf"))
    matrix = tl.exp(logits - tl.max(logits, 1)[:, None])
    matrix = tl.where(real, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(cells + (row + 1) * COUNT, matrix, real)


@triton.jit
def _block(streams, strides, token, row, element, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    place = streams + offset(strides, token, row, element[None, :])
    return tl.load(place, (row < COUNT) & (element[None, :] < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _logits(products, unit, scale, bias, index, real):
    normed = tl.load(products + index, real, 0.0) * unit
    return normed * tl.load(scale + index, real, 0.0) + tl.load(bias + index, real, 0.0)


@triton.jit
def _expand_streams(
    x,
    x_strides,
    streams,
    strides,
    mixing,
    out,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, row = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None]
    element = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    factors = mixing + token * (COUNT + 1) * COUNT + row
    new = tl.load(x + token * x_strides[0] + element * x_strides[1], element < WIDTH, 0.0)
    total = tl.load(factors, row < COUNT, 0.0) * new
    for stream in tl.static_range(COUNT):
        kept = tl.load(streams + offset(strides, token, stream, element), element < WIDTH, 0.0)
        total += tl.load(factors + (stream + 1) * COUNT, row < COUNT, 0.0) * kept
    tl.store(
        out + (token * COUNT + row) * WIDTH + element, total, (row < COUNT) & (element < WIDTH)
    )
