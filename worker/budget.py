"""The thinking budget: when a choice's reasoning is closed by force, and with which tokens."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from tailrace.worker.text.parsing import OutputReader
from tailrace.worker.text.tokenizer import Tokenizer

_LEAST_RESERVE = 16
_MOST_RESERVE = 1024
_CHARACTER = 4  # The most tokens that one can take.
_PATIENCE = 8  # Tokens past the budget, in which to find one that ends between characters.


class ThinkingBudget:
    """Follows from the tokens so far, like the rest of a choice, so replay rebuilds it."""

    def __init__(
        self, budget: int, max_tokens: int, reader: OutputReader, tokenizer: Tokenizer
    ) -> None:
        self._budget = budget
        # A budget near `max_tokens`, or above it, would leave nothing for the answer.
        reserve = min(max(max_tokens // 4, _LEAST_RESERVE), max_tokens // 2, _MOST_RESERVE)
        self._last_chance = max_tokens - reserve
        self._reader = reader
        self._tokenizer = tokenizer
        self._closing: list[int] = []
        self.note(())

    @property
    def due(self) -> list[int]:
        """The tokens that should come next. If another does, the closing starts afresh."""
        return self._closing

    def note(self, tokens: Sequence[int]) -> None:
        """Call with all of the choice's tokens, whenever the reader has taken another."""
        self._closing = self._closing[1:] if tokens and tokens[-1] in self._closing[:1] else []
        if self._closing or not self._reader.in_reasoning:
            return
        excess = max(self._reader.reasoning_tokens - self._budget, len(tokens) - self._last_chance)
        if excess >= _PATIENCE or (excess >= 0 and not self._splits_character(tokens)):
            self._closing = self._reader.end_reasoning()

    def _splits_character(self, tokens: Sequence[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        decoder.decode(b"".join(map(self._tokenizer.piece, tokens[-_CHARACTER:])))
        return bool(decoder.getstate()[0])
