"""What the engine's slots hold: token ids always, and a transformers cache while there is room."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Container
from typing import Any, NamedTuple

from tailrace.kernels.state import NOWHERE, SequenceMetadata
from tailrace.worker.models.fallback.probe import CacheTraits


class Past(NamedTuple):
    """A cache of a sequence's first `length` tokens."""

    cache: Any = None
    length: int = 0


class CacheSlots:
    def __init__(self, traits: CacheTraits, budget: int) -> None:
        self.used = 0  # Bytes.
        self._traits = traits
        self._budget = budget
        self._tokens: dict[int, array[int]] = {}
        self._pasts: dict[int, Past] = {}  # The least recently used comes first.

    def take(self, span: SequenceMetadata) -> tuple[array[int], Past]:
        """The tokens before a span, and a cache of some of them. The caller may change both."""
        tokens = self._tokens.get(span.source, array("i"))[: span.start]
        if len(tokens) < span.start:
            raise ValueError(f"Slot {span.source} holds {len(tokens)} tokens, not {span.start}")
        past = self._pasts.get(span.source, Past())
        self._drop(span.target)
        # A step that failed part of the way has left some caches ahead of their sequences.
        if not 0 < past.length <= span.start:
            return tokens, Past()
        if span.source == span.target:
            return tokens, past
        self._pasts[span.source] = self._pasts.pop(span.source)
        return tokens, copy.deepcopy(past) if self._traits.copies else Past()

    def put(self, slot: int, tokens: array[int], past: Past, busy: Container[int]) -> None:
        """The caches of `busy` slots stay: taking turns, every one of them would be recomputed."""
        if slot == NOWHERE:
            return
        self._tokens[slot] = tokens
        if past.cache is None:
            return
        size = self._traits.size(past.length)
        while self.used + size > self._budget:
            idle = next((other for other in self._pasts if other not in busy), None)
            if idle is None:
                return
            self._drop(idle)
        self._pasts[slot] = past
        self.used += size

    def _drop(self, slot: int) -> None:
        if (past := self._pasts.pop(slot, None)) is not None:
            self.used -= self._traits.size(past.length)
