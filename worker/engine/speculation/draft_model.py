"""A small model drafts for the large one, with the same noise, so that even their draws agree."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from tailrace.kernels.interface.backend import Executor, ForwardBatch
from tailrace.kernels.interface.sampling import NO_TOKEN, PendingTokens
from tailrace.worker.engine.sampling import Sampler
from tailrace.worker.engine.scheduler import ScheduledSequence, Scheduler
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.engine.speculation.proposer import LONGEST_DRAFT, AcceptanceRates
from tailrace.worker.utils.devices import is_out_of_memory

_FIRST_CHANCE = 0.7
_GRADES = [0] * LONGEST_DRAFT  # Nothing is known of a guess before it has been paid for.


@dataclass
class _DraftState:
    """A sequence's progress in the draft model."""

    copy: Sequence  # In the draft model's own cache. Its `draft` only reserves room.
    guesses: list[int] = field(default_factory=list)
    end: int = 0  # How far the model has run, guesses included.


class DraftModelProposer:
    """Drafts with a small model, which has its own scheduler and cache, and prefills on demand."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        sampler: Sampler,
        vocab_size: int,
        served_vocab_size: int,
        *,
        runs_ahead: bool = False,
    ) -> None:
        """The two models may pad one vocabulary to different sizes."""
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._execute = executor
        self._sampler = sampler
        self._runs_ahead = runs_ahead
        self._vocab_size = vocab_size
        self._padding = served_vocab_size - vocab_size
        self._shared = AcceptanceRates([_FIRST_CHANCE])
        self._acceptance: dict[Sequence, AcceptanceRates] = {}
        self._states: dict[Sequence, _DraftState] = {}

    def odds(self, sequence: Sequence) -> list[float]:
        if (acceptance := self._acceptance.get(sequence)) is None:
            acceptance = self._acceptance[sequence] = self._shared.fork()
        if (state := self._states.get(sequence)) is not None:
            self._update(state, sequence)
        if len(sequence.tokens) >= self._cache.max_length:
            self._drop(sequence)
            return []
        # Always one, since only a probe can show that the guesses have become better.
        return acceptance.odds(_GRADES) or [0.0]

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for sequence in [sequence for sequence in self._states if sequence not in wanted]:
            self._drop(sequence)  # Its pages stay cached.
        for sequence in wanted:
            if sequence not in self._states:
                self._add(sequence)
        try:
            self._guess(wanted)
        except Exception:
            for sequence in wanted:
                self._drop(sequence)
            raise
        return {sequence: self._states[sequence].guesses for sequence in wanted}

    def forget(self, sequence: Sequence) -> None:
        self._drop(sequence)
        self._acceptance.pop(sequence, None)

    def _guess(self, wanted: dict[Sequence, int]) -> None:
        owners = {self._states[sequence].copy: sequence for sequence in wanted}
        step, guessing, prefilling = ForwardBatch([], [], []), [], list[ScheduledSequence]()
        for part in self._scheduler.schedule():
            copy, start, end = part
            step.tokens += copy.tokens[start:end]
            if end == len(copy.tokens):
                self._cache.reserve_draft(copy, [0] * (wanted[owners[copy]] - 1))
                self._states[owners[copy]].end = end
                step.rows.append(len(step.tokens) - 1)
                guessing.append(owners[copy])
            else:
                prefilling.append(part)
            step.spans.append(copy.span(start, end))
        drawn: list[tuple[list[Sequence], PendingTokens]] = []
        while step.spans and (pending := self._draw(step, guessing, len(drawn))):
            drawn.append((guessing, pending))
            step, guessing = self._follow(guessing, pending, len(drawn))
        for depth, (sequences, pending) in enumerate(drawn):
            for sequence, token in zip(sequences, pending.read().tokens, strict=True):
                if token != NO_TOKEN and len(guesses := self._states[sequence].guesses) == depth:
                    guesses.append(token)
        for copy, _, end in prefilling:
            self._cache.advance(copy, end)

    @torch.no_grad()
    def _draw(
        self, step: ForwardBatch, sequences: list[Sequence], depth: int
    ) -> PendingTokens | None:
        try:
            logits = self._execute(step)
            if self._padding:
                logits = torch.nn.functional.pad(logits, (0, self._padding), value=-torch.inf)
            return self._sampler.sample_draft(logits, sequences, depth) if sequences else None
        except Exception as error:
            if is_out_of_memory(error):
                self._scheduler.backoff.shrink(len(step.tokens), len(step.spans))
            raise

    def _follow(
        self, sequences: list[Sequence], guesses: PendingTokens, depth: int
    ) -> tuple[ForwardBatch, list[Sequence]]:
        """The step that runs these guesses and gives the next, and who is in it."""
        step, guessing, draws = ForwardBatch([], [], []), [], []
        for draw, sequence in enumerate(sequences):
            if depth <= len((state := self._states[sequence]).copy.draft):
                span = state.copy.span(state.end, state.end + 1)
                state.end += 1
                step.spans.append(span._replace(source=span.target))
                guessing.append(sequence)
                draws.append(draw)
        step.rows = list(range(len(draws)))
        if self._runs_ahead:
            step.tokens, step.pending = [0] * len(draws), dict(enumerate(draws))
            step.sampled = guesses.on_device
        else:
            tokens = guesses.read().tokens
            step.tokens = [max(0, tokens[draw]) for draw in draws]
        return step, guessing

    def _update(self, state: _DraftState, sequence: Sequence) -> None:
        copy = state.copy
        kept = len(copy.tokens)
        new = self._in_vocabulary(sequence.tokens[kept:])
        copy.tokens += new
        for guess, token in zip(state.guesses, new, strict=False):
            self._acceptance[sequence].record(0, guess == token)
            if guess != token:
                break
            kept += 1
        if state.end:
            # The last token stays to be computed, as its logits give the next guess.
            self._cache.roll_back(copy, state.end, min(kept, state.end, len(copy.tokens) - 1))
            state.guesses, state.end = [], 0

    def _add(self, sequence: Sequence) -> None:
        copy = Sequence(
            tokens=self._in_vocabulary(sequence.tokens),
            prompt_length=sequence.prompt_length,
            controller=sequence.controller,
            priority=sequence.priority,
            salt=sequence.salt,
        )
        self._states[sequence] = _DraftState(copy)
        self._scheduler.add(copy)

    def _drop(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) is not None:
            self._scheduler.remove(state.copy)

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]
