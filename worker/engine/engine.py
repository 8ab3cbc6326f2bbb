"""Continuous batching: add sequences at any time, and step."""

from __future__ import annotations

import time
from weakref import WeakKeyDictionary

import structlog
import torch

from tailrace.kernels.interface.backend import NO_TOKEN, NOWHERE, Backend, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.engine.runner import ModelRunner, Outcome
from tailrace.worker.engine.scheduler import OomBackoff, ScheduledSequence, Scheduler
from tailrace.worker.engine.sequence import Sampled, Sequence
from tailrace.worker.engine.speculation.speculator import Speculator, forced_run, verify
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.utils.devices import is_out_of_memory

_ENCODING_TIME = 0.1  # Seconds of each step that may go to images.
_CHANCES = 4  # For a token or an image that runs out of memory by itself.
# While not even an empty step fits. If that lasts, the jobs are better off with another worker.
_PAUSE, _MOST_PAUSES = 0.25, 240

log = structlog.get_logger()


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        model: LanguageModel,
        speculator: Speculator | None = None,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.step_tokens = 0  # The size of the latest step, from before it runs.
        self._runner = runner
        self._speculator = speculator or Speculator(scheduler)
        # They stay in the store until it knows what of the step to keep.
        self._ended: dict[Sequence, Exception | None] = {}
        self._throttle = OomBackoff(scheduler)
        self._out_of_memory = self._pauses = 0
        self._misfits: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    @property
    def backend(self) -> Backend:
        return self._runner.backend

    def counters(self) -> dict[str, int]:
        """For the worker's report. Called from another thread."""
        own = {"out_of_memory": self._out_of_memory + self._speculator.out_of_memory}
        return self.model.counters() | self._speculator.counters() | own

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Does nothing to a sequence that has ended."""
        if sequence in self.scheduler.sequences:
            self.scheduler.remove(sequence)
            self._speculator.forget(sequence)

    def step(self) -> None:
        """Tells each sequence's controller what came of it. Raises only if the model is broken."""
        self._throttle.note_step()
        slices = self._speculator.extend(self._schedule())
        self.step_tokens = sum(end - start for _, start, end in slices)
        if together := [part for part in slices if not part.sequence.is_isolated]:
            slices = [part for part in slices if part.sequence.is_isolated]
            self._run_together(together)
        for part in slices:
            self._run_alone(part)

    def _schedule(self) -> list[ScheduledSequence]:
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
            if not is_out_of_memory(error):
                self._fail(sequence, error)
                continue
            # Fewer sequences hold fewer images.
            self._shrink(self.scheduler.budget.tokens, 0)
            self._note_misfit(sequence, "an image")
        return slices

    def _run_together(self, slices: list[ScheduledSequence]) -> None:
        try:
            outcomes = unless_out_of_memory(lambda: self._runner.run(slices))
        except Exception:
            log.exception("a step failed; running its sequences one by one")
            for sequence, _, end in slices:
                self._suspect(sequence, end - len(sequence.draft))
            return
        if outcomes is None:
            self._back_off(slices)
        else:
            self._speculator.note_run(slices)
            self._deliver(slices, outcomes)

    def _run_alone(self, part: ScheduledSequence) -> None:
        sequence = part.sequence
        try:
            outcomes = unless_out_of_memory(lambda: self._runner.run([part]))
        except SetupError:
            raise  # The worker's own files are at fault, and another worker's may be sound.
        except Exception as error:
            # If even this raises, as after a CUDA fault, the sequence is not to blame: the worker
            # stops, and its jobs move on.
            if self._empty_step_fits(sequence):
                self.scheduler.store.forget(sequence)  # Its state may be the cause.
                self._fail(sequence, error)
                return
            outcomes = None
        if outcomes is None:
            self._back_off([part])
        else:
            self._deliver([part], outcomes)

    def _empty_step_fits(self, sequence: Sequence) -> bool:
        """Spoils the sequence's last pages. Nobody shares those, as they are not yet computed."""
        span = SequenceMetadata(
            0, 1, sequence.pages[-1:], sequence.window_pages[-1:], NOWHERE, sequence.target
        )
        try:
            self._runner.exercise(span)
        except Exception as error:
            if not is_out_of_memory(error) or self._pauses >= _MOST_PAUSES:
                raise
            return False
        return True

    def _back_off(self, slices: list[ScheduledSequence]) -> None:
        """The step ran out of memory. Its sequences restart from the cache, in smaller steps."""
        tokens = sum(end - start for _, start, end in slices)
        self._shrink(tokens, len(slices))
        if tokens == 1 and self._empty_step_fits(slices[0].sequence):
            self._note_misfit(slices[0].sequence, "a single token")
        elif tokens == 1:
            self._pauses += 1
            time.sleep(_PAUSE)
        for sequence, _, _ in slices:
            self.scheduler.store.release(sequence)

    def _shrink(self, tokens: int, sequences: int) -> None:
        self._out_of_memory += 1
        self._throttle.shrink(tokens, sequences)
        torch.cuda.empty_cache()  # cuBLAS and the driver cannot use what torch keeps in reserve.

    def _note_misfit(self, sequence: Sequence, what: str) -> None:
        self._misfits[sequence] = self._misfits.get(sequence, 0) + 1
        if self._misfits[sequence] == _CHANCES:
            self._fail(sequence, MemoryError(f"no memory for {what}; lower --kv-cache-size"))
            self._throttle.lift()  # The size of the steps was not the cause.

    def _draw(self, sequences: list[Sequence], accepted: int) -> list[Sampled]:
        drawn = unless_out_of_memory(lambda: self._runner.draw(sequences, accepted))
        if drawn is None:
            self._shrink(self.step_tokens, len(sequences))
        return drawn or [(NO_TOKEN, None)] * len(sequences)

    def _deliver(self, slices: list[ScheduledSequence], outcomes: list[Outcome]) -> None:
        self._pauses = 0
        drafted, grown = {}, []
        for part, outcome in zip(slices, outcomes, strict=True):
            if part.sequence.draft:
                drafted[part] = outcome[0]
            else:
                self.scheduler.store.advance(part.sequence, part.end)
                if outcome and all(self._take(part.sequence, drawn) for drawn in outcome):
                    grown.append(part.sequence)
        if drafted:
            grown += self._judge(drafted)
        # A forced token needs no logits, unless it is to be scored: then it becomes a draft.
        guided = [s for s in grown if s.guide and s.logprobs is None and s not in self._ended]
        for sequence in guided:
            self._force(sequence, len(guided))
        for sequence, error in self._ended.items():
            self.abort(sequence)
            if error is not None:
                sequence.controller.fail(error)
        self._ended.clear()

    def _judge(self, drafted: dict[ScheduledSequence, Sampled]) -> list[Sequence]:
        """Returns those whose step was sound."""
        first = {part.sequence: drawn for part, drawn in drafted.items()}
        verdicts = verify(first, self._draw, self._take)
        for part in drafted:
            sequence = part.sequence
            if verdicts[sequence].is_sound:
                self._speculator.settle(part, verdicts[sequence].accepted)
            else:
                self._suspect(sequence, len(sequence.tokens))
        return [sequence for sequence in first if verdicts[sequence].is_sound]

    def _take(self, sequence: Sequence, drawn: Sampled) -> bool:
        """Returns whether the sequence goes on."""
        token, score = drawn
        try:
            if token == NO_TOKEN:
                self.scheduler.store.forget(sequence)  # Its state may hold NaN.
                raise FloatingPointError("the model's logits hold NaN, or allow no token")
            if sequence.scores_prompt:
                sequence.scored += 1
            else:
                sequence.tokens.append(token)
            if not sequence.controller.accept(token, score):
                return True
            self._ended[sequence] = None
        except Exception as error:
            self._ended[sequence] = error
        return False

    def _force(self, sequence: Sequence, sharers: int) -> None:
        guide = sequence.guide
        assert guide is not None
        try:
            for _ in forced_run(sequence, sharers):
                if (token := guide.forced()) is None or not self._take(sequence, (token, None)):
                    return
        except Exception as error:
            self._ended[sequence] = error

    def _suspect(self, sequence: Sequence, end: int) -> None:
        """A step may have spoilt its state. It restarts from the cache, alone and with no draft."""
        self.scheduler.store.release(sequence)
        sequence.isolate_until = end

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.abort(sequence)
        sequence.controller.fail(error)
