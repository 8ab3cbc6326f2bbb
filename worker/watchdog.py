"""Tells a hung engine from a slow one, by how long its steps have taken so far."""

from __future__ import annotations

import time

from tailrace.worker.engine.engine import Engine

_LEAST_PATIENCE = 3.0  # Seconds.
_MOST_FIRST_PATIENCE = 900.0  # The guess at a first step's pace would allow a long prompt hours.
_MARGIN = 10
_STEP_COST = 16  # Reading the weights costs a step about as much as this many tokens.
_FORGETTING = 0.995


class Watchdog:
    """Wraps each step. `overrun` is read from another thread."""

    def __init__(self, engine: Engine) -> None:
        self.last_step = 0.0  # Seconds.
        self._engine = engine
        self._started: float | None = None
        self._slowest = 1.0  # Seconds per token. Nothing is known before the first step.
        self._measured = False
        self._excused = 0.0

    def __enter__(self) -> None:
        self._engine.step_tokens = 0
        self._started = self._now()

    def __exit__(self, *exception: object) -> None:
        started, self._started = self._started, None
        self.last_step = 0.0 if started is None else self._now() - started
        if self._engine.step_tokens:
            pace = self.last_step / (self._engine.step_tokens + _STEP_COST)
            self._slowest = max(pace, self._slowest * _FORGETTING) if self._measured else pace
            self._measured = True

    def excuse(self, seconds: float) -> None:
        """The whole process stood still for this long, which says nothing about the engine."""
        self._excused += seconds

    def _now(self) -> float:
        return time.monotonic() - self._excused

    @property
    def overrun(self) -> float:
        """Seconds by which the running step has outlasted all reasonable expectation."""
        if (started := self._started) is None:
            return 0.0
        expected = self._slowest * (self._engine.step_tokens + _STEP_COST)
        patience = max(_LEAST_PATIENCE, _MARGIN * expected)
        if not self._measured:
            patience = min(patience, _MOST_FIRST_PATIENCE)
        return max(0.0, self._now() - started - patience)
