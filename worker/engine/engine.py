"""Continuous batching: add sequences at any time, and step."""

from __future__ import annotations

import structlog

from tailrace.kernels.interface import NO_TOKEN
from tailrace.worker.engine.runner import Outcome, Runner
from tailrace.worker.engine.scheduler import Scheduler, Slice
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.model import Model

log = structlog.get_logger()


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner, model: Model) -> None:
        self.model = model
        self.scheduler = scheduler
        self.step_tokens = 0  # The size of the latest step, from before it runs.
        self._runner = runner

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Does nothing to a sequence that has ended."""
        if sequence in self.scheduler.sequences:
            self.scheduler.remove(sequence)

    def step(self) -> None:
        """Tells each sequence's controller what came of it. Raises only if the model is broken."""
        if not (slices := self.scheduler.schedule()):
            return
        self.step_tokens = sum(end - start for _, start, end in slices)
        try:
            outcomes = self._runner.run(slices)
        except Exception:
            log.exception("a step failed; running its sequences one by one")
            for part in slices:
                self._run_alone(part)
        else:
            for part, outcome in zip(slices, outcomes, strict=True):
                self._deliver(part, outcome)

    def _run_alone(self, part: Slice) -> None:
        try:
            (outcome,) = self._runner.run([part])
        except Exception as error:
            # If even this raises, as after a CUDA fault, the sequence is not to blame: the worker
            # stops, and its jobs move on. Nobody shares the last page, which is not yet computed.
            self._runner.exercise(1, part.sequence.pages[-1:])
            self._fail(part.sequence, error)
        else:
            self._deliver(part, outcome)

    def _deliver(self, part: Slice, outcome: Outcome) -> None:
        sequence = part.sequence
        self.scheduler.advance(part)
        try:
            for token, score in outcome:
                if token == NO_TOKEN:
                    raise FloatingPointError("the model's logits hold NaN, or allow no token")
                if sequence.scores_prompt:
                    sequence.scored += 1
                else:
                    sequence.tokens.append(token)
                if sequence.controller.accept(token, score):
                    self.scheduler.remove(sequence)
                    return
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.scheduler.pool.forget(sequence.pages)  # They may hold NaN.
        self.scheduler.remove(sequence)
        sequence.controller.fail(error)
