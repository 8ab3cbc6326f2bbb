"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable
from typing import NamedTuple


class TextSpan(NamedTuple):
    """A stretch of all that a model wrote, with the offset of its first character."""

    start: int
    text: str
    hidden: bool = False  # It is left out of the output, as a special token is.


class StopMatcher:
    """The stop string that ends first wins; of those that end together, the longest.

    Only a string that spells one of `specials` sees hidden text, so `end` does not stop at
    `<|im_end|>`. With `include` the stop string is part of the output, hidden text and all.
    """

    def __init__(
        self, strings: Collection[str], *, include: bool, specials: Collection[str] = ()
    ) -> None:
        self.matched: str | None = None
        self._include = include
        self._in_shown = _StringSearch(strings)
        self._in_all = _StringSearch(x for x in strings if any(token in x for token in specials))
        self._held: deque[TextSpan] = deque()  # One character each.

    def push(self, span: TextSpan, armed: bool = True) -> list[TextSpan]:
        """Returns the text that is safe to release, and nothing once a string has matched.

        A stop string counts if its last character arrives armed, wherever it began.
        """
        if self.matched is not None:
            return []
        if self._in_shown.passes(span.text) and self._in_all.passes(span.text):
            return [] if span.hidden else [span]
        searches = [self._in_all] if span.hidden else [self._in_shown, self._in_all]
        for offset, character in enumerate(span.text, span.start):
            self._held.append(TextSpan(offset, character, span.hidden))
            if matches := [x for search in searches if (x := search.add(offset, character, armed))]:
                return self._stop(min(matches))
        if self._include:  # All that is in doubt is whether hidden text will show.
            return self._release(self._in_all.start)
        return self._release(min(self._in_shown.start, self._in_all.start))

    def flush(self) -> list[TextSpan]:
        """Ends the text, and returns what was held back."""
        self._in_shown.clear()
        self._in_all.clear()
        return self._release(math.inf)

    def _stop(self, match: TextSpan) -> list[TextSpan]:
        self.matched = match.text
        released = self._release(match.start)
        if self._include:
            shows_hidden = "".join(span.text for span in self._held) == match.text
            released += [span for span in self._held if shows_hidden or not span.hidden]
        self._held.clear()
        return released

    def _release(self, end: float) -> list[TextSpan]:
        released = []
        while self._held and self._held[0].start < end:
            if not (span := self._held.popleft()).hidden:
                released.append(span)
        return released


class _StringSearch:
    """Looks for some strings in a text that it gets one character at a time."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(sorted(set(strings) - {""}))
        self._initials = frozenset(string[0] for string in self._strings)
        self._partial = ""  # The longest end of the text that may yet grow into one of them.
        self._offsets: deque[int] = deque()  # Of its characters.

    @property
    def start(self) -> float:
        """No match can begin before this offset."""
        return self._offsets[0] if self._offsets else math.inf

    def passes(self, text: str) -> bool:
        """Whether no string is under way, and none can begin in the text."""
        return not self._partial and self._initials.isdisjoint(text)

    def add(self, offset: int, character: str, armed: bool) -> TextSpan | None:
        """Returns the longest string that the character completes."""
        self._partial += character
        self._offsets.append(offset)
        if armed and self._partial.endswith(self._strings):
            string = max(filter(self._partial.endswith, self._strings), key=len)
            return TextSpan(self._offsets[-len(string)], string)
        while self._partial and not self._may_grow():
            self._partial = self._partial[1:]
            self._offsets.popleft()
        return None

    def clear(self) -> None:
        self._partial = ""
        self._offsets.clear()

    def _may_grow(self) -> bool:
        # In sorted order, a string's extensions come straight after it.
        index = bisect_right(self._strings, self._partial)
        return index < len(self._strings) and self._strings[index].startswith(self._partial)
