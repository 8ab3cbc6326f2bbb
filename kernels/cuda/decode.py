"""Attention for short spans, which waits for the cache's bytes and for little else.

The host cuts a step's contexts into chunks of about equal length, so that a long one is spread over
the card. A program takes one head of keys of one chunk, and the last to finish a context merges its
chunks, in order. So a layer's attention is one launch, and always gives the same bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import (
    Card,
    blocks,
    is_last,
    offset,
    overlapping,
    power_of_two,
    wait_for_inputs,
)
from tailrace.kernels.cuda.page_tables import PageLists
from tailrace.kernels.cuda.staging import Staged
from tailrace.kernels.cuda.tables import Indices, Spans, offsets_of
from tailrace.kernels.interface.state import Cache, PagedKV

_LEAST_ROWS = 16  # Of queries: what the tensor cores take at once.
_MERGED = 4096  # The elements of partial results that a program reads at once.
_FLOOR = tl.constexpr(-1e30)  # Below any score, and finite, so that two of them have a difference.
# Read as a bfloat16, an E4M3's bits are 2 ** -120 of its value. Half of that is made up for before
# a product and half after it, which keeps both within range.
_HALF_BIAS = tl.constexpr(2.0**60)


class DecodeTile(NamedTuple):
    """One program's share of the work."""

    key_bytes: int  # Those that it reads at once.
    warps: int
    stages: int
    per_sm: int  # A step is cut into about this many programs for each SM.
    least_chunk: int = 384  # Tokens. A shorter chunk costs more to start and merge than it saves.


# Where few contexts leave SMs idle, one program for each ends soonest. Its tile takes more shared
# memory than the smallest cards have.
FEW, MANY = DecodeTile(32768, 4, 3, per_sm=1), DecodeTile(16384, 4, 3, per_sm=8)
_ROOMY = 200 * 2**10


class Chunks(NamedTuple):
    """The columns of the table that the kernel reads. Positions count from a span's first page."""

    token: Indices  # The first query's, in the step.
    tokens: Indices
    position: Indices  # The first query's.
    pages: Indices  # Where the span's begin in the list.
    begin: Indices
    end: Indices
    first: Indices  # The first chunk of the same queries.
    siblings: Indices  # How many chunks those have.


_FIELDS = tl.constexpr(len(Chunks._fields))


