"""The interface of a source of drafts, and the simplest one: n-gram look-up in the sequence."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import cycle, islice
from typing import Protocol

from tailrace.worker.engine.sequence import Sequence

LONGEST_DRAFT = 31
_MIN_ODDS = 0.15  # Below this, a guess does not repay its own bookkeeping.
_OWN_RATE = 0.08
_SHARED_RATE = 0.02

_LONGEST_MATCH = 16  # One of this length is followed until it fails, with no more searching.
# A guess is graded by the length of the match before it: 1, 2, 3, 4 to 7, 8 to 15, or more.
_GRADES = [0, 0, 1, 2, *[3] * 4, *[4] * 8, *[5] * LONGEST_DRAFT]
_FIRST_CHANCES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)


class Proposer(Protocol):
    """A source of drafts. It changes no sequence, and learns from the tokens that follow them."""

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

    def record(self, grade: int, was_right: bool) -> None:
        rate = _OWN_RATE if self._shared else _SHARED_RATE
        self._chances[grade] += rate * (was_right - self._chances[grade])
        if self._shared:
            self._shared.record(grade, was_right)

    def odds(self, grades: Iterable[int]) -> list[float]:
        """Of a draft whose tokens have these grades, as far as it stands a chance."""
        odds, chance = [], 1.0
        for grade in grades:
            if (chance := chance * self._chances[grade]) < _MIN_ODDS:
                break
            odds.append(chance)
        return odds


class NgramProposer:
    """Prompt look-up: guesses that what followed the latest tokens before follows them again."""

    def __init__(self) -> None:
        self._acceptance = AcceptanceRates(_FIRST_CHANCES)
        self._matches: dict[Sequence, _NgramMatch] = {}

    def odds(self, sequence: Sequence) -> list[float]:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _NgramMatch(self._acceptance.fork())
        match.update(sequence.tokens)
        if not match.length:
            return []
        return match.acceptance.odds(_GRADES[match.length : match.length + LONGEST_DRAFT])

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, count in wanted.items():
            source = self._matches[sequence].source
            # A match that runs into the sequence's own end is a loop.
            drafts[sequence] = list(islice(cycle(sequence.tokens[source : source + count]), count))
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._matches.pop(sequence, None)


class _NgramMatch:
    """The `length` tokens before `source` equal the sequence's last ones."""

    def __init__(self, acceptance: AcceptanceRates) -> None:
        self.acceptance = acceptance
        self.source = 0
        self.length = 0
        self._text = ""  # A character for each token: searching that is quick, and needs no index.

    def update(self, tokens: list[int]) -> None:
        """Scores the match by each new token, drafted or not, so that learning costs no rows."""
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            was_right = token == tokens[self.source]
            self.acceptance.record(_GRADES[self.length], was_right)
            self.source += 1
            self.length = min(self.length + 1, _LONGEST_MATCH) if was_right else 0
        self._lengthen()

    def _lengthen(self) -> None:
        """Move to the longest match, and of those to the latest."""
        text = self._text
        end = len(text) - 1
        while self.length < _LONGEST_MATCH:
            if (start := text.rfind(text[-self.length - 1 :], 0, end)) < 0:
                return
            self.length += 1
            self.source = end = start + self.length
