"""An indexer's scores, and the choice of the best entries, in memory that no context makes larger.

A program goes through one token's entries with room for `_FAN_IN` times as many as it is to choose.
Whenever that is full, it keeps only the best. Where tokens are too few to fill a card, each one's
entries are split over several programs, whose choices are then merged `_FAN_IN` at a time.

Scores are kept as ranks, which are integers in the same order. Candidates stay in the order of
their entries, so of equals the first wins.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.latent_attention import entry_rows, tile_size
from tailrace.kernels.cuda.launch import blocks, offset
from tailrace.kernels.cuda.probing import Results, passes
from tailrace.kernels.cuda.tables import LatentTables
from tailrace.kernels.interface.state import NO_ENTRY, Cache, SequenceMetadata
from tailrace.kernels.reference.indexer import choose_for_span
from tailrace.kernels.reference.latent import latent_shape

_FAN_IN = tl.constexpr(4)
_SPLITS = (16, 4)  # Powers of `_FAN_IN`.
_PROGRAMS = 512  # What a large card runs at once.
_KEYS_AT_ONCE = 128
_WARPS = 8
_ABSENT = tl.constexpr(-(2**31))  # Below the rank of any score.
_NO_ENTRY = tl.constexpr(NO_ENTRY)


class IndexerKernels:
    """Our kernels for each size of indexer that they get right in the warm-up, or else torch."""

    def __init__(self) -> None:
        self._choosers: dict[Hashable, Callable[..., Tensor]] = {}

    def run(
        self,
        q: Tensor,
        weights: Tensor,
        cache: Cache,
        count: int,
        tables: LatentTables,
        page_size: int,
    ) -> Tensor:
        if (sizes := (q.shape[1], cache.shape, count)) not in self._choosers:
            is_right = passes("indexer", partial(_compare, q.shape[1], cache, count, page_size))
            self._choosers[sizes] = choose_entries if is_right else choose_in_torch
        return self._choosers[sizes](q, weights, cache, count, tables, page_size)


def _compare(heads: int, like: Cache, count: int, page_size: int) -> tuple[Results, Results]:
    """One token, whose entries fill the room twice. Whole numbers give exact scores, which tie."""
    shape, generator = latent_shape(like), torch.Generator().manual_seed(0)

    def whole_numbers(*size: int) -> Tensor:
        return torch.randint(-2, 3, size, generator=generator).to(like.data)

    length = (_FAN_IN.value * tile_size(count) + 1) * shape.stride
    pages = torch.arange(blocks(length, page_size), device=like.data.device).flip(0)
    cache = Cache(shape, whole_numbers(len(pages), *like.data.shape[1:]))
    tables = LatentTables(pages.int(), pages.new_zeros(1), pages.new_full((1,), length - 1))
    q, weights = whole_numbers(1, heads, shape.width), whole_numbers(1, heads)
    operands = q, weights, cache, count, tables, page_size
    actual = [choose_entries(*operands, splits) for splits in (1, _SPLITS[0])]
    return actual, [choose_in_torch(*operands)] * len(actual)


def choose_in_torch(
    q: Tensor, weights: Tensor, cache: Cache, count: int, tables: LatentTables, page_size: int
) -> Tensor:
    """It reads the tables on the host, so a model that needs it runs without graphs."""
    chosen = q.new_full((len(q), count), NO_ENTRY, dtype=torch.int32)
    tokens, first = int((tables.positions >= 0).sum()), 0
    bases, lengths = tables.bases[:tokens].unique_consecutive(return_counts=True)
    for base, length in zip(bases.tolist(), lengths.tolist(), strict=True):
        own, start = slice(first, first + length), int(tables.positions[first])
        pages = tables.pages[base : base + blocks(start + length, page_size)].tolist()
        span = SequenceMetadata(start, length, pages)
        chosen[own] = choose_for_span(span, q[own], weights[own], cache, count, page_size)
        first += length
    return chosen


def choose_entries(
    q: Tensor,
    weights: Tensor,
    cache: Cache,
    count: int,
    tables: LatentTables,
    page_size: int,
    splits: int | None = None,
) -> Tensor:
    tokens, heads, width = q.shape
    splits = splits or next((x for x in _SPLITS if tokens * x <= _PROGRAMS), 1)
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
