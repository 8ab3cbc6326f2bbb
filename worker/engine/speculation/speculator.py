"""Judges drafts: a token is accepted only if it is the very one that the sampler draws.

A row of logits is sampled only once every token before it has been taken for good. So penalties,
bans, grammars and budgets never see a draft, and have nothing to undo.

Adds drafts to a step that is already scheduled, in whatever room it has left.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from tailrace.kernels.interface.backend import NO_TOKEN
from tailrace.worker.engine.scheduler import ScheduledSequence, Scheduler
from tailrace.worker.engine.sequence import Sampled, Sequence
from tailrace.worker.engine.speculation.cost_model import StepCostModel, StepTiming
from tailrace.worker.engine.speculation.proposer import Proposer
from tailrace.worker.utils.devices import is_out_of_memory

log = structlog.get_logger()


class Verdict(NamedTuple):
    accepted: int
    is_sound: bool  # If not, a row gave no token, and the draft itself may be the cause.


def verify(
    first: dict[Sequence, Sampled],
    draw: Callable[[list[Sequence], int], list[Sampled]],
    take: Callable[[Sequence, Sampled], bool],
) -> dict[Sequence, Verdict]:
    """`first` has each sequence's next token, and `draw` gives those after so many of a draft.

    `take` adds a token to its sequence, and returns whether that goes on.
    """
    verdicts = {}
    latest, depth = first, 0
    while True:
        right = []
        for sequence, drawn in latest.items():
            token = drawn[0]
            if token != NO_TOKEN and take(sequence, drawn) and token in sequence.draft[depth:][:1]:
                right.append(sequence)
            else:
                verdicts[sequence] = Verdict(depth, token != NO_TOKEN)
        if not right:
            return verdicts
        depth += 1
        try:
            latest = dict(zip(right, draw(right, depth), strict=True))
        except Exception:
            log.exception("sampling failed; running its sequences one by one")
            latest = dict.fromkeys(right, (NO_TOKEN, None))


# A guide works its whole run out anew after each token, so a step takes less of a longer run.
_FORCING_WORK = 2**14
_MOST_FAULTS = 8  # Then the proposer is dropped. Each draft that it delivers makes up for a tenth.
_LONGEST_REST = 1024  # Steps without drafts, after the proposer has run out of memory.


def forced_run(sequence: Sequence, sharers: int = 1) -> list[int]:
    """The tokens that a guide is about to force, as far as its share of one step takes them."""
    run = sequence.guide.forced_run() if sequence.guide else []
    return run and run[: max(1, _FORCING_WORK // sharers // len(run))]


class Speculator:
    """Forced tokens are drafts that need no proposer."""

    def __init__(
        self,
        scheduler: Scheduler,
        proposer: Proposer | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._store = scheduler.store
        self._scheduler = scheduler
        self._proposer = proposer
        self._clock = clock
        self._pace = StepCostModel()
        self._started = 0.0
        self._guessed: set[Sequence] = set()  # Those whose draft is the proposer's.
        self._drafted = self._accepted = 0
        self._has_proposer = proposer is not None
        self._faults = 0.0
        self._rest = 0  # Steps in which the proposer is not asked.
        self._next_rest = 1
        self.out_of_memory = 0

    def counters(self) -> dict[str, int]:
        if not self._has_proposer:
            return {}
        return {"drafted_tokens": self._drafted, "accepted_tokens": self._accepted}

    def extend(self, slices: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Each sequence that gets a `draft` must be settled or released before the next step."""
        candidates = [
            sequence
            for sequence, _, end in slices
            if (self._proposer or sequence.guide)
            and end == len(sequence.tokens)
            and not (sequence.scores_prompt or sequence.is_isolated)
        ]
        if candidates:
            self._guessed.clear()
            try:
                self._draft(candidates, sum(end - start for _, start, end in slices))
            except Exception:
                log.exception("finding forced tokens failed; the step goes on without")
            slices = [ScheduledSequence(s, start, end + len(s.draft)) for s, start, end in slices]
        self._started = self._clock()
        return slices

    def note_run(self, slices: list[ScheduledSequence]) -> None:
        """The model has just run what `extend` returned."""
        if self._proposer is not None:
            seconds = self._clock() - self._started
            rows = sum(end - start for _, start, end in slices)
            known = rows - sum(len(part.sequence.draft) for part in slices)
            # A prompt's tokens need no logits, so they say little about the cost of a draft's.
            if known < len(slices) + self._store.page_size:
                self._pace.note_step(StepTiming(len(slices), rows, seconds))

    def settle(self, part: ScheduledSequence, accepted: int) -> None:
        sequence, _, end = part
        if sequence in self._guessed:
            self._drafted += len(sequence.draft)
            self._accepted += accepted
        self._store.settle(sequence, end, end - len(sequence.draft) + accepted)

    def forget(self, sequence: Sequence) -> None:
        self._guessed.discard(sequence)
        if self._proposer is not None:
            self._proposer.forget(sequence)

    def _draft(self, sequences: list[Sequence], rows: int) -> None:
        budget = self._scheduler.budget
        limit = min(budget.tokens, rows + budget.scored_tokens)
        free = []
        for sequence in sequences:
            if rows >= limit:
                return
            if run := forced_run(sequence):
                rows += self._store.lend(sequence, run[: limit - rows])
            else:
                free.append(sequence)
        if self._rest:
            self._rest -= 1
        elif self._proposer and rows < limit:
            try:
                self._guess(self._proposer, free, rows, limit)
            except Exception as error:
                self._note_failure(error)

    def _guess(self, proposer: Proposer, sequences: list[Sequence], rows: int, limit: int) -> None:
        odds = {
            sequence: chances[: self._store.spare(sequence)]
            for sequence in sequences
            if (chances := proposer.odds(sequence))
        }
        if odds and (wanted := self._pace.plan(odds, rows, limit - rows)):
            started = self._clock()
            drafts = proposer.propose(wanted)
            if depth := max(map(len, drafts.values()), default=0):
                self._pace.note_drafting(len(drafts), depth, self._clock() - started)
                self._faults, self._next_rest = max(0.0, self._faults - 0.1), 1
            self._guessed.update(s for s, draft in drafts.items() if self._store.lend(s, draft))

    def _note_failure(self, error: Exception) -> None:
        if is_out_of_memory(error):
            self.out_of_memory += 1
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
            return
        log.error("drafting failed; the step goes on without", exc_info=error)
        self._faults += 1
        if self._faults >= _MOST_FAULTS:
            log.error("drafting keeps failing; it is off until the worker restarts")
            self._proposer = None
