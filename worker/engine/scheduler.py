"""The schedule stage of a step: which tokens of which sequences it computes.

There are no phases. A step spends its budget on sequences whose computed tokens lag their known
ones, in one order. A sequence that lacks room takes it from the last in that order, which is
recomputed later. So the first always advances, and each becomes the first.

One owner's sequences go by priority and then arrival. Among owners, a sequence goes by how much of
the engine its owner's earlier ones take, in slots or in cache, whichever is more: this is dominant
resource fairness. Any request may ask for a high priority, so that counts for nothing against
another owner. The lowest priority makes way for everyone.
"""

from __future__ import annotations

import heapq
import itertools
import math
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import structlog

from tailrace.kernels.interface.sampling import SamplerLimits
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.adapters import AdapterSlots
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.sequence import Sequence

_ENCODING_TIME = 0.1  # Seconds of each step that may go to images.
# Steps between one growth of a shrunken budget and the next. Doubled if a growth was too much.
_MIN_WAIT, _MAX_WAIT = 32, 4096

log = structlog.get_logger()


@dataclass(frozen=True)
class StepBudget:
    """The limits on one step."""

    sequences: int
    tokens: int  # No fewer than `sequences`.
    scored_tokens: int  # Each takes a row of logits, which is as wide as the vocabulary.
    # While a stream waits for each step to end, prompts get no more than this of one.
    prompt_tokens: int = sys.maxsize
    # Beyond so many, a step takes longer in proportion, so one owner's sequences slow another's.
    saturating_sequences: int = sys.maxsize
    # A sequence that higher priorities keep out for this many steps goes first for a few tokens.
    starvation_steps: int = 256
    promoted_tokens: int = 64
    longest_block: int = 0  # One block (see `Media`) may pass the limits on tokens.

    def sampler_limits(self, vocabulary: int) -> SamplerLimits:
        """A scored prompt and drafts may each take `scored_tokens` rows, beside everyone's own."""
        rows = self.sequences + 2 * self.scored_tokens + self.longest_block
        return SamplerLimits(vocabulary, self.sequences, rows)

    def capped(self, tokens: int) -> StepBudget:
        return replace(self, tokens=max(self.sequences, min(self.tokens, tokens)))


