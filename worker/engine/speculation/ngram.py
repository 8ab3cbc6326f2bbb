"""Prompt look-up: what followed the latest tokens before is likely to follow them again."""

from __future__ import annotations

from itertools import cycle, islice

from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.engine.speculation.proposer import LONGEST_DRAFT, AcceptanceRates

_LONGEST_MATCH = 16  # One of this length is followed until it fails, with no more searching.
# A guess is graded by the length of the match before it: 1, 2, 3, 4 to 7, 8 to 15, or more.
_GRADES = [0, 0, 1, 2, *[3] * 4, *[4] * 8, *[5] * LONGEST_DRAFT]
_FIRST_CHANCES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.9)


class NgramProposer:
    def __init__(self) -> None:
        self._acceptance = AcceptanceRates(_FIRST_CHANCES)
        self._matches: dict[Sequence, _NgramMatch] = {}

    def odds(self, sequence: Sequence) -> list[float]:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _NgramMatch(self._acceptance.fork())
        match.catch_up(sequence.tokens)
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

    def catch_up(self, tokens: list[int]) -> None:
        """Scores the match by each new token, drafted or not, so that learning costs no rows."""
        new = tokens[len(self._text) :]
        self._text += "".join(map(chr, new))
        for token in new:
            if not self.length:
                break
            was_right = token == tokens[self.source]
            self.acceptance.note(_GRADES[self.length], was_right)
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
