"""The kernels of `GraphSampler`. They read all that varies from a table, so a graph can hold them.

A pass over a row is split into blocks, and leaves a summary of each small group of tokens. One
program then settles the row, reading only the groups that the summaries cannot rule out. Every sum
has an order that depends on its row alone, and there are no atomics.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tailrace.kernels.cuda.launch import blocks, power_of_two
from tailrace.kernels.cuda.sample import COLDEST, INF, LOWEST, between, first_highest, noisy, scaled
from tailrace.kernels.interface.sampling import NO_TOKEN, SamplerLimits

# A draw's record in the table, in 64-bit words. A field of zero asks for nothing.
KEY, TEMPERATURE, TOP_K, TOP_P, MIN_P = map(tl.constexpr, range(5))  # All but the key are floats.
ROW = tl.constexpr(5)  # The address of the logits. Padding has none.
RAW = tl.constexpr(6)  # For logprobs, the address at which the unedited logits are kept.
LISTED = tl.constexpr(7)  # How many alternatives.
FORCED = tl.constexpr(8)  # The token plus one.
MASK = tl.constexpr(9)  # An address.
YIELDS = tl.constexpr(10)  # The mask allows only banned tokens.
SLOT, ENTRIES = map(tl.constexpr, (11, 12))  # Where its `Penalties` are kept, and their length.
# Lists in float32, which holds any token exactly. Each is an address and then a length.
CHANGES = tl.constexpr(13)  # For each, an index into the slot and a `Penalty`.
OVERRIDES = tl.constexpr(15)
BANS = tl.constexpr(17)
FIELDS = tl.constexpr(19)

# A draw's logprobs, in float32: its token's and that one's rank, then the alternatives'.
ALTERNATIVES = tl.constexpr(20)
TOP_TOKENS, TOP_LOGPROBS, SCORE_FIELDS = (
    tl.constexpr(2 + n * ALTERNATIVES.value) for n in range(3)
)

_LANES, _LIST_WARPS = 1024, 16  # Of a program that works through a list.
_NO_TOKEN = tl.constexpr(NO_TOKEN)
_LAST_PLACE = tl.constexpr(-(2**63))


class Tiles(NamedTuple):
    """How a row is divided. Sizes are powers of two."""

    group: int = 64  # Tokens. The groups that can hold a top-k of up to 64 then fill one tile.
    block: int = 2048  # Tokens. One row of a usual vocabulary then covers half of a large card.
    block_warps: int = 4
    tile: int = 64  # Groups that the program which settles a row reads at once.
    row_warps: int = 16


class Stages(NamedTuple):
    """The kernels that a step needs beyond those of greedy draws."""

    edits: bool  # Penalties, overrides or bans.
    noise: bool
    logprobs: bool


class SamplerKernels:
    """The device's side of a sampler: penalties, summaries, results, and the launches over them."""

    def __init__(self, limits: SamplerLimits, device: torch.device, tiles: Tiles) -> None:
        size, sequences, draws = limits
        self._size, self._tiles = size, tiles
        self._blocks = blocks(size, tiles.block)

        def summary(width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros(draws, self._blocks * width, dtype=dtype, device=device)

        groups = tiles.block // tiles.group
        self._penalties = torch.empty(sequences, 3, size, device=device)  # `Penalties` columns.
        self._peaks, self._scores, self._holders = (summary(groups) for _ in range(3))
        self._places, self._listed = summary(groups, torch.int64), summary(groups, torch.int32)
        self._block_peaks, self._masses = summary(1), summary(1)
        self._raw_peaks, self._raw_masses = summary(1), summary(1)

    def launch(
        self,
        table: torch.Tensor,
        tokens: torch.Tensor,
        logprobs: torch.Tensor,
        draws: int,
        stages: Stages,
    ) -> None:
        """Fills `tokens` and `logprobs` for the first records of `table`."""
        size, tiles, split = self._size, self._tiles, (self._blocks, draws)
        shape = {"ALIGNED": size % 16 == 0, "GROUP": tiles.group, "BLOCK": tiles.block}
        by_list = {"LANES": _LANES, "num_warps": _LIST_WARPS}
        by_block = {**shape, "num_warps": tiles.block_warps}
        by_row = {
            **shape,
            "BLOCKS": power_of_two(self._blocks),
            "TILE": tiles.tile,
            "num_warps": tiles.row_warps,
        }
        raw = (self._places, self._raw_peaks, self._raw_masses)
        race = (self._scores, self._holders, self._masses)
        if stages.logprobs:
            _survey_raw[split](table, *raw, size, **by_block)
        if stages.edits:
            _update_penalties[(draws,)](table, self._penalties, size, **by_list)
            # A fused multiply-add would round a penalty otherwise than the reference does.
            _edit[(draws,)](table, self._penalties, size, **by_list, enable_fp_fusion=False)
        _survey[split](table, self._peaks, self._block_peaks, size, **by_block)
        if stages.noise:
            _race[split](table, self._block_peaks, *race, size, **by_block)
        _settle[(draws,)](table, self._peaks, *race, self._listed, tokens, size, **by_row)
        if stages.logprobs:
            _score[(draws,)](table, *raw, self._listed, tokens, logprobs, size, **by_row)


@triton.jit
def _update_penalties(table, penalties, size, LANES: tl.constexpr):
    draw, lane = table + tl.program_id(0) * FIELDS, tl.arange(0, LANES)
    columns = penalties + tl.load(draw + SLOT) * 3 * size
    changes, count = _list(draw + CHANGES)
    for base in range(0, count, LANES):
        change = changes + 4 * (base + lane)
        entry = _index(change, base + lane < count, size)
        for column in tl.static_range(3):
            value = tl.load(change + 1 + column, entry < size)
            tl.store(columns + column * size + entry, value, entry < size)


@triton.jit
def _edit(table, penalties, size, LANES: tl.constexpr):
    """Applies a draw's penalties, overrides and bans to its row, in place."""
    draw, lane = table + tl.program_id(0) * FIELDS, tl.arange(0, LANES)
    row, columns = _row(draw + ROW, False), penalties + tl.load(draw + SLOT) * 3 * size
    entries = tl.minimum(tl.load(draw + ENTRIES).to(tl.int32), size)
    overrides, overridden = _list(draw + OVERRIDES)
    bans, banned = _list(draw + BANS)
    # An override starts from the unpenalized logit, so its result waits in its divisor's place.
    for base in range(0, overridden, LANES):
        override = overrides + 3 * (base + lane)
        token = _index(override, base + lane < overridden, size)
        x = _penalized(row + token, override + 1, override + 2, token < size)
        tl.debug_barrier()
        tl.store(override + 1, x, token < size)
    for base in range(0, entries, LANES):
        entry = columns + base + lane
        token = _index(entry, base + lane < entries, size)
        x = _penalized(row + token, entry + size, entry + 2 * size, token < size)
        tl.debug_barrier()
        tl.store(row + token, x, token < size)
    tl.debug_barrier()
    for base in range(0, overridden, LANES):
        override = overrides + 3 * (base + lane)
        token = _index(override, base + lane < overridden, size)
        tl.store(row + token, tl.load(override + 1, token < size), token < size)
    tl.debug_barrier()
    for base in range(0, banned, LANES):
        token = _index(bans + base + lane, base + lane < banned, size)
        tl.store(row + token, -INF, token < size)


@triton.jit
def _survey(
    table, peaks, block_peaks, size,
    ALIGNED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Masks a block in place, and notes the highest logit of each group, with +inf for NaN."""
    draw, block, group, token = _block(table, GROUP, BLOCK)
    mask = tl.load(draw + MASK)
    if tl.load(draw + ROW) != 0:
        row, inside = _row(draw + ROW, ALIGNED), token < size
        if mask != 0:
            unmasked = tl.load(row + token, inside)
            bits = tl.load(mask.to(tl.pointer_type(tl.int32)) + (token >> 5), inside, 0)
            allowed = (bits >> (token & 31)) & 1 != 0
            masked = tl.where(allowed, tl.where(tl.load(draw + YIELDS) != 0, 0.0, unmasked), -INF)
            # The reference masks these draws only after a first try, which a fault anywhere ends.
            if _real(draw + TOP_K) + _real(draw + MIN_P) == 0 and _real(draw + TOP_P) >= 1:
                masked = tl.where(unmasked < INF, masked, INF)
            tl.debug_barrier()
            tl.store(row + token, masked, inside)
            tl.debug_barrier()
        x = tl.load(row + token, inside, -INF)
        highest = tl.max(tl.where(x == x, x, INF), 1)
        tl.store(peaks + group, highest)
        tl.store(block_peaks + block, tl.max(highest, 0))


@triton.jit
def _race(
    table, block_peaks, scores, holders, masses, size,
    ALIGNED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Notes a block's mass, and each group's best noisy score with the scaled logit that holds it.

    A draw with a top-k needs none of that, since its peaks rule out nearly every group.
    """
    draw, block, group, token = _block(table, GROUP, BLOCK)
    temperature = _real(draw + TEMPERATURE).to(tl.float32)
    if temperature >= COLDEST and not _has_top_k(draw, size):
        first, count, lane = block - tl.program_id(0), tl.num_programs(0), tl.arange(0, 128)
        highest = tl.full((128,), -INF, tl.float32)
        for base in range(0, count, 128):
            others = tl.load(block_peaks + first + base + lane, base + lane < count, -INF)
            highest = tl.maximum(highest, others)
        best = tl.max(highest, 0)
        if tl.abs(best) != INF:
            x = scaled((_row(draw + ROW, ALIGNED), size, best, temperature), token)
            score = noisy(x, token, _key(draw))
            top = tl.max(score, 1)
            tl.store(scores + group, top)
            tl.store(holders + group, tl.max(tl.where(score == top[:, None], x, -INF), 1))
            tl.store(masses + block, tl.sum(tl.sum(tl.exp(x), 1), 0))


@triton.jit
def _settle(
    table, peaks, scores, holders, masses, listed, tokens, size,
    ALIGNED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Picks a draw's token. `floor` is the lowest scaled logit that can still win."""
    draw = table + tl.program_id(0) * FIELDS
    if tl.load(draw + ROW) != 0:
        row, temperature = _row(draw + ROW, ALIGNED), _real(draw + TEMPERATURE).to(tl.float32)
        first, group, real = _summaries(size, BLOCK, BLOCK // GROUP, BLOCKS)
        highest = tl.load(peaks + first + group, real, -INF)
        best, best_group = first_highest(highest, group, size)
        forced = tl.load(draw + FORCED).to(tl.int32)
        if tl.abs(best) == INF:
            token = tl.full((), _NO_TOKEN, tl.int32)
        elif forced != 0:
            token = forced - 1
        elif temperature < COLDEST:
            member = best_group * GROUP + tl.arange(0, GROUP)
            _, token = first_highest(tl.load(row + member, member < size, -INF), member, size)
        else:
            scaling, own = (row, size, best, temperature), listed + first
            highest, top_p = tl.div_rn(highest - best, temperature), _real(draw + TOP_P)
            floor, raced = tl.full((), LOWEST, tl.float32), not _has_top_k(draw, size)
            if raced:
                first_block, block, real_block = _summaries(size, BLOCK, 1, BLOCKS)
                parts = tl.load(masses + first_block + block, real_block, 0.0)
                total = tl.sum(parts.to(tl.float64), 0)
            else:
                floor = _kth_highest(scaling, highest, own, _real(draw + TOP_K), GROUP, TILE)
                total = tl.zeros((), tl.float64)
                if top_p < 1:
                    total = _mass(scaling, _select(own, highest >= floor), floor, GROUP, TILE)
            floor = tl.maximum(floor, tl.minimum(tl.log(_real(draw + MIN_P).to(tl.float32)), 0.0))

            # Top-p needs no cutoff: the winner stands if the likelier tokens hold less than p, and
            # otherwise is among them. That takes 1 + ln(1 / p) rounds on average.
            token, unsure = tl.zeros((), tl.int32), tl.full((), True, tl.int1)
            while unsure:
                score = tl.load(scores + first + group, real & raced, INF)
                holder = tl.load(holders + first + group, real & raced, -INF)
                assured = tl.max(tl.where(holder >= floor, score, -INF), 0)
                rivals = _select(own, (highest >= floor) & (score >= assured))
                token = _winner(scaling, rivals, floor, _key(draw), GROUP, TILE)
                x = scaled(scaling, token)
                unsure = (top_p < 1) & (x < 0) & (x >= floor)  # The floor can only rise.
                if unsure:
                    floor = _next_up(x)
                    likelier = _mass(scaling, _select(own, highest >= floor), floor, GROUP, TILE)
                    unsure = likelier >= top_p * total
        tl.store(tokens + tl.program_id(0), token.to(tl.int64))


@triton.jit
def _kth_highest(scaling, peaks, listed, k, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Bisects the groups' peaks, whose k-th is a lower bound, and then the groups that reach it."""
    low, high = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    while low < high:
        pivot = between(low, high)
        if tl.sum((peaks > pivot).to(tl.int32), 0) < k:
            high = tl.max(tl.where(peaks <= pivot, peaks, -INF), 0)
        else:
            low = tl.min(tl.where(peaks > pivot, peaks, 0.0), 0)
    groups, high = _select(listed, peaks >= low), tl.zeros((), tl.float32)
    while low < high:
        pivot = between(low, high)
        count = tl.zeros((TILE, GROUP), tl.int32)
        above, below = tl.zeros((TILE, GROUP), tl.float32), tl.full((TILE, GROUP), -INF, tl.float32)
        for base in range(0, groups[1], TILE):
            x = scaled(scaling, _members(groups, base, scaling[1], GROUP, TILE))
            count += (x > pivot).to(tl.int32)
            above = tl.minimum(above, tl.where(x > pivot, x, 0.0))
            below = tl.maximum(below, tl.where(x > pivot, -INF, x))
        if tl.sum(count) < k:
            high = tl.max(below)
        else:
            low = tl.min(above)
    return low


@triton.jit
def _mass(scaling, groups, floor, GROUP: tl.constexpr, TILE: tl.constexpr):
    mass = tl.zeros((TILE, GROUP), tl.float32)
    for base in range(0, groups[1], TILE):
        x = scaled(scaling, _members(groups, base, scaling[1], GROUP, TILE))
        mass += tl.where(x >= floor, tl.exp(x), 0.0)
    return tl.sum(tl.sum(mass, 1).to(tl.float64), 0)


@triton.jit
def _winner(scaling, groups, floor, key, GROUP: tl.constexpr, TILE: tl.constexpr):
    highest, holder = tl.full((TILE, GROUP), -INF, tl.float32), tl.zeros((TILE, GROUP), tl.int32)
    for base in range(0, groups[1], TILE):
        token = _members(groups, base, scaling[1], GROUP, TILE)
        x = scaled(scaling, token)
        score = tl.where(x >= floor, noisy(x, token, key), -INF)
        holder = tl.where(score > highest, token, holder)
        highest = tl.maximum(score, highest)
    _, winner = first_highest(highest, holder, scaling[1])
    return winner


@triton.jit
def _survey_raw(
    table, places, raw_peaks, raw_masses, size,
    ALIGNED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Keeps a block from the edits, and notes its part of the softmax and each group's leader."""
    draw, block, group, token = _block(table, GROUP, BLOCK)
    if tl.load(draw + RAW) != 0:
        x = tl.load(_row(draw + ROW, ALIGNED) + token, token < size, -INF)
        if tl.load(draw + RAW) != tl.load(draw + ROW):
            tl.store(_row(draw + RAW, ALIGNED) + token, x, token < size)
        peak = tl.maximum(tl.max(x), LOWEST)
        tl.store(places + group, tl.max(_place(x, token, size), 1))
        tl.store(raw_peaks + block, peak)
        tl.store(raw_masses + block, tl.sum(tl.exp(x - peak)))


@triton.jit
def _score(
    table, places, raw_peaks, raw_masses, listed, tokens, logprobs, size,
    ALIGNED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Ranks a draw's token, and lists alternatives by taking the best leader, one at a time."""
    draw, out = table + tl.program_id(0) * FIELDS, logprobs + tl.program_id(0) * SCORE_FIELDS
    token = tl.load(tokens + tl.program_id(0))
    if tl.load(draw + RAW) != 0 and token != _NO_TOKEN:
        row = _row(draw + RAW, ALIGNED)
        first_block, block, real_block = _summaries(size, BLOCK, 1, BLOCKS)
        peaks = tl.load(raw_peaks + first_block + block, real_block, -INF)
        masses = tl.load(raw_masses + first_block + block, real_block, 0.0)
        best = tl.max(peaks, 0)
        log_total = tl.log(tl.sum(masses * tl.exp(peaks - best), 0))

        first, group, real = _summaries(size, BLOCK, BLOCK // GROUP, BLOCKS)
        leaders = tl.load(places + first + group, real, _LAST_PLACE)
        chosen = tl.load(row + token, token < size, -INF)
        groups = _select(listed + first, _logit(leaders) > chosen)
        ahead = tl.zeros((TILE, GROUP), tl.int32)
        for base in range(0, groups[1], TILE):
            member = _members(groups, base, size, GROUP, TILE)
            ahead += (tl.load(row + member, member < size, -INF) > chosen).to(tl.int32)
        tl.store(out, chosen - best - log_total)
        tl.store(out + 1, (tl.sum(ahead) + 1).to(tl.float32))

        for rank in range(tl.load(draw + LISTED).to(tl.int32)):
            place = tl.max(leaders, 0)
            leader = 0x7FFFFFFF - place.to(tl.int32)
            tl.store(out + TOP_TOKENS + rank, leader.to(tl.float32))
            tl.store(out + TOP_LOGPROBS + rank, _logit(place) - best - log_total)
            peer = leader // GROUP * GROUP + tl.arange(0, GROUP)
            peers = _place(tl.load(row + peer, peer < size, -INF), peer, size)
            successor = tl.max(tl.where(peers < place, peers, _LAST_PLACE), 0)
            leaders = tl.where(leaders == place, successor, leaders)


@triton.jit
def _place(x, token, size):
    """An integer that orders tokens by their logits, and the lower id first among equals."""
    bits = _ordered(x.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(token < size, bits << 32 | (0x7FFFFFFF - token), _LAST_PLACE)


@triton.jit
def _logit(place):
    """NaN for the last place."""
    return _ordered((place >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _block(table, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """A program's record, where its block's and its groups' summaries go, and its tokens."""
    block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    group = tl.arange(0, BLOCK // GROUP)
    token = tl.program_id(0) * BLOCK + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return table + tl.program_id(1) * FIELDS, block, block * (BLOCK // GROUP) + group, token


@triton.jit
def _summaries(size, BLOCK: tl.constexpr, EACH: tl.constexpr, BLOCKS: tl.constexpr):
    """Where a row's summaries begin, at so many to a block, their indices, and which exist."""
    count, index = tl.cdiv(size, BLOCK) * EACH, tl.arange(0, BLOCKS * EACH)
    return tl.program_id(0) * count, index, index < count


@triton.jit
def _select(listed, wanted):
    """Lists the groups that are wanted, in order and in place of the last list, for `_members`."""
    ones = wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, wanted.shape[0]), wanted)
    tl.debug_barrier()
    return listed, tl.sum(ones, 0)


@triton.jit
def _members(groups, base, size, GROUP: tl.constexpr, TILE: tl.constexpr):
    """`[TILE, GROUP]` tokens. Those after the list's end lie past the row's."""
    listed, count = groups
    index = base + tl.arange(0, TILE)
    group = tl.load(listed + index, index < count, tl.cdiv(size, GROUP))
    return group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def _penalized(logits, divisors, offsets, given):
    x, divisor = tl.load(logits, given), tl.load(divisors, given)
    return tl.where(x > 0, tl.div_rn(x, divisor), x * divisor) + tl.load(offsets, given)


@triton.jit
def _index(floats, given, size):
    """`size`, which is past the end, where none is given or it is negative."""
    index = tl.load(floats, given, -1.0).to(tl.int32)
    return tl.where(index >= 0, index, size)


@triton.jit
def _next_up(negative):
    return (negative.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def _has_top_k(draw, size):
    top_k = _real(draw + TOP_K)
    return (top_k > 0) & (top_k < size)


@triton.jit
def _key(draw):
    key = tl.load(draw + KEY)
    return key.to(tl.uint32), (key >> 32).to(tl.uint32)


@triton.jit
def _real(field):
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def _list(field):
    return tl.load(field).to(tl.pointer_type(tl.float32)), tl.load(field + 1).to(tl.int32)


@triton.jit
def _row(field, ALIGNED: tl.constexpr):
    row = tl.load(field).to(tl.pointer_type(tl.float32))
    if ALIGNED:
        row = tl.multiple_of(row, 16)
    return row
