"""A small model drafts for the large one, with the same noise, so that even their draws agree."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from tailrace.kernels.interface.backend import NO_TOKEN, Backend, Executor, ForwardBatch
from tailrace.worker.engine.sampling import Sampler
from tailrace.worker.engine.scheduler import OomBackoff, ScheduledSequence, Scheduler
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.engine.speculation.proposer import LONGEST_DRAFT, AcceptanceRates
from tailrace.worker.utils.devices import is_out_of_memory

_FIRST_CHANCE = 0.7
_GRADES = [0] * LONGEST_DRAFT  # Nothing is known of a guess before it has been paid for.


@dataclass
class _DraftState:
    """A sequence's twin in the draft model's store. Its `draft` only reserves room."""

    sequence: Sequence
    guesses: list[int] = field(default_factory=list)
    end: int = 0  # How far the model has run, guesses included.


class DraftModelProposer:
    """Has a scheduler and a prefix cache of its own, and reads a prompt once it is to draft."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        backend: Backend,
        vocab_size: int,
        served_vocab_size: int,
    ) -> None:
        """The two models may pad one vocabulary to different sizes."""
        self.scheduler = scheduler
        self._store = scheduler.store
        self._execute = executor
        self._throttle = OomBackoff(scheduler, "draft")
        self._sampler = Sampler(backend)
        self._vocab_size = vocab_size
        self._padding = served_vocab_size - vocab_size
        self._shared = AcceptanceRates([_FIRST_CHANCE])
        self._acceptance: dict[Sequence, AcceptanceRates] = {}
        self._shadows: dict[Sequence, _DraftState] = {}

    def odds(self, sequence: Sequence) -> list[float]:
        if (acceptance := self._acceptance.get(sequence)) is None:
            acceptance = self._acceptance[sequence] = self._shared.fork()
        if (shadow := self._shadows.get(sequence)) is not None:
            self._catch_up(shadow, sequence)
        if len(sequence.tokens) >= self._store.max_length:
            self._drop(sequence)
            return []
        # Always one, since only a probe can show that the guesses have become better.
        return acceptance.odds(_GRADES) or [0.0]

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        for sequence in [sequence for sequence in self._shadows if sequence not in wanted]:
            self._drop(sequence)  # Its pages stay cached.
        for sequence in wanted:
            if sequence not in self._shadows:
                self._add(sequence)
        try:
            self._guess(wanted)
        except Exception:
            for sequence in wanted:
                self._drop(sequence)
            raise
        return {sequence: self._shadows[sequence].guesses for sequence in wanted}

    def forget(self, sequence: Sequence) -> None:
        self._drop(sequence)
        self._acceptance.pop(sequence, None)

    def _guess(self, wanted: dict[Sequence, int]) -> None:
        owners = {self._shadows[sequence].sequence: sequence for sequence in wanted}
        step, guessing, reading = ForwardBatch([], [], []), [], list[ScheduledSequence]()
        self._throttle.note_step()
        for part in self.scheduler.schedule(lambda _, end: end):
            twin, start, end = part
            step.tokens += twin.tokens[start:end]
            if end == len(twin.tokens):
                self._store.lend(twin, [0] * (wanted[owners[twin]] - 1))
                self._shadows[owners[twin]].end = end
                step.rows.append(len(step.tokens) - 1)
                guessing.append(owners[twin])
            else:
                reading.append(part)
            step.spans.append(twin.span(start, end))
        depth = 0
        while step.spans:
            tokens = self._draw(step, guessing, depth)
            step, guessing = self._follow(dict(zip(guessing, tokens, strict=True)))
            depth += 1
        for twin, _, end in reading:
            self._store.advance(twin, end)

    @torch.no_grad()
    def _draw(self, step: ForwardBatch, sequences: list[Sequence], depth: int) -> list[int]:
        try:
            logits = self._execute(step)
            if self._padding:
                logits = torch.nn.functional.pad(logits, (0, self._padding), value=-torch.inf)
            return self._sampler.guess(logits, sequences, depth) if sequences else []
        except Exception as error:
            if is_out_of_memory(error):
                self._throttle.shrink(len(step.tokens), len(step.spans))
            raise

    def _follow(self, tokens: dict[Sequence, int]) -> tuple[ForwardBatch, list[Sequence]]:
        """Take a guess for each. Returns the step that gives the next, and who is in it."""
        step, guessing = ForwardBatch([], [], []), []
        for sequence, token in tokens.items():
            if token == NO_TOKEN:
                continue
            shadow = self._shadows[sequence]
            shadow.guesses.append(token)
            if len(shadow.guesses) <= len(shadow.sequence.draft):
                span = shadow.sequence.span(shadow.end, shadow.end + 1)
                shadow.end += 1
                step.rows.append(len(step.tokens))
                step.tokens.append(token)
                step.spans.append(span._replace(source=span.target))
                guessing.append(sequence)
        return step, guessing

    def _catch_up(self, shadow: _DraftState, sequence: Sequence) -> None:
        twin = shadow.sequence
        kept = len(twin.tokens)
        new = self._readable(sequence.tokens[kept:])
        twin.tokens += new
        for guess, token in zip(shadow.guesses, new, strict=False):
            self._acceptance[sequence].note(0, guess == token)
            if guess != token:
                break
            kept += 1
        if shadow.end:
            # The last token stays to be computed, as its logits give the next guess.
            self._store.settle(twin, shadow.end, min(kept, shadow.end, len(twin.tokens) - 1))
            shadow.guesses, shadow.end = [], 0

    def _add(self, sequence: Sequence) -> None:
        twin = Sequence(
            tokens=self._readable(sequence.tokens),
            prompt_length=sequence.prompt_length,
            controller=sequence.controller,
            priority=sequence.priority,
            salt=sequence.salt,
        )
        self._shadows[sequence] = _DraftState(twin)
        self.scheduler.add(twin)

    def _drop(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) is not None:
            self.scheduler.remove(shadow.sequence)

    def _readable(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]
