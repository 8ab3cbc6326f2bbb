"""Decides which tokens each step computes.

There are no phases. A step spends its budget on sequences whose computed tokens lag their known
ones, in order of priority and then arrival. A sequence that lacks room takes it from the last in
that order, which is recomputed later. So the first always advances, and each becomes the first.

Keeps steps small after one has run out of memory, and lets them grow back.
"""

from __future__ import annotations

import bisect
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import structlog

from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.sequence import Sequence


@dataclass(frozen=True)
class StepBudget:
    sequences: int
    tokens: int  # No fewer than `sequences`.
    scored_tokens: int  # Each takes a row of logits, which is as wide as the vocabulary.
    # While a stream waits for each step to end, prompts get no more than this of one.
    prompt_tokens: int = sys.maxsize
    # A sequence that higher priorities keep out for this many steps goes first for a few tokens.
    starvation_steps: int = 256
    promoted_tokens: int = 64


class ScheduledSequence(NamedTuple):
    """The tokens of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, store: KVCacheManager, budget: StepBudget) -> None:
        self.store = store
        self.budget = replace(budget, sequences=min(budget.sequences, store.max_sequences))
        self.sequences: list[Sequence] = []
        self.preemptions = 0
        self._steps = 0
        self._arrivals = itertools.count()
        self._promoted: Sequence | None = None
        self._promoted_until = 0

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        sequence.last_step = self._steps
        self.store.add(sequence)
        bisect.insort(self.sequences, sequence, key=self._order)

    def remove(self, sequence: Sequence) -> None:
        self.store.remove(sequence)
        self.sequences.remove(sequence)
        if sequence is self._promoted:
            self._promoted = None

    def free_capacity(self, priority: Priority) -> tuple[int, int]:
        """Slots and tokens for new sequences. Those of lower priority would make way."""
        staying = [sequence for sequence in self.sequences if sequence.priority <= priority]
        leaving = [sequence for sequence in self.sequences if sequence.priority > priority]
        slots = max(0, self.budget.sequences - len(staying))
        return slots, self.store.room(staying, leaving, slots)

    def schedule(self, ready: Callable[[Sequence, int], int]) -> list[ScheduledSequence]:
        """`ready` says how far, up to a position, a sequence's inputs are at hand.

        Before the next call, each slice must be advanced in the store, or its sequence released.
        """
        store = self.store
        self._steps += 1
        self._take_turns()
        while len(store.running) > self.budget.sequences:  # The budget has shrunk.
            self._preempt(max(store.running, key=self._order))
        store.begin_step()
        slices = []
        spare = self.budget.tokens - len(store.running)  # Each of those is sure of one token.
        if self.budget.prompt_tokens < self.budget.tokens:
            prompts = sum(not self._is_decoding(sequence) for sequence in store.running)
            if prompts < len(store.running):
                spare = min(spare, max(0, self.budget.prompt_tokens - prompts))
        scored = self.budget.scored_tokens
        filling: set[bytes] = set()
        admitting = True
        for sequence in self.sequences:
            if sequence in store.running:
                spare += 1
                if not self._grow(sequence):
                    self._preempt(sequence)
                    admitting = False
                    continue
            else:
                prefix = store.cached_prefix(sequence, filling) if admitting and spare else None
                if prefix is not None:
                    # Nobody passes a sequence that does not fit, or a large one would never run.
                    admitting = self._admit(sequence, prefix)
                if sequence not in store.running:
                    continue
            start = sequence.computed
            end = min(len(sequence.tokens), start + spare)
            if sequence.scores_prompt:
                end = min(end, max(start, sequence.scored) + max(scored, 1))
            end = store.extend(sequence, ready(sequence, end))
            if sequence.scores_prompt:
                scored -= max(0, end - max(start, sequence.scored))
            spare -= end - start
            sequence.last_step = self._steps
            filling.update(store.coming(sequence, end))
            if end > start:
                slices.append(ScheduledSequence(sequence, start, end))
        return slices

    def _is_decoding(self, sequence: Sequence) -> bool:
        lag = len(sequence.tokens) - sequence.computed
        return sequence.generated > 0 and lag <= self.budget.prompt_tokens

    def _admit(self, sequence: Sequence, prefix: int) -> bool:
        store = self.store
        while len(store.running) >= self.budget.sequences or not store.admit(sequence, prefix):
            if not self._preempt_behind(sequence):
                return False
        if sequence.cached is None:
            sequence.cached = min(sequence.computed, sequence.prompt_length)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        while not self.store.grow(sequence):
            if not self._preempt_behind(sequence):
                return False
        return True

    def _preempt_behind(self, sequence: Sequence) -> bool:
        running = self.store.running
        last = next(s for s in reversed(self.sequences) if s in running or s is sequence)
        if last is not sequence:
            self._preempt(last)
        return last is not sequence

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.store.release(sequence)

    def _take_turns(self) -> None:
        """Let one starved sequence at a time go first."""
        before = self._promoted
        if before is not None:
            if before.generated >= self._promoted_until:
                self._promoted = None
        elif self.sequences and (top := self.sequences[0].priority) < self.sequences[-1].priority:
            lower = (sequence for sequence in self.sequences if sequence.priority > top)
            oldest = min(lower, key=lambda sequence: sequence.last_step)
            if self._steps - oldest.last_step > self.budget.starvation_steps:
                self._promoted = oldest
                self._promoted_until = oldest.generated + self.budget.promoted_tokens
        if self._promoted is not before:
            self.sequences.sort(key=self._order)

    def _order(self, sequence: Sequence) -> tuple[bool, int, int]:
        return sequence is not self._promoted, sequence.priority, sequence.arrival


# Steps between one growth and the next. They double whenever a growth proves too much.
_LEAST_PATIENCE, _MOST_PATIENCE = 32, 4096

log = structlog.get_logger()


class OomBackoff:
    """Sets a scheduler's budget, and so also how many jobs its worker claims."""

    def __init__(self, scheduler: Scheduler, role: str = "served") -> None:
        self._scheduler = scheduler
        self._role = role
        self._full = scheduler.budget
        self._patience = _LEAST_PATIENCE
        self._calm = 0
        self._has_grown = False

    def shrink(self, tokens: int, sequences: int) -> None:
        """A step of this size did not fit. Those in it keep their places, if each gets a token."""
        budget = self._scheduler.budget
        tokens = max(1, min(budget.tokens, tokens // 2))
        share = self._full.sequences * tokens // self._full.tokens
        self._set(tokens, min(budget.sequences, max(sequences, share, 1)))
        if self._has_grown:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._calm, self._has_grown = 0, False
        log.warning(
            "out of memory; taking smaller steps for a while",
            model=self._role,
            max_step_tokens=tokens,
            max_sequences=self._scheduler.budget.sequences,
        )

    def note_step(self) -> None:
        """Called before each step is scheduled."""
        if (budget := self._scheduler.budget) is self._full:
            return
        self._calm += 1
        if self._calm > self._patience:
            self._set(*(size + 1 + size // 2 for size in (budget.tokens, budget.sequences)))
            self._calm, self._has_grown = 0, True
            if self._scheduler.budget == self._full:
                self.lift()

    def lift(self) -> None:
        self._scheduler.budget = self._full
        log.info("steps are back at their full size", model=self._role)

    def _set(self, tokens: int, sequences: int) -> None:
        tokens = min(tokens, self._full.tokens)
        sequences = min(sequences, tokens, self._full.sequences)
        self._scheduler.budget = replace(self._full, tokens=tokens, sequences=sequences)
