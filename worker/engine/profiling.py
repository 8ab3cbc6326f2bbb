"""Steps that belong to no request: they show what memory real ones take, and compile kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from tailrace.kernels.interface.backend import NOWHERE, Backend
from tailrace.protocol.jobs import Sampling
from tailrace.worker.engine.cache.groups import pages_for
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.scheduler import ScheduledSequence, StepBudget
from tailrace.worker.engine.sequence import Logprobs, Sequence
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.vision.vision import Vision

_COSTLIEST = Sampling(temperature=1.0, top_k=50, top_p=0.9, logit_bias={0: 1})
_ALTERNATIVES = 20

log = structlog.get_logger()


class ProfiledModel(NamedTuple):
    model: LanguageModel
    vocab_size: int
    length: int  # The most tokens that a sequence holds.
    budget: Callable[[StepBudget], StepBudget]  # Its own, given the served model's.


def profile_memory(
    backend: Backend, models: list[ProfiledModel], vision: Vision | None, budget: StepBudget
) -> int:
    """The memory that stays free through every kind of work. The served model comes first."""
    room = models[0].model.room
    room()
    # All are held to the end, as their graphs will be.
    runners = []
    for model, vocab_size, length, own_budget in models:
        state = CacheSizing(model.footprint, backend.page_size).least(1)
        runners.append(ModelRunner(backend, model.executor(state, budget.sequences)))
        _DummySteps(runners[-1], backend.page_size, vocab_size, length).run(own_budget(budget))
    left = room()
    if vision is None:
        return left
    if (kept := unless_out_of_memory(vision.encoder.warm_up)) is None:
        log.warning("the GPU has too little memory for the largest images, which will fail")
        return left
    return max(0, min(left, room()) - kept)


@dataclass(frozen=True)
class _DummySteps:
    """Every span writes page 0 and slot 0, so its results mean nothing, and its state is tiny."""

    runner: ModelRunner
    page_size: int
    vocab_size: int
    length: int

    def run(self, budget: StepBudget) -> None:
        """The largest steps come first, so that the others fit into the memory that they leave."""
        for tokens in _sizes(min(budget.tokens, budget.sequences * self.length)):
            # With two tokens or more to a sequence, no graph takes the step.
            fewest = -(-tokens // self.length)
            sequences = min(budget.sequences, max(tokens // 2, fewest))
            self._step(tokens, sequences, budget.scored_tokens, scores=True)
            if sequences == 1:
                self._step(tokens, sequences, budget.scored_tokens, scores=False)
        # A token that has a past may take other kernels than the first of a prompt.
        past = min(1, self.length - 1)
        for sequences in _sizes(budget.sequences):
            decoding = [self._sequence(index, past + 1, source=0) for index in range(sequences)]
            self.runner.run([ScheduledSequence(sequence, past, past + 1) for sequence in decoding])

    def _step(self, tokens: int, sequences: int, rows: int, *, scores: bool) -> None:
        """A scored prompt and a draft may each want `rows` of logits, beside everyone's own."""
        slices = []
        drafted = rows
        for index, length in enumerate(self._lengths(tokens, sequences, rows + 1)):
            sequence = self._sequence(index, length, source=NOWHERE)
            if scores and index == 0:
                sequence.scores_prompt, sequence.scored = True, max(0, length - 1 - rows)
            elif draft := min(drafted, length - 1):
                sequence.tokens, sequence.draft = sequence.tokens[:-draft], sequence.tokens[-draft:]
                drafted -= draft
            slices.append(ScheduledSequence(sequence, 0, length))
        self.runner.run(slices)

    def _sequence(self, index: int, length: int, source: int) -> Sequence:
        pages = [0] * pages_for(length, self.page_size)
        return Sequence(
            # Different tokens go to different experts.
            tokens=[(index + position) % self.vocab_size for position in range(length)],
            prompt_length=1,
            controller=_DummyController(),
            sampling=_COSTLIEST,
            logprobs=_ALTERNATIVES,
            pages=pages,
            window_pages=pages,
            source=source,
            target=0,
        )

    def _lengths(self, tokens: int, sequences: int, first: int) -> list[int]:
        """Even shares, but that the first has at least so many tokens if the others leave them."""
        others = sequences - 1
        first = min(max(first, -(-tokens // sequences)), self.length, tokens - others)
        return [first, *((tokens - first + index) // others for index in range(others))]


def _sizes(largest: int) -> Iterator[int]:
    """Kernels are chosen by a step's size, and the choice changes at powers of two."""
    yield largest
    yield from (2**power for power in reversed(range((largest - 1).bit_length())))


class _DummyController:
    def banned(self) -> Collection[int]:
        return (0,)

    def accept(self, token: int, score: Logprobs | None) -> bool:
        return True

    def fail(self, error: Exception) -> None:
        raise error
