"""Keeps steps small after one has run out of memory, and lets them grow back."""

from __future__ import annotations

from dataclasses import replace

import structlog

from tailrace.worker.engine.scheduler import Scheduler

# Steps between one growth and the next. They double whenever a growth proves too much.
_LEAST_PATIENCE, _MOST_PATIENCE = 32, 4096

log = structlog.get_logger()


class OomBackoff:
    """Sets a scheduler's budget, and so also how many jobs its worker claims."""

    def __init__(self, scheduler: Scheduler, role: str = "served") -> None:
        self._scheduler = scheduler
        self._role = role
        self._full = scheduler.budget
        self._patience = _LEAST_PATIENCE
        self._calm = 0
        self._has_grown = False

    def shrink(self, tokens: int, sequences: int) -> None:
        """A step of this size did not fit. Those in it keep their places, if each gets a token."""
        budget = self._scheduler.budget
        tokens = max(1, min(budget.tokens, tokens // 2))
        share = self._full.sequences * tokens // self._full.tokens
        self._set(tokens, min(budget.sequences, max(sequences, share, 1)))
        if self._has_grown:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._calm, self._has_grown = 0, False
        log.warning(
            "out of memory; taking smaller steps for a while",
            model=self._role,
            max_step_tokens=tokens,
            max_sequences=self._scheduler.budget.sequences,
        )

    def note_step(self) -> None:
        """Called before each step is scheduled."""
        if (budget := self._scheduler.budget) is self._full:
            return
        self._calm += 1
        if self._calm > self._patience:
            self._set(*(size + 1 + size // 2 for size in (budget.tokens, budget.sequences)))
            self._calm, self._has_grown = 0, True
            if self._scheduler.budget == self._full:
                self.lift()

    def lift(self) -> None:
        self._scheduler.budget = self._full
        log.info("steps are back at their full size", model=self._role)

    def _set(self, tokens: int, sequences: int) -> None:
        tokens = min(tokens, self._full.tokens)
        sequences = min(sequences, tokens, self._full.sequences)
        self._scheduler.budget = replace(self._full, tokens=tokens, sequences=sequences)
