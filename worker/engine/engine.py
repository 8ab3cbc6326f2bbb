"""Continuous batching: add sequences at any time, and step.

A step has four stages. The scheduler chooses a batch, the runner computes its logits, the sampler
draws from them, and `_finish` gives the tokens to their sequences.

On a GPU the host runs one step ahead. It enqueues a forward pass whose input tokens are still being
drawn, and finishes the step before while the device works on that. A sequence that turns out to
have ended wastes a row, which is never sampled.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tailrace.kernels.interface.sampling import NO_TOKEN, DrawnTokens, Logprobs
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.engine.recovery import Recovery
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.sampling import SampledBatch, Sampler
from tailrace.worker.engine.scheduler import (
    Batch,
    ScheduledSequence,
    Scheduler,
    StepBudget,
    token_count,
)
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.engine.speculation.speculator import Speculator, forced_run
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
        *,
        runs_ahead: bool = False,
    ) -> None:
        self.model = model
        self.implementation, self.batched = model.implementation, model.batched
        self.backend = runner.backend
        self.cache_tokens = scheduler.cache_tokens
        self.step_tokens = 0  # Of the largest step that `step` may be waiting for.
        self.has_waited = not runs_ahead  # Until then, a step's time says nothing of the device.
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._runner = runner
        self._sampler = sampler
        self._speculator = speculator
        self._recovery = Recovery(scheduler, runner, self.abort)
        self._runs_ahead = runs_ahead
        self._in_flight: SampledBatch | None = None
        self._unread_tokens = 0  # Of the largest step since the last tokens that were read.
        # These keep their blocks until the cache knows how much of the step was right.
        self._ended: dict[Sequence, Exception | None] = {}

    def add(self, sequence: Sequence) -> None:
        self._scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Its controller hears no more. Does nothing to a sequence that has ended."""
        if sequence.in_engine:
            self._scheduler.remove(sequence)
            if proposer := self._speculator.proposer:
                proposer.forget(sequence)

    def step(self) -> None:
        """Raises only if the model itself is broken. Any other fault fails its own sequence."""
        batch, isolated = self._schedule()
        # The next step depends on how much of a draft was right, and on whether a suspect fails.
        self._attempt(batch, waits=not self._runs_ahead or self._speculator.has_drafts)
        for part in isolated:
            self._attempt(self._running([part]), waits=True)
        self._cache.end_step(is_idle=not (batch or isolated))

    def flush(self, timeout: float) -> None:
        """Wait, for up to so many seconds, until the disk tier has what it was to get."""
        self._cache.flush(timeout)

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

    def holdings(self) -> tuple[Counter[tuple[str, Priority]], Counter[tuple[str, Priority]]]:
        """How many sequences each owner has at each priority, and how many tokens those hold."""
        slots, tokens = Counter[tuple[str, Priority]](), Counter[tuple[str, Priority]]()
        for sequence in self._scheduler.sequences:
            slots[sequence.owner, sequence.priority] += 1
            tokens[sequence.owner, sequence.priority] += sequence.length
        return slots, tokens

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

    def tier_stats(self) -> dict[str, TierStats]:
        """For `host` and `disk`, if it has them."""
        return self._cache.tier_stats()

    def _schedule(self) -> tuple[Batch, Batch]:
        """A batch, and the sequences that a failure has made run one by one."""
        self.step_tokens = self._unread_tokens
        batch = self._scheduler.schedule()
        if self._scheduler.image_errors:
            self._recovery.handle_image_errors()
        batch = self._speculator.add_drafts(batch, self._in_flight is not None)
        self._cache.before_forward(batch)
        self.step_tokens = max(self.step_tokens, token_count(batch))
        if isolated := [part for part in batch if part.start < part.sequence.isolate_until]:
            batch = [part for part in batch if not part.sequence.is_isolated]
        return batch, isolated

    def _attempt(self, batch: Batch, *, waits: bool) -> None:
        if not batch:
            self._finish_in_flight()
        # By now the error is gone, and the tensors that it held.
        elif not self._run(batch, waits) and (batch := self._running(batch)):
            self._recovery.back_off(batch)

    def _run(self, batch: Batch, waits: bool) -> bool:
        """Returns whether there was memory for the batch."""
        try:
            forward = self._runner.forward(batch, self._in_flight and self._in_flight.pending)
        except Exception as error:
            return self._contain(batch, error)
        running = len(self._cache.running)
        self._finish_in_flight()
        if len(self._cache.running) < running:
            forward = forward.only(self._cache.running)
        try:
            sampled = self._sampler.sample(forward)
            drawn = sampled.read() if waits else None
        except Exception as error:
            return self._contain(batch, error)
        self._recovery.pauses = 0
        # A device runs steps in order, so the next can count on this one's state.
        for sequence, _, end in sampled.batch:
            if not sequence.draft:
                self._cache.advance(sequence, end)
        if drawn is None:
            self._leave_in_flight(sampled)
        else:
            self._finish(sampled, drawn)
        return True

    def _running(self, batch: Batch) -> Batch:
        running = self._cache.running
        return [part for part in batch if part.sequence in running]

    def _contain(self, batch: Batch, error: Exception) -> bool:
        self._finish_in_flight()
        return not (batch := self._running(batch)) or self._recovery.contain(batch, error)

    def _leave_in_flight(self, sampled: SampledBatch) -> None:
        self._in_flight = sampled
        self._unread_tokens = max(self._unread_tokens, token_count(sampled.batch))
        for part, draws in zip(sampled.batch, sampled.draws, strict=True):
            if draws and not part.sequence.scores_prompt:
                part.sequence.pending = draws.start

    def _finish_in_flight(self) -> None:
        if (sampled := self._in_flight) is None:
            return
        self._in_flight = None
        for part in sampled.batch:
            part.sequence.pending = None
        try:
            drawn = sampled.read()
        except Exception as error:
            self._recovery.contain_late(sampled.batch, error)
        else:
            self._finish(sampled, drawn)

    def _finish(self, sampled: SampledBatch, drawn: DrawnTokens) -> None:
        """Hand out the tokens, and remove the sequences that have ended."""
        if sampled.pending:  # Or nothing has waited for the step.
            self.has_waited, self._unread_tokens = True, 0
            if self._speculator.proposer:
                self._speculator.record_step(sampled.batch)
        guided = []
        for part, draws in zip(sampled.batch, sampled.draws, strict=True):
            if not (draws and (sequence := part.sequence).in_engine):
                continue
            if part.end > len(sequence.tokens):
                self._verify(part, draws, sampled, drawn)
            else:
                for draw in draws:
                    if not self._append(sequence, drawn.tokens[draw], drawn.logprobs.get(draw)):
                        break
            # A forced token needs no logits, unless it is to be scored.
            if sequence.guide and sequence.logprobs is None and sequence not in self._ended:
                guided.append(sequence)
        for sequence in guided:
            self._append_forced(sequence, len(guided))
        for sequence, error in self._ended.items():
            self.abort(sequence)
            if error is not None:
                sequence.controller.fail(error)
        self._ended.clear()
        size = token_count(sampled.batch), len(sampled.batch)
        self._cache.record_step(*size, waited=bool(sampled.pending) or not self._runs_ahead)

    def _verify(
        self, part: ScheduledSequence, draws: range, sampled: SampledBatch, drawn: DrawnTokens
    ) -> None:
        """Takes the tokens that were drawn along a draft, up to the first that differs from it."""
        sequence, taken = part.sequence, 0
        for draw, guess in zip(draws, [*sequence.draft, None], strict=False):
            if (token := drawn.tokens[draw]) == NO_TOKEN:  # The draft itself may be the cause.
                self._recovery.isolate(sequence, len(sequence.tokens))
                return
            try:
                if taken and not sampled.holds(draw, token, sequence):
                    break
            except Exception as error:
                self._ended[sequence] = error
                break
            taken += 1
            if not self._append(sequence, token, drawn.logprobs.get(draw)) or token != guess:
                break
        self._speculator.accept(part, taken - 1)

    def _append(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> bool:
        """Gives a sequence its next token. Returns whether it goes on."""
        try:
            if token == NO_TOKEN:
                if self._recovery.retry_unshared(sequence):
                    return False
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
                if not (run := guide.forced_run()) or not self._append(sequence, run[0], None):
                    return
        except Exception as error:
            self._ended[sequence] = error
