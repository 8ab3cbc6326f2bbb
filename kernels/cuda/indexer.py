"""An indexer's scores, and the choice of the best entries, in memory that no context makes larger.

A program goes through one token's entries with room for `_FAN_IN` times as many as it is to choose.
Whenever that is full, it keeps only the best. Where tokens are too few to fill a card, each one's
entries are split over several programs, whose choices are then merged `_FAN_IN` at a time.

Scores are kept as ranks, which are integers in the same order. Candidates stay in the order of
their entries, so of equals the first wins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.latent_attention import entry_rows, tile_size
from tailrace.kernels.cuda.launch import offset
from tailrace.kernels.cuda.tables import LatentTables
from tailrace.kernels.interface.backend import NO_ENTRY, Cache
from tailrace.kernels.reference.latent import latent_shape

_FAN_IN = tl.constexpr(4)
_SPLITS = (16, 4)  # Powers of `_FAN_IN`.
_PROGRAMS = 512  # What a large card runs at once.
_KEYS_AT_ONCE = 128
_WARPS = 8
_ABSENT = tl.constexpr(-(2**31))  # Below the rank of any score.
_NO_ENTRY = tl.constexpr(NO_ENTRY)


def choose_entries(
    q: Tensor, weights: Tensor, cache: Cache, count: int, tables: LatentTables, page_size: int
) -> Tensor:
    tokens, heads, width = q.shape
    splits = next((x for x in _SPLITS if tokens * x <= _PROGRAMS), 1)
    room = _FAN_IN.value * tile_size(count)

    def candidates(programs: int) -> tuple[Tensor, ...]:
        return tuple(q.new_empty(programs, size, dtype=torch.int32) for size in (room, count))

    ranks, chosen = candidates(tokens * splits)
    _choose_entries[(tokens, splits)](
        q,
        q.stride(),
        weights,
        weights.stride(),
        cache.data,
        tables.pages,
        tables.bases,
        tables.positions,
        ranks,
        chosen,
        HEADS=heads,
        WIDTH=width,
        STRIDE=latent_shape(cache).stride,
        PAGE_SIZE=page_size,
        COUNT=count,
        ROOM=room,
        TILE=(tile_size(heads), tile_size(width), min(_KEYS_AT_ONCE, room)),
        num_warps=_WARPS,
        num_stages=2,
    )
    while len(chosen) > tokens:
        merged = candidates(len(chosen) // _FAN_IN.value)
        _merge_choices[(len(merged[0]),)](ranks, chosen, *merged, count, room, num_warps=_WARPS)
        ranks, chosen = merged
    return chosen


@triton.jit
def _choose_entries(
    q,
    q_strides,
    weights,
    weight_strides,
    data,
    pages,
    bases,
    positions,
    ranks,
    chosen,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    ROOM: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program's `ranks` begin with those of its `chosen`. The rest take new entries' ranks."""
    token, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    program = token.to(tl.int64) * splits + split
    ranks += program * ROOM
    chosen += program * COUNT
    pages += tl.load(bases + token)
    head, column = tl.arange(0, TILE[0]), tl.arange(0, TILE[1])[None, :]
    inside = (head < HEADS)[:, None] & (column < WIDTH)
    queries = tl.load(q + offset(q_strides, token, head[:, None], column), inside, 0.0)
    weights += token.to(tl.int64) * weight_strides[0] + head * weight_strides[1]
    shares = tl.load(weights, head < HEADS, 0.0).to(tl.float32)

    seen = (tl.load(positions + token).to(tl.int32) + 1) // STRIDE
    length = tl.maximum(tl.cdiv(seen, splits), COUNT)
    begin = split * length
    end = tl.minimum(begin + length, seen)
    slot = tl.arange(0, ROOM)
    # Even with no entries there is one turn, which marks every place as empty.
    for turn in range(tl.maximum(tl.cdiv(end - begin, ROOM - COUNT), 1)):
        first = begin + turn * (ROOM - COUNT)
        stop = tl.minimum(first + ROOM - COUNT, end)
        for base in range(first, stop, TILE[2]):
            entries = base + tl.arange(0, TILE[2])
            live = entries < stop
            rows = entry_rows(pages, entries, live, STRIDE, PAGE_SIZE)[:, None]
            keys = tl.load(data + rows * WIDTH + column, live[:, None] & (column < WIDTH), 0.0)
            products = tl.dot(keys, queries.T)
            scores = tl.sum(tl.where(products < 0, 0.0, products) * shares[None, :], 1)
            tl.store(ranks + COUNT + entries - first, _rank(scores), live)
        tl.debug_barrier()
        earlier = (slot < COUNT) & (turn > 0)
        fresh = first + slot - COUNT
        own = tl.load(ranks + slot, earlier | ((slot >= COUNT) & (fresh < stop)), _ABSENT)
        named = tl.load(chosen + slot, earlier, 0)
        _keep_best(own, tl.where(earlier, named, fresh), ranks, chosen, COUNT)


@triton.jit
def _merge_choices(
    ranks, chosen, merged_ranks, merged_chosen, COUNT: tl.constexpr, ROOM: tl.constexpr
):
    program, slot = tl.program_id(0), tl.arange(0, ROOM)
    source, place = program * _FAN_IN + slot // (ROOM // _FAN_IN), slot % (ROOM // _FAN_IN)
    own = tl.load(ranks + source * ROOM + place, place < COUNT, _ABSENT)
    entries = tl.load(chosen + source * COUNT + place, place < COUNT, _NO_ENTRY)
    _keep_best(own, entries, merged_ranks + program * ROOM, merged_chosen + program * COUNT, COUNT)


@triton.jit
def _rank(scores):
    """Both zeros have one rank, and NaN has that of infinity."""
    bits = tl.where(scores == scores, scores, float("inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _keep_best(ranks, entries, kept_ranks, kept_entries, COUNT: tl.constexpr):
    """Stores the `COUNT` best candidates in their order, perhaps over what they were read from."""
    kept = ranks != _ABSENT
    present = _count(kept)
    if present > COUNT:
        # The lowest rank to keep, bit by bit from the sign down.
        lowest = tl.where(_count(ranks >= 0) >= COUNT, 0, _ABSENT)
        for bit in range(31):
            trial = lowest + (0x40000000 >> bit)
            lowest = tl.where(_count(ranks >= trial) >= COUNT, trial, lowest)
        above, level = ranks > lowest, ranks == lowest
        kept = above | (level & (tl.cumsum(level.to(tl.int32), 0) <= COUNT - _count(above)))
    place = tl.cumsum(kept.to(tl.int32), 0) - 1
    slot = tl.arange(0, ranks.shape[0])
    empty = (slot >= present) & (slot < COUNT)
    tl.debug_barrier()
    tl.store(kept_ranks + place, ranks, kept)
    tl.store(kept_entries + place, entries, kept)
    tl.store(kept_ranks + slot, _ABSENT, empty)
    tl.store(kept_entries + slot, _NO_ENTRY, empty)


@triton.jit
def _count(marks):
    return tl.sum(marks.to(tl.int32), 0)