class ScheduledSequence(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


Batch = list[ScheduledSequence]


def token_count(batch: Batch) -> int:
    return sum([end - start for _, start, end in batch])


class Party(NamedTuple):
    """An owner's sequences of the lowest priority, or all its others. They have one share."""

    yields: bool
    owner: str


class Scheduler:
    """Keeps the sequences in order, admits and preempts them, and fills each step."""

    def __init__(
        self,
        cache: KVCacheManager,
        budget: StepBudget,
        role: str = "served",
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.cache = cache
        self.adapters = adapters
        sequences = min(budget.sequences, cache.max_sequences)
        self.backoff = OomBackoff(replace(budget, sequences=sequences), role)
        self.image_errors: dict[Sequence, Exception] = {}  # Left by `schedule`, for recovery.
        self.sequences: list[Sequence] = []
        self.cache_tokens = max(1, cache.free_tokens([], [], sequences))
        self.preemptions = 0
        self._is_sorted = True
        self._is_shared = False  # Among several owners.
        self._priorities: set[Priority] = set()
        self._steps = 0
        self._arrivals = itertools.count()
        self._promoted: Sequence | None = None
        self._promoted_until = 0

    @property
    def budget(self) -> StepBudget:
        return self.backoff.budget

    def add(self, sequence: Sequence) -> None:
        sequence.in_engine = True
        sequence.arrival = next(self._arrivals)
        sequence.last_step = self._steps
        sequence.max_length = min(sequence.max_length, self.cache.max_length)
        self.cache.add(sequence)
        self.sequences.append(sequence)
        self._is_sorted = False

    def remove(self, sequence: Sequence) -> None:
        sequence.in_engine = False
        self.cache.remove(sequence)
        self.sequences.remove(sequence)
        self._is_sorted = False
        if sequence is self._promoted:
            self._promoted = None

    def free_capacity(self, priority: Priority) -> tuple[int, int]:
        """How many new sequences fit, and tokens. Those of lower priority would make way."""
        staying = [sequence for sequence in self.sequences if sequence.priority <= priority]
        leaving = [sequence for sequence in self.sequences if sequence.priority > priority]
        slots = max(0, self.budget.sequences - len(staying))
        return slots, self.cache.free_tokens(staying, leaving, slots)

    def schedule(self) -> Batch:
        """Before the next call, each sequence must be advanced in the cache, or released."""
        cache, budget = self.cache, self.backoff.begin_step()
        deadline = time.monotonic() + _ENCODING_TIME
        self._steps += 1
        self._sort()
        self._promote_starved()
        while len(cache.running) > budget.sequences:  # The budget has shrunk.
            self._preempt(next(s for s in reversed(self.sequences) if s in cache.running))
        cache.begin_step(self.sequences)
        batch = []
        tokens, rows = self._wants()
        spare = _TokenShares(self._spare_tokens(budget), tokens)
        scored = _TokenShares(budget.scored_tokens, rows)
        filling: set[bytes] = set()  # The pages that sequences in this step are computing.
        resting = self._resting(budget)
        if self.adapters:
            resting |= self.adapters.left_out(self.sequences)
        if self._is_shared:
            resting |= self._resting_guides(resting)
        admitting = True
        has_overrun = False
        last_slot = cache.page_size - 1
        for sequence in self.sequences:
            if sequence.is_ending or sequence in resting:
                continue
            # Most of a step: one token in the middle of a page needs nothing from the cache.
            start = sequence.computed
            is_inside = 0 < start % cache.page_size < last_slot
            if is_inside and sequence.length == start + 1 and sequence.media is None:
                sequence.last_step = self._steps
                batch.append(ScheduledSequence(sequence, start, start + 1))
                continue
            party, is_running = self._party(sequence), sequence in cache.running
            if is_running:
                if not self._grow(sequence):
                    self._preempt(sequence)
                    admitting = False
                    continue
            elif admitting and (spare.left_for(party) or len(cache.running) == budget.tokens):
                prefix = cache.cached_prefix(sequence, filling)
                if prefix is not None:
                    # Nobody passes a sequence that does not fit, or a large one would never run.
                    admitting = self._admit(sequence, prefix)
            if sequence not in cache.running or sequence in cache.restoring:
                continue
            start = sequence.computed
            if sequence.cached is None:
                sequence.cached = min(start, sequence.prompt_length)
            end = min(sequence.length, start + max(1, is_running + spare.left_for(party)))
            if sequence.scores_prompt:
                end = min(end, max(start, sequence.scored) + max(scored.left_for(party), 1))
            if sequence.media is not None:
                block = sequence.media.block_around(end)
                if block and block.start <= start and not has_overrun:
                    end, has_overrun = block.stop, True  # One block a step may pass the budget.
                elif block:
                    end = max(start, block.start)
                try:
                    end = sequence.media.reach(start, end, deadline)
                except Exception as error:
                    self.image_errors[sequence], end = error, start
            end = cache.extend(sequence, end)
            if sequence.scores_prompt:
                scored.spend(party, max(0, end - max(start, sequence.scored)))
            spare.spend(party, end - start - is_running)
            sequence.last_step = self._steps
            filling.update(cache.upcoming_hashes(sequence, end))
            if end > start:
                batch.append(ScheduledSequence(sequence, start, end))
        return batch

    def _spare_tokens(self, budget: StepBudget) -> int:
        """What a step has left, once each running sequence is sure of one token."""
        running = self.cache.running
        spare = budget.tokens - len(running)
        if budget.prompt_tokens < budget.tokens:
            prompts = sum(not _is_decoding(sequence, budget) for sequence in running)
            if prompts < len(running):
                return min(spare, max(0, budget.prompt_tokens - prompts))
        return spare

    def _wants(self) -> tuple[Counter[Party], Counter[Party]]:
        """The spare tokens and the scored rows that each party could use, if owners compete."""
        tokens, rows = Counter[Party](), Counter[Party]()
        for sequence in self.sequences[: self.budget.sequences] if self._is_shared else ():
            if (lag := sequence.length - sequence.computed - (sequence in self.cache.running)) > 0:
                tokens[self._party(sequence)] += lag
                if sequence.scores_prompt:
                    rows[self._party(sequence)] += lag
        return tokens, rows

    def _resting(self, budget: StepBudget) -> set[Sequence]:
        """The streams that sit this step out, so that their party has no more of it than the next.

        They take turns, and the step stays large enough to saturate the device.
        """
        running = self.cache.running
        if not self._is_shared or len(running) <= budget.saturating_sequences:
            return set()
        (largest, count), *others = Counter(map(self._party, running)).most_common()
        rivals = [n for party, n in others if party.yields <= largest.yields]
        if not rivals:
            return set()
        excess = min(count - rivals[0], len(running) - budget.saturating_sequences)
        own = (s for s in self.sequences if s in running and self._party(s) == largest)
        streams = [s for s in own if _is_decoding(s, budget)]
        return set(heapq.nlargest(excess, reversed(streams), key=lambda s: s.last_step))

    def _resting_guides(self, resting: set[Sequence]) -> set[Sequence]:
        """The longest wait is asked first, or an owner's first slow grammar takes all its time."""
        running = self.cache.running
        guided = [s for s in self.sequences if s.must_rest and not (s.is_ending or s in resting)]
        guided.sort(key=lambda s: (s not in running and s.generated > 0, s.last_step))
        return set(filter(_guide_must_rest, guided))

    def _admit(self, sequence: Sequence, prefix: int) -> bool:
        cache = self.cache
        while len(cache.running) >= self.budget.sequences or not cache.admit(sequence, prefix):
            if not self._preempt_behind(sequence):
                return False
        return True

    def _grow(self, sequence: Sequence) -> bool:
        while not self.cache.grow(sequence):
            if not self._preempt_behind(sequence):
                return False
        return True

    def _preempt_behind(self, sequence: Sequence) -> bool:
        running = self.cache.running
        last = next(s for s in reversed(self.sequences) if s in running or s is sequence)
        if last is not sequence:
            self._preempt(last)
        return last is not sequence

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.cache.release(sequence)

    def _promote_starved(self) -> None:
        """Let one starved sequence at a time go before all others of its owner."""
        before = self._promoted
        if before is not None:
            if before.generated >= self._promoted_until:
                self._promoted = None
        elif len(self._priorities) > 1:
            top = min(self._priorities)
            lower = (sequence for sequence in self.sequences if sequence.priority > top)
            oldest = min(lower, key=lambda sequence: sequence.last_step)
            if self._steps - oldest.last_step > self.budget.starvation_steps:
                self._promoted = oldest
                self._promoted_until = oldest.generated + self.budget.promoted_tokens
        if self._promoted is not before:
            self._is_sorted = False
            self._sort()

    def _sort(self) -> None:
        """Only when sequences come or go: two that grew past each other would keep swapping."""
        if self._is_sorted:
            return
        sequences, promoted = self.sequences, self._promoted
        self._is_sorted = True
        self._is_shared = len({sequence.owner for sequence in sequences}) > 1
        self._priorities = {sequence.priority for sequence in sequences}
        sequences.sort(key=lambda s: (s is not promoted, s.priority, s.arrival))
        if not self._is_shared:
            return
        slots, tokens, order = Counter[Party](), Counter[Party](), {}
        for sequence in sequences:
            party = self._party(sequence)
            share = max(slots[party] / self.budget.sequences, tokens[party] / self.cache_tokens)
            order[sequence] = party.yields, share, sequence.arrival
            slots[party] += 1
            tokens[party] += sequence.length
        sequences.sort(key=order.__getitem__)

    def _party(self, sequence: Sequence) -> Party:
        yields = sequence.priority == Priority.BATCH and sequence is not self._promoted
        return Party(yields, sequence.owner)


class _TokenShares:
    """So many tokens of a step. Each party that wants some has an equal part set aside for it."""

    def __init__(self, tokens: int, wants: Counter[Party]) -> None:
        self._free = tokens
        self._parts: dict[Party, int] = {}
        for yields in (False, True) if wants else ():
            parties = sorted((p for p in wants if p.yields == yields), key=wants.__getitem__)
            for served, party in enumerate(parties):
                equal = math.ceil(self._free / (len(parties) - served))
                self._parts[party] = min(wants[party], equal)
                self._free -= self._parts[party]

    def left_for(self, party: Party) -> int:
        return max(0, self._free + self._parts.get(party, 0))

    def spend(self, party: Party, tokens: int) -> None:
        part = self._parts.get(party, 0)
        self._parts[party] = max(0, part - tokens)
        self._free -= max(0, tokens - part)


class OomBackoff:
    """A step budget that halves when a step runs out of memory, and then grows back.

    It also sets how many jobs the worker claims.
    """

    def __init__(self, budget: StepBudget, role: str) -> None:
        self.budget = self._full = budget
        self._role = role
        self._wait = _MIN_WAIT
        self._waited = 0
        self._has_grown = False

    def shrink(self, tokens: int, sequences: int) -> None:
        """A step of this size did not fit. Those in it keep their places, if each gets a token."""
        tokens = max(1, min(self.budget.tokens, tokens // 2))
        share = self._full.sequences * tokens // self._full.tokens
        self._set(tokens, min(self.budget.sequences, max(sequences, share, 1)))
        if self._has_grown:
            self._wait = min(2 * self._wait, _MAX_WAIT)
        self._waited, self._has_grown = 0, False
        log.warning(
            "out of memory; taking smaller steps for a while",
            model=self._role,
            max_step_tokens=tokens,
            max_sequences=self.budget.sequences,
        )

    def begin_step(self) -> StepBudget:
        if (budget := self.budget) is not self._full:
            self._waited += 1
            if self._waited > self._wait:
                self._set(*(size + 1 + size // 2 for size in (budget.tokens, budget.sequences)))
                self._waited, self._has_grown = 0, True
                if self.budget == self._full:
                    self.reset()
        return self.budget

    def reset(self) -> None:
        self.budget = self._full
        log.info("steps are back at their full size", model=self._role)

    def _set(self, tokens: int, sequences: int) -> None:
        tokens = min(tokens, self._full.tokens)
        sequences = min(sequences, tokens, self._full.sequences)
        self.budget = replace(self._full, tokens=tokens, sequences=sequences)


def _guide_must_rest(sequence: Sequence) -> bool:
    return sequence.must_rest is not None and sequence.must_rest()


def _is_decoding(sequence: Sequence, budget: StepBudget) -> bool:
    lag = sequence.length - sequence.computed
    return sequence.length > sequence.prompt_length and lag <= budget.prompt_tokens
