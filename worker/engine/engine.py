"""Continuous batching: add sequences at any time, and step."""

from __future__ import annotations

import time

import structlog

from tailrace.kernels.interface import NO_TOKEN
from tailrace.kernels.state import NOWHERE, Span
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.runner import Outcome, Runner
from tailrace.worker.engine.scheduler import Scheduler, Slice
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.model import Model

_ENCODING_TIME = 0.1  # Seconds of each step that may go to pictures.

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
        slices = self._schedule()
        self.step_tokens = sum(end - start for _, start, end in slices)
        if together := [part for part in slices if not part.sequence.is_suspect]:
            slices = [part for part in slices if part.sequence.is_suspect]
            self._run_together(together)
        for part in slices:
            self._run_alone(part)

    def _schedule(self) -> list[Slice]:
        deadline = time.monotonic() + _ENCODING_TIME
        failures: dict[Sequence, Exception] = {}

        def ready(sequence: Sequence, end: int) -> int:
            if sequence.media is None:
                return end
            try:
                return sequence.media.reach(sequence.computed, end, deadline)
            except Exception as error:
                failures[sequence] = error
                return sequence.computed

        slices = self.scheduler.schedule(ready)
        for sequence, error in failures.items():
            self._fail(sequence, error)
        return slices

    def _run_together(self, slices: list[Slice]) -> None:
        try:
            outcomes = self._runner.run(slices)
        except Exception:
            log.exception("a step failed; running its sequences one by one")
            for sequence, _, end in slices:
                # The step may have overwritten some of its state, so it restarts from the cache.
                self.scheduler.store.release(sequence)
                sequence.suspect_until = end
        else:
            for part, outcome in zip(slices, outcomes, strict=True):
                self._deliver(part, outcome)

    def _run_alone(self, part: Slice) -> None:
        sequence = part.sequence
        try:
            (outcome,) = self._runner.run([part])
        except SetupError:
            raise  # The worker's own files are at fault, and another worker's may be sound.
        except Exception as error:
            # If even this raises, as after a CUDA fault, the sequence is not to blame: the worker
            # stops, and its jobs move on. Nobody shares the last pages, which are not yet computed.
            last_pages = sequence.pages[-1:], sequence.window_pages[-1:]
            self._runner.exercise(Span(0, 1, *last_pages, NOWHERE, sequence.target))
            self.scheduler.store.forget(sequence)  # Its state may be the cause.
            self._fail(sequence, error)
        else:
            self._deliver(part, outcome)

    def _deliver(self, part: Slice, outcome: Outcome) -> None:
        sequence = part.sequence
        self.scheduler.store.advance(sequence, part.end)
        try:
            for token, score in outcome:
                if token == NO_TOKEN:
                    self.scheduler.store.forget(sequence)  # Its state may hold NaN.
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
        self.scheduler.remove(sequence)
        sequence.controller.fail(error)
