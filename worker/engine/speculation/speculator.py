"""Adds drafts to a scheduled step, in whatever room it has left."""

from __future__ import annotations

import time
from collections.abc import Callable
from weakref import WeakSet

import structlog

from tailrace.worker.engine.scheduler import Batch, ScheduledSequence, Scheduler, token_count
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.engine.speculation.cost_model import StepCostModel, StepTiming
from tailrace.worker.engine.speculation.proposer import Proposer
from tailrace.worker.utils.devices import is_out_of_memory

# A guide works its whole run out anew after each token, so a step takes less of a longer run.
_FORCING_WORK = 2**14
_MAX_FAULTS = 8  # Then drafting stops. Each draft that it delivers makes up for a tenth.
_MAX_PAUSE = 1024  # Steps without drafts, after the proposer has run out of memory.

log = structlog.get_logger()


def forced_run(sequence: Sequence, sharers: int = 1) -> list[int]:
    """The tokens that a guide is about to force, as far as its share of one step takes them."""
    run = sequence.guide.forced_run() if sequence.guide else []
    return run and run[: max(1, _FORCING_WORK // sharers // len(run))]


class Speculator:
    """Chooses each step's drafts: a proposer's guesses, and the tokens that a guide forces."""

    def __init__(
        self,
        scheduler: Scheduler,
        proposer: Proposer | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._cache = scheduler.cache
        self._scheduler = scheduler
        self.proposer = proposer
        self._clock = clock
        self._costs = StepCostModel()
        self.has_drafts = False  # Of the latest step.
        self._started = 0.0
        self._guessed = WeakSet[Sequence]()  # Those whose draft is the proposer's.
        self.counters = {"drafted_tokens": 0, "accepted_tokens": 0} if proposer else {}
        self._faults = 0.0
        self._pause = 0  # Steps in which the proposer is not asked.
        self._next_pause = 1
        self.oom_count = 0

    def add_drafts(self, batch: Batch, is_ahead: bool) -> Batch:
        """Each sequence that gets a `draft` must be accepted or released before the next step."""
        candidates = [
            sequence
            for sequence, _, end in batch
            # A guide knows nothing of a pending token, and may force others after it.
            if (sequence.pending is None if sequence.guide else self.proposer)
            and end == sequence.length
            and not (sequence.scores_prompt or sequence.is_isolated)
        ]
        self.has_drafts = False
        if candidates:
            self._guessed.clear()
            try:
                self._draft(candidates, token_count(batch))
            except Exception:
                log.exception("finding forced tokens failed; the step goes on without")
            self.has_drafts = any(sequence.draft for sequence in candidates)
        if self.has_drafts:
            batch = [ScheduledSequence(s, start, end + len(s.draft)) for s, start, end in batch]
        if not is_ahead:  # Or the device starts on it when the step before has ended.
            self._started = self._clock()
        return batch

    def record_step(self, batch: Batch) -> None:
        """The tokens of a step have just been read."""
        started, self._started = self._started, self._clock()
        rows = token_count(batch)
        known = sum(min(end, len(sequence.tokens)) - start for sequence, start, end in batch)
        # A prompt's tokens need no logits, so they say little about the cost of a draft's.
        if known < len(batch) + self._cache.page_size and not batch[0].sequence.is_isolated:
            self._costs.record_step(StepTiming(len(batch), rows, self._started - started))

    def accept(self, part: ScheduledSequence, accepted: int) -> None:
        """Keep so many tokens of a draft in the cache, and roll back the rest."""
        sequence, _, end = part
        if sequence in self._guessed:
            self.counters["drafted_tokens"] += len(sequence.draft)
            self.counters["accepted_tokens"] += accepted
        self._cache.roll_back(sequence, end, end - len(sequence.draft) + accepted)

    def _draft(self, sequences: list[Sequence], rows: int) -> None:
        budget = self._scheduler.budget
        limit = min(budget.tokens, rows + budget.scored_tokens)
        free = []
        for sequence in sequences:
            if rows >= limit:
                return
            if run := forced_run(sequence):
                rows += self._cache.reserve_draft(sequence, run[: limit - rows])
            else:
                free.append(sequence)
        if self._pause:
            self._pause -= 1
        elif self.proposer and rows < limit:
            try:
                self._guess(self.proposer, free, rows, limit)
            except Exception as error:
                self._handle_failure(error)

    def _guess(self, proposer: Proposer, sequences: list[Sequence], rows: int, limit: int) -> None:
        """A proposer guesses a pending token like any other. That guess takes no row."""
        odds = {
            sequence: chances[: self._cache.draft_room(sequence)]
            for sequence in sequences
            if (chances := proposer.odds(sequence)[_unknown(sequence) :])
        }
        if odds and (wanted := self._costs.plan(odds, rows, limit - rows)):
            started = self._clock()
            drafts = proposer.propose({s: _unknown(s) + count for s, count in wanted.items()})
            if depth := max(map(len, drafts.values()), default=0):
                self._costs.record_drafting(len(drafts), depth, self._clock() - started)
                self._faults, self._next_pause = max(0.0, self._faults - 0.1), 1
            for sequence, draft in drafts.items():
                if self._cache.reserve_draft(sequence, draft[_unknown(sequence) :]):
                    self._guessed.add(sequence)

    def _handle_failure(self, error: Exception) -> None:
        if is_out_of_memory(error):
            self.oom_count += 1
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _MAX_PAUSE)
            return
        log.error("drafting failed; the step goes on without", exc_info=error)
        self._faults += 1
        if self._faults >= _MAX_FAULTS:
            log.error("drafting keeps failing; it is off until the worker restarts")
            self.proposer = None  # This frees a draft model's weights and cache.


def _unknown(sequence: Sequence) -> int:
    return sequence.length - len(sequence.tokens)