class DecodeAttention:
    """One shape's attention for steps whose short spans have at most `most` tokens."""

    def __init__(
        self,
        shape: PagedKV,
        pages: Tensor,
        page_size: int,
        page_dtype: torch.dtype,
        most: int,
        card: Card,
        tile: DecodeTile | None = None,
    ) -> None:
        self._shape = shape
        self._pages = pages
        self._page_size = page_size
        self._sms = card.sms
        few = FEW if card.shared_bytes >= _ROOMY else MANY._replace(per_sm=2)
        self._few, self._many = tile or few, tile or MANY
        self._key_bytes = shape.head_dim * page_dtype.itemsize
        self._group = shape.heads // shape.kv_heads
        self._rows = max(_LEAST_ROWS, power_of_two(self._group))
        chunks = most + self._spare(self._tile(most))
        self._table = pages.new_zeros(chunks * _FIELDS.value)
        self._finished = pages.new_zeros(chunks, shape.kv_heads)
        partial = chunks, shape.kv_heads, self._rows
        self._results = pages.new_empty(*partial, shape.head_dim, dtype=torch.float32)
        self._log2_masses = pages.new_empty(partial, dtype=torch.float32)

    def plan(self, size: int, spans: Spans, lists: PageLists, count: int) -> PlannedDecode:
        """Plans the first `count` spans, which have at most `size` tokens, until the next plan."""
        tile = self._tile(size)
        table = np.zeros((size + self._spare(tile), _FIELDS.value), np.int32)
        chunks = cut(
            spans,
            lists,
            count,
            self._page_size,
            self._rows // self._group,
            self._keys(tile),
            self._spare(tile),
            tile.least_chunk,
        )
        table[: len(chunks.token)].T[:] = chunks
        staged = Staged([table.ravel()], self._table.device, torch.int32)
        self._table[: table.size].copy_(staged.host, non_blocking=True)
        return PlannedDecode(self, tile, len(table), slice(0, int(spans.token_offsets[count])))

    def launch(
        self,
        tile: DecodeTile,
        chunks: int,
        q: Tensor,
        cache: Cache,
        out: Tensor,
        log2_mass: Tensor | None,
    ) -> None:
        shape, group = self._shape, power_of_two(self._group)
        _decode[(chunks * shape.kv_heads,)](
            q,
            q.stride(),
            cache.data if cache.scales is None else cache.data.view(torch.int16),
            cache.scales,
            self._pages,
            self._table,
            out,
            log2_mass,
            self._results,
            self._log2_masses,
            self._finished,
            shape.scale / math.log(2),
            HEADS=shape.heads,
            KV_HEADS=shape.kv_heads,
            WIDTH=shape.head_dim,
            WINDOW=shape.window,
            PAGE_SIZE=self._page_size,
            ROWS=self._rows,
            KEYS=self._keys(tile),
            MERGE=(max(1, _MERGED // (group * shape.head_dim)), group),
            num_warps=tile.warps * blocks(self._rows * shape.head_dim, 2048 * tile.warps),
            num_stages=tile.stages,
            **overlapping(q),
        )

    def _tile(self, size: int) -> DecodeTile:
        return self._few if 2 * size * self._shape.kv_heads <= self._sms else self._many

    def _keys(self, tile: DecodeTile) -> int:
        return min(max(self._page_size, tile.key_bytes // self._key_bytes), 128)

    def _spare(self, tile: DecodeTile) -> int:
        """The most chunks that cutting adds."""
        return max(1, tile.per_sm * self._sms // self._shape.kv_heads)


def cut(
    spans: Spans,
    lists: PageLists,
    count: int,
    page_size: int,
    at_once: int,
    keys: int,
    spare: int,
    least: int,
) -> Chunks:
    """The first `count` spans' queries, `at_once` together, with their contexts in chunks.

    Cutting adds at most `spare` chunks, of a multiple of `keys` tokens, and none of up to `least`.
    """
    lengths, pages = spans.lengths[:count], lists.offsets[: count + 1]
    listed = (pages[1:] - pages[:-1] - 1) * page_size + lists.last_page_fill[:count]
    span, index = _runs(-(-lengths // at_once))
    passed = index * at_once
    tokens = np.minimum(lengths[span] - passed, at_once)
    position = (listed - lengths)[span] + passed
    end = position + tokens
    # Each context may round up by a chunk, and a few too many would take a wave of their own.
    longest = max(blocks(int(end.sum()), max(spare - len(end), blocks(spare, 2))), least)
    siblings = -(-end // longest)
    length = -(-end // (siblings * keys)) * keys
    siblings = -(-end // length)
    owner, index = _runs(siblings)
    begin, span = index * length[owner], span[owner]
    return Chunks(
        spans.token_offsets[span] + passed[owner],
        tokens[owner],
        position[owner],
        pages[span],
        begin,
        np.minimum(begin + length[owner], end[owner]),
        np.arange(len(owner)) - index,
        siblings[owner],
    )


def _runs(counts: Indices) -> tuple[Indices, Indices]:
    """For runs of these lengths, end to end: each element's run, and its index in that."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - offsets_of(counts)[run]


class PlannedDecode(NamedTuple):
    """The launch for one size of step."""

    attention: DecodeAttention
    tile: DecodeTile
    chunks: int
    tokens: slice

    def run(self, q: Tensor, cache: Cache, out: Tensor, log2_mass: Tensor | None) -> None:
        self.attention.launch(self.tile, self.chunks, q, cache, out, log2_mass)


@triton.jit
def _decode(
    q,
    q_strides,
    data,
    scales,
    pages,
    table,
    out,
    log2_mass,
    results,
    log2_masses,
    finished,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MERGE: tl.constexpr,
):
    """Neighbouring programs take the heads of one chunk, which lie side by side in its pages."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    chunk, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    table += chunk * _FIELDS
    token, tokens, position = tl.load(table), tl.load(table + 1), tl.load(table + 2)
    pages += tl.load(table + 3)
    begin, end = tl.load(table + 4), tl.load(table + 5)
    first, siblings = tl.load(table + 6), tl.load(table + 7)
    # One always waits, or the next kernel would find this one over before those before it are.
    if tokens > 0 or tl.program_id(0) == 0:
        wait_for_inputs()
    if tokens == 0:
        return
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    live, own, head = row < tokens * GROUP, row // GROUP, kv_head * GROUP + row % GROUP
    place = offset(q_strides, (token + own)[:, None], head[:, None], column)
    queries = tl.load(q + place, live[:, None], 0.0)
    result, mass = _attend(
        queries, position + own, data, scales, pages, kv_head, begin, end, scale,
        KV_HEADS, WINDOW, PAGE_SIZE, KEYS,
    )  # fmt: skip
    if siblings == 1:
        _store(out, log2_mass, (token + own) * HEADS + head, live, result, mass)
        return
    _store(results, log2_masses, tl.program_id(0) * ROWS + row, live, result, mass)
    first = first * KV_HEADS + kv_head
    if is_last(finished + first, siblings):
        member = tl.arange(0, MERGE[1])
        for index in range(tokens):
            rows, real = first * ROWS + index * GROUP + member, member < GROUP
            merged, total = _merge(
                results, log2_masses, rows, real, siblings, KV_HEADS * ROWS, WIDTH, MERGE[0]
            )
            target = (token + index) * HEADS + kv_head * GROUP + member
            _store(out, log2_mass, target, real, merged, total)


@triton.jit
def _attend(
    queries,
    positions,
    data,
    scales,
    pages,
    kv_head,
    begin,
    end,
    scale,
    KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The result over one chunk, and the log2 of its softmax's sum.

    An FP8 cache is read as pairs of bytes, since only 16-bit elements are transposed as they load.
    The even and the odd elements of a head then take a product each.
    """
    ROWS: tl.constexpr = queries.shape[0]
    PAIRS: tl.constexpr = scales is not None
    STORED: tl.constexpr = queries.shape[1] // (2 if PAIRS else 1)
    VALUES: tl.constexpr = PAGE_SIZE * KV_HEADS  # The entries from a key to its value.
    if PAIRS:
        raised = (queries.to(tl.float32) * _HALF_BIAS).to(tl.bfloat16)
        even_queries, odd_queries = tl.split(tl.reshape(raised, (ROWS, STORED, 2)))
        scale *= _HALF_BIAS
    top, mass = tl.full((ROWS,), _FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
    total, odd_total = tl.zeros((ROWS, STORED), tl.float32), tl.zeros((ROWS, STORED), tl.float32)
    key = tl.arange(0, KEYS)
    ahead = tl.load(pages + (begin + key) // PAGE_SIZE, begin + key < end, 0)
    for base in range(begin, end, KEYS):
        at = tl.multiple_of(base, PAGE_SIZE) + key
        inside = at < end
        entry = ahead.to(tl.int64) * (2 * VALUES) + (key % PAGE_SIZE * KV_HEADS + kv_head)
        # Looked up in the turn that needs them, the pages would cost a stage of fetching ahead.
        ahead = tl.load(pages + (at + KEYS) // PAGE_SIZE, at + KEYS < end, 0)
        place = data + entry[:, None] * STORED + tl.arange(0, STORED)[None, :]
        keys = tl.load(place, inside[:, None], 0)
        values = tl.load(place + VALUES * STORED, inside[:, None], 0)
        if PAIRS:
            scores = tl.dot(odd_queries, _odd(keys).T, tl.dot(even_queries, _even(keys).T))
            scores *= tl.load(scales + entry, inside, 0.0)[None, :] * scale
        else:
            scores = tl.dot(queries, keys.T) * scale
        seen = inside[None, :] & (at[None, :] <= positions[:, None])
        if WINDOW is not None:
            seen &= at[None, :] > positions[:, None] - WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
        top, mass = higher, mass * fade + tl.sum(weights, 1)
        if PAIRS:
            value_scales = tl.load(scales + entry + VALUES, inside, 0.0) * _HALF_BIAS
            scaled = (weights * value_scales[None, :]).to(tl.bfloat16)
            total = tl.dot(scaled, _even(values), total * fade[:, None])
            odd_total = tl.dot(scaled, _odd(values), odd_total * fade[:, None])
        else:
            total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
    if PAIRS:
        total = tl.reshape(tl.join(total, odd_total), queries.shape) * _HALF_BIAS
    mass = tl.where(mass == 0, 1.0, mass)  # A query may see nothing of a chunk.
    return total / mass[:, None], top + tl.log2(mass)


@triton.jit
def _merge(
    results,
    log2_masses,
    rows,
    real,
    chunks,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
):
    """As `_attend`, over all the `chunks`."""
    top, mass = tl.full(rows.shape, _FLOOR, tl.float32), tl.zeros(rows.shape, tl.float32)
    total = tl.zeros((rows.shape[0], WIDTH), tl.float32)
    for base in range(0, chunks, AT_ONCE):
        chunk = base + tl.arange(0, AT_ONCE)[:, None]
        row, inside = chunk * STRIDE + rows[None, :], (chunk < chunks) & real[None, :]
        logs = tl.load(log2_masses + row, inside, _FLOOR, cache_modifier=".cg")
        place = results + row[:, :, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
        parts = tl.load(place, inside[:, :, None], 0.0, cache_modifier=".cg")
        higher = tl.maximum(top, tl.max(logs, 0))
        fade, weights = tl.exp2(top - higher), tl.exp2(logs - higher[None, :])
        total = total * fade[:, None] + tl.sum(parts * weights[:, :, None], 0)
        top, mass = higher, mass * fade + tl.sum(weights, 0)
    return total / mass[:, None], top + tl.log2(mass)


@triton.jit
def _store(results, log2_masses, rows, live, result, log2_mass):
    WIDTH: tl.constexpr = result.shape[1]
    tl.store(results + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], result, live[:, None])
    if log2_masses is not None:
        tl.store(log2_masses + rows, log2_mass, live)


# Each moves an E4M3's sign and its seven other bits to their places, in both halves of a register.
_AS_BFLOAT16 = """{{
    .reg .b32 sign, size;
    shl.b32 sign, $1, {};
    shr.b32 size, sign, 4;
    and.b32 size, size, 0x07F007F0;
    and.b32 sign, sign, 0x80008000;
    or.b32 $0, sign, size;
}}"""
_LOW_BYTE, _HIGH_BYTE = (tl.constexpr(_AS_BFLOAT16.format(shift)) for shift in (8, 0))


@triton.jit
def _even(pairs):
    return tl.inline_asm_elementwise(_LOW_BYTE, "=r,r", [pairs], tl.bfloat16, True, 2)


@triton.jit
def _odd(pairs):
    return tl.inline_asm_elementwise(_HIGH_BYTE, "=r,r", [pairs], tl.bfloat16, True, 2)
