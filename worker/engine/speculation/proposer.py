"""What a source of drafts does, and how it keeps score."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from tailrace.worker.engine.sequence import Sequence

LONGEST_DRAFT = 31
_LEAST_ODDS = 0.15  # Below this, a guess does not repay its own bookkeeping.
_OWN_RATE = 0.08
_SHARED_RATE = 0.02


class Proposer(Protocol):
    """Changes no sequence. It learns what came of a draft from the tokens that follow."""

    def odds(self, sequence: Sequence) -> list[float]:
        """For each token that it could draft, the chance that it and those before it are right.

        Asked before every step, so it must be cheap.
        """

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens for each, just after its `odds`. It may leave any of them out."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has left the engine."""


class AcceptanceRates:
    """How often guesses have lately been right, for each grade of evidence behind them.

    A sequence's own starts from the one that all share, and moves faster.
    """

    def __init__(self, chances: Iterable[float], shared: AcceptanceRates | None = None) -> None:
        self._chances = list(chances)
        self._shared = shared

    def fork(self) -> AcceptanceRates:
        return AcceptanceRates(self._chances, self)

    def note(self, grade: int, was_right: bool) -> None:
        rate = _OWN_RATE if self._shared else _SHARED_RATE
        self._chances[grade] += rate * (was_right - self._chances[grade])
        if self._shared:
            self._shared.note(grade, was_right)

    def odds(self, grades: Iterable[int]) -> list[float]:
        """Of a draft whose tokens have these grades, as far as it stands a chance."""
        odds, chance = [], 1.0
        for grade in grades:
            if (chance := chance * self._chances[grade]) < _LEAST_ODDS:
                break
            odds.append(chance)
        return odds
