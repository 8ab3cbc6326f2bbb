"""Attention over latent pages: to all that a token sees, to a window, or to chosen entries.

Tokens may choose different entries, so a program takes one token, and the rows of its products are
heads. Where tokens are too few to fill a card, each one's entries are split over several programs.
Only the number of tokens decides a launch, so a graph can hold it whatever the contexts.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.tables import LatentTables
from tailrace.kernels.interface.state import Entries
from tailrace.kernels.reference.latent import latent_shape

LEAST_TILE = 16  # Along each axis of a product on the tensor cores.
_HEADS_AT_ONCE = 32
_KEYS_AT_ONCE = 32
_PROGRAMS = 256  # About two for each SM of a large card.
_MOST_SPLITS = 64
_LEAST_SPLIT = 128  # Entries. A shorter one costs more to start and merge than it saves.
_MERGED_COLUMNS = 128
_FLOOR = tl.constexpr(-1e30)  # Below any score, and finite, so that two of them have a difference.
_LOG2_E = tl.constexpr(1 / math.log(2))


def attend(
    q: Tensor,
    q_rope: Tensor | None,
    sources: Sequence[Entries],
    tables: Sequence[LatentTables],
    sinks: Tensor | None,
    out: Tensor,
    page_size: int,
) -> None:
    """`attend_latent`, into the contiguous `out`. Each source has its own `tables`."""
    tokens, heads, latent = q.shape
    shape = latent_shape(sources[0].cache)
    at_once = min(tile_size(heads), _HEADS_AT_ONCE)
    groups = blocks(heads, at_once)
    splits = max(1, min(_PROGRAMS // (tokens * groups), _MOST_SPLITS))
    parts = tokens * heads * splits if splits > 1 else 1
    results = q.new_empty(parts, latent, dtype=torch.float32)
    log2_masses = q.new_empty(parts, dtype=torch.float32)
    first, *others = (_operands(*pair) for pair in zip(sources, tables, strict=True))
    (second,) = others or [(None,) * len(first)]
    _attend_latent[(tokens * groups, splits)](
        q,
        q.stride(),
        q_rope,
        None if q_rope is None else q_rope.stride(),
        tables[0].positions,
        sinks,
        out,
        results,
        log2_masses,
        shape.scale * _LOG2_E.value,
        *first,
        *second,
        HEADS=heads,
        LATENT=latent,
        ROPE=shape.rope,
        PAGE_SIZE=page_size,
        TILE=(at_once, tile_size(latent), tile_size(shape.rope)),
        KEYS=_KEYS_AT_ONCE,
        LEAST_SPLIT=_LEAST_SPLIT,
        num_warps=at_once // 4,
        num_stages=2,
    )
    if splits > 1:
        grid = tokens * heads, blocks(latent, _MERGED_COLUMNS)
        _merge_splits[grid](
            out, results, log2_masses, splits, latent, _MOST_SPLITS, _MERGED_COLUMNS
        )


def tile_size(size: int) -> int:
    return power_of_two(max(size, LEAST_TILE))


def _operands(source: Entries, tables: LatentTables) -> tuple[object, ...]:
    shape = latent_shape(source.cache)
    chosen = None if source.chosen is None else source.chosen.contiguous()
    count = None if chosen is None else chosen.shape[1]
    return source.cache.data, tables.pages, tables.bases, chosen, count, shape.window, shape.stride


@triton.jit
def entry_rows(pages, entries, live, STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr):
    """Where a cache holds these entries of the sequence whose table is `pages`."""
    last = (entries + 1) * STRIDE - 1
    page = tl.load(pages + last // PAGE_SIZE, live, 0).to(tl.int64)
    return page * ((PAGE_SIZE + STRIDE - 1) // STRIDE) + last % PAGE_SIZE // STRIDE


@triton.jit
def _attend_latent(
    q,
    q_strides,
    q_rope,
    rope_strides,
    positions,
    sinks,
    out,
    results,
    log2_masses,
    scale,
    data,
    pages,
    bases,
    chosen,
    COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    other_data,
    other_pages,
    other_bases,
    other_chosen,
    OTHER_COUNT: tl.constexpr,
    OTHER_WINDOW: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_SPLIT: tl.constexpr,
):
    """Neighbouring programs take the heads of one token, and so read the same entries."""
    ROWS: tl.constexpr = TILE[0]
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, split, splits = tl.program_id(0) // GROUPS, tl.program_id(1), tl.num_programs(1)
    head = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS)
    column, real = tl.arange(0, TILE[1])[None, :], head < HEADS
    inside = real[:, None] & (column < LATENT)
    queries = tl.load(q + offset(q_strides, token, head[:, None], column), inside, 0.0)
    turned = queries  # Unused without RoPE.
    if ROPE > 0:
        pair = tl.arange(0, TILE[2])[None, :]
        place = offset(rope_strides, token, head[:, None], pair)
        turned = tl.load(q_rope + place, real[:, None] & (pair < ROPE), 0.0)
    top, mass = tl.full((ROWS,), _FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    if sinks is not None:  # The first split starts as if it had seen a key with a value of zero.
        top = tl.where(split == 0, tl.load(sinks + head, real, 0.0) * _LOG2_E, top)
        mass = tl.where(split == 0, 1.0, mass)
    end = tl.load(positions + token).to(tl.int32) + 1
    top, mass, total = _add_entries(
        top, mass, total, queries, turned, token, end, scale, data, pages, bases, chosen,
        COUNT, WINDOW, STRIDE, LATENT, ROPE, PAGE_SIZE, KEYS, LEAST_SPLIT,
    )  # fmt: skip
    if other_data is not None:
        top, mass, total = _add_entries(
            top, mass, total, queries, turned, token, end, scale,
            other_data, other_pages, other_bases, other_chosen,
            OTHER_COUNT, OTHER_WINDOW, OTHER_STRIDE, LATENT, ROPE, PAGE_SIZE, KEYS, LEAST_SPLIT,
        )  # fmt: skip
    total /= tl.where(mass == 0, 1.0, mass)[:, None]
    row = token.to(tl.int64) * HEADS + head
    if splits == 1:
        tl.store(out + row[:, None] * LATENT + column, total, inside)
    else:
        part = row * splits + split
        tl.store(log2_masses + part, top + tl.log2(mass), real)
        tl.store(results + part[:, None] * LATENT + column, total, inside & (mass != 0)[:, None])


@triton.jit
def _add_entries(
    top,
    mass,
    total,
    queries,
    turned,
    token,
    end,
    scale,
    data,
    pages,
    bases,
    chosen,
    COUNT: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    LEAST_SPLIT: tl.constexpr,
):
    """Takes a softmax on over this program's split of one cache. `end` is past the token."""
    pages += tl.load(bases + token)
    seen = end // STRIDE
    first, stop = 0, seen
    if WINDOW is not None:
        first = tl.maximum(seen - WINDOW, 0)
    if chosen is not None:
        chosen += token.to(tl.int64) * COUNT
        stop = tl.where(seen > 0, COUNT, 0)
    length = tl.maximum(tl.cdiv(stop - first, tl.num_programs(1) * KEYS) * KEYS, LEAST_SPLIT)
    begin = first + tl.program_id(1) * length
    stop = tl.minimum(begin + length, stop)
    column = tl.arange(0, queries.shape[1])[None, :]
    for base in range(begin, stop, KEYS):
        entries = base + tl.arange(0, KEYS)
        live = entries < stop
        if chosen is not None:
            entries = tl.load(chosen + entries, live, -1)
            live = (entries >= 0) & (entries < seen)
        rows = data + entry_rows(pages, entries, live, STRIDE, PAGE_SIZE)[:, None] * (LATENT + ROPE)
        values = tl.load(rows + column, live[:, None] & (column < LATENT), 0.0)
        scores = tl.dot(queries, values.T)
        if ROPE > 0:
            pair = tl.arange(0, turned.shape[1])[None, :]
            keys = tl.load(rows + LATENT + pair, live[:, None] & (pair < ROPE), 0.0)
            scores = tl.dot(turned, keys.T, scores)
        scores = tl.where(live[None, :], scores * scale, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
        top, mass = higher, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
    return top, mass, total


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out,
    results,
    log2_masses,
    splits,
    LATENT: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One head of one token. A split that saw nothing has stored no result."""
    row, split = tl.program_id(0), tl.arange(0, MOST_SPLITS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part = row * splits + split
    logs = tl.load(log2_masses + part, split < splits, -float("inf"))
    stored = (logs != -float("inf"))[:, None] & (column < LATENT)[None, :]
    parts = tl.load(results + part[:, None] * LATENT + column[None, :], stored, 0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), _FLOOR))
    mass = tl.sum(weights, 0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.where(mass == 0, 1.0, mass)
    tl.store(out + row * LATENT + column, merged, column < LATENT)
