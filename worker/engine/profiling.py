"""Dummy steps on a GPU: they show how much memory real ones leave, and compile the kernels."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import structlog

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.sampling import Logprobs
from tailrace.kernels.interface.state import NOWHERE
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Sampling
from tailrace.worker.engine.cache.groups import pages_for
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.sampling import Sampler
from tailrace.worker.engine.scheduler import Batch, ScheduledSequence, StepBudget
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.vision.vision import Vision

_COSTLIEST = Sampling(temperature=1.0, top_k=50, top_p=0.9, logit_bias={0: 1})
_ALTERNATIVES = 20
# For the allocator's gaps, libraries that load late, and the page tables of a larger cache.
GPU_MARGIN = 512 * 2**20
_SHORT_STEP = 512  # Tokens. Below this, a step's size is worth more than the cache's.

log = structlog.get_logger()


class ProfiledModel(NamedTuple):
    """A loaded model, and the sizes that its steps can have."""

    model: LanguageModel
    vocab_size: int
    length: int  # The most tokens that a sequence holds.
    step_tokens: int  # The most that a step computes, beyond one for each sequence.


def gpu_cache_size(
    backend: Backend,
    models: list[ProfiledModel],
    vision: Vision | None,
    budget: StepBudget,
    wanted: int,
) -> tuple[int, StepBudget]:
    """The bytes that the largest step leaves for the cache, and the budget of that step.

    The served model comes first. The budget is halved while its steps do not fit, or are long and
    leave less than `wanted`.
    """
    asked = budget
    while True:
        left = unless_out_of_memory(partial(_free_memory, backend, models, vision, budget))
        if left is not None:
            size = max(left - GPU_MARGIN, left // 2)
            if size >= wanted or budget.tokens <= _SHORT_STEP:
                break
        elif budget.tokens == 1:
            raise SetupError(
                "The weights leave the GPU no memory for even a step of one token; free some, "
                "use a smaller model, or spread it over more cards with --tensor-parallel-size"
            )
        budget = replace(
            budget,
            tokens=budget.tokens // 2,
            sequences=max(1, budget.sequences // 2),  # Rows of logits may take more than tokens.
            scored_tokens=max(1, budget.scored_tokens // 2),
        )
    if budget != asked:
        log.warning(
            "the GPU has too little memory for the largest step; using a smaller one",
            max_step_tokens=budget.tokens,
            max_sequences=budget.sequences,
        )
    return size, budget


def _free_memory(
    backend: Backend, models: list[ProfiledModel], vision: Vision | None, budget: StepBudget
) -> int:
    """The memory that stays free through every kind of work.

    This does not cover the reference back end's attention, whose memory grows with the context.
    """
    room = models[0].model.spare_memory
    room()
    # All are held to the end, as their graphs will be.
    held = []
    for model, vocab_size, length, step_tokens in models:
        state = CacheSizing(model.footprint, backend.page_size).least(1)
        runner = ModelRunner(backend, model.executor(state, budget.sequences))
        sampler = Sampler(backend.sampler(budget.sampler_limits(vocab_size)))
        held.append(_DummySteps(runner, sampler, vocab_size, length))
        held[-1].run(budget.capped(step_tokens))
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
    sampler: Sampler
    vocab_size: int
    length: int

    def run(self, budget: StepBudget) -> None:
        """The largest steps come first, so that the others fit into the memory that they leave."""
        most = min(budget.tokens, budget.sequences * self.length)
        # FlashInfer's DeltaNet grows its buffers for a longer prompt, and keeps the old ones.
        self._step(min(most, self.length), 1, budget.scored_tokens, scores=False)
        for tokens in step_sizes(most):
            fewest = -(-tokens // self.length)
            sequences = min(budget.sequences, max(tokens // 2, fewest))
            self._step(tokens, sequences, budget.scored_tokens, scores=True)
            if sequences == 1:
                self._step(tokens, sequences, budget.scored_tokens, scores=False)
        # A token that has a past may take other kernels than the first of a prompt.
        past = min(1, self.length - 1)
        for sequences in step_sizes(budget.sequences):
            decoding = [self._sequence(index, past + 1, source=0) for index in range(sequences)]
            self._run([ScheduledSequence(sequence, past, past + 1) for sequence in decoding])

    def _step(self, tokens: int, sequences: int, rows: int, *, scores: bool) -> None:
        """A scored prompt and a draft may each want `rows` of logits, beside everyone's own."""
        batch = []
        drafted = rows
        for index, length in enumerate(self._lengths(tokens, sequences, rows + 1)):
            sequence = self._sequence(index, length, source=NOWHERE)
            if scores and index == 0:
                sequence.scores_prompt, sequence.scored = True, max(0, length - 1 - rows)
            elif draft := min(drafted, length - 1):
                sequence.tokens, sequence.draft = sequence.tokens[:-draft], sequence.tokens[-draft:]
                drafted -= draft
            batch.append(ScheduledSequence(sequence, 0, length))
        self._run(batch)

    def _run(self, batch: Batch) -> None:
        self.sampler.sample(self.runner.forward(batch)).read()

    def _sequence(self, index: int, length: int, source: int) -> Sequence:
        pages = [0] * pages_for(length, self.runner.backend.page_size)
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
        """Even shares, except that the first has at least `first` if the others leave as many."""
        others = sequences - 1
        first = min(max(first, -(-tokens // sequences)), self.length, tokens - others)
        return [first, *((tokens - first + index) // others for index in range(others))]


def step_sizes(largest: int) -> Iterator[int]:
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
