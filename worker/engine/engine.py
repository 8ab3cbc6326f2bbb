"""Continuous batching: add sequences at any time, and step.

A step has four stages. The scheduler chooses a batch, the runner computes its logits, the sampler
draws from them, and `_finish` gives the tokens to their sequences. Only the first and the last
change a sequence or the cache.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from tailrace.kernels.interface.sampling import NO_TOKEN
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.recovery import Recovery
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.sampling import SampledBatch, Sampler
from tailrace.worker.engine.scheduler import Batch, ScheduledSequence, Scheduler, StepBudget
from tailrace.worker.engine.sequence import Sampled, Sequence
from tailrace.worker.engine.speculation.speculator import Speculator, forced_run, verify
from tailrace.worker.models.interface import LanguageModel


class EngineStats(NamedTuple):
    """How full an engine is. Slots of recurrent state count as pages."""

    sequences: int
    max_sequences: int
    pages: int
    free_pages: int


class Engine:
    """Generates tokens for a changing set of sequences, and hands each to its controller.

    One thread adds, aborts and steps. Others may read `stats`, `counters` and `step_tokens`.
    """

    def __init__(
        self,
        model: LanguageModel,
        scheduler: Scheduler,
        runner: ModelRunner,
        sampler: Sampler,
        speculator: Speculator,
    ) -> None:
        self.model = model
        self.backend = runner.backend
        self.step_tokens = 0  # The size of the latest step, from when it is scheduled.
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._runner = runner
        self._sampler = sampler
        self._speculator = speculator
        self._recovery = Recovery(scheduler, runner, self.abort)
        # These keep their blocks until the cache knows how much of the step was right.
        self._ended: dict[Sequence, Exception | None] = {}

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Does nothing to a sequence that has ended."""
        if sequence in self._scheduler.sequences:
            self._scheduler.remove(sequence)
            if proposer := self._speculator.proposer:
                proposer.forget(sequence)

    def step(self) -> None:
        """Raises only if the model itself is broken. Any other fault fails its own sequence."""
        for batch in self._schedule():
            if not self._run(batch):  # The error is gone by now, and the tensors that it held.
                self._recovery.back_off(batch)

    @property
    def has_sequences(self) -> bool:
        return bool(self._scheduler.sequences)

    @property
    def budget(self) -> StepBudget:
        """The limits on a step. They are lower for a while after one has run out of memory."""
        return self._scheduler.budget

    def free_capacity(self, priority: Priority) -> tuple[int, int]:
        """How many new sequences of this priority could run, and how many tokens they may hold."""
        return self._scheduler.free_capacity(priority)

    def stats(self) -> EngineStats:
        sequences, cache = self._scheduler.sequences, self._cache
        return EngineStats(len(sequences), self.budget.sequences, cache.size, cache.available)

    def counters(self) -> dict[str, int]:
        """Totals since the engine's start."""
        return {
            "preemptions": self._scheduler.preemptions,
            **self.model.counters(),
            **self._speculator.counters,
            "out_of_memory": self._recovery.oom_count + self._speculator.oom_count,
        }

    def _schedule(self) -> list[Batch]:
        """One batch, and after a failure one more for each sequence that is isolated."""
        self.step_tokens = 0
        batch = self._scheduler.schedule()
        if self._scheduler.image_errors:
            self._recovery.handle_image_errors()
        if self._speculator.proposer or any(part.sequence.guide for part in batch):
            batch = self._speculator.add_drafts(batch)
        self.step_tokens = sum(end - start for _, start, end in batch)
        if alone := [[part] for part in batch if part.sequence.is_isolated]:
            batch = [part for part in batch if not part.sequence.is_isolated]
        return [batch, *alone] if batch else alone

    def _run(self, batch: Batch) -> bool:
        """Returns whether there was memory for the batch."""
        try:
            forward = self._runner.forward(batch)
            sampled = self._sampler.sample(forward)
        except Exception as error:
            return self._recovery.contain(batch, error)
        self._recovery.pauses = 0
        if self._speculator.proposer:
            self._speculator.record_step(batch)
        self._finish(sampled)
        return True

    def _finish(self, sampled: SampledBatch) -> None:
        """Advance the cache, hand out the tokens, and remove the sequences that have ended."""
        drafted, grown = [], []
        for part, tokens in zip(sampled.batch, sampled.tokens, strict=True):
            sequence = part.sequence
            if sequence.draft:
                drafted.append((part, tokens[0]))
            else:
                self._cache.advance(sequence, part.end)
                if tokens and all(self._append(sequence, token) for token in tokens):
                    grown.append(sequence)
        if drafted:
            grown += self._verify(drafted, sampled)
        # A forced token needs no logits, unless it is to be scored: then it becomes a draft.
        guided = [s for s in grown if s.guide and s.logprobs is None and s not in self._ended]
        for sequence in guided:
            self._append_forced(sequence, len(guided))
        for sequence, error in self._ended.items():
            self.abort(sequence)
            if error is not None:
                sequence.controller.fail(error)
        self._ended.clear()

    def _verify(
        self, drafted: list[tuple[ScheduledSequence, Sampled]], sampled: SampledBatch
    ) -> list[Sequence]:
        """Takes the right part of each draft. Returns the sequences that need no isolation."""

        def sample(sequences: list[Sequence], accepted: int) -> list[Sampled]:
            work = partial(self._sampler.sample_after_draft, sampled, sequences, accepted)
            tokens = self._recovery.try_sampling(work, self.step_tokens, len(sequences))
            return tokens or [(NO_TOKEN, None)] * len(sequences)

        counts = verify({part.sequence: first for part, first in drafted}, sample, self._append)
        for part, _ in drafted:
            if part.sequence in counts:
                self._speculator.accept(part, counts[part.sequence])
            else:
                self._recovery.isolate(part.sequence, len(part.sequence.tokens))
        return [part.sequence for part, _ in drafted if part.sequence in counts]

    def _append(self, sequence: Sequence, sampled: Sampled) -> bool:
        """Gives a sequence its next token. Returns whether it goes on."""
        token, logprobs = sampled
        try:
            if token == NO_TOKEN:
                self._cache.evict(sequence)  # Its state may hold NaN.
                raise FloatingPointError("the model's logits hold NaN, or allow no token")
            if sequence.scores_prompt:
                sequence.scored += 1
            else:
                sequence.tokens.append(token)
            if not sequence.controller.accept(token, logprobs):
                return True
            self._ended[sequence] = None
        except Exception as error:
            self._ended[sequence] = error
        return False

    def _append_forced(self, sequence: Sequence, sharers: int) -> None:
        guide = sequence.guide
        assert guide is not None
        try:
            for _ in forced_run(sequence, sharers):
                if not (run := guide.forced_run()) or not self._append(sequence, (run[0], None)):
                    return
        except Exception as error:
            self._ended[sequence] = error
