"""Keeps track of a client's text on its way through a chat template.

A marker is a token that only the template may write. Before rendering, a tag is put after each
character of the client's that could become part of one. Afterwards the tags are taken out, and
their offsets tell `MarkerEncoder` which markers are mere text.

The tag is drawn anew for each rendering, so no text can hold it. It is plain ASCII without letters,
so `tojson`, `trim` and `upper` leave it whole. Most text gets none, and reaches the template as is.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any


def new_tag() -> str:
    # The "!" occurs once, so a tag cannot overlap itself, and it sorts before letters and digits.
    return f"!{secrets.randbelow(10**24):024}"


def untag(rendered: str, tag: str) -> tuple[str, list[int]]:
    """The text without its tags, and the offsets of the characters that had one, in order."""
    parts = rendered.split(tag)
    return "".join(parts), [end - 1 for end in accumulate(map(len, parts[:-1]))]


class Escaper:
    """Tags whole markers, and the fragments that a template could join into one.

    `words` must reach the template unchanged, and `separators` are where it cuts text.
    """

    def __init__(
        self, markers: Iterable[str], words: Collection[str] = (), separators: Iterable[str] = ()
    ) -> None:
        # Matching ignores case, as a template may change it.
        folded = {marker.lower() for marker in markers}
        self._words = {word.lower() for word in words}
        self._longest = max(map(len, folded), default=0)
        self._all = "\0".join(folded)
        self._heads = {marker[:n] for marker in folded for n in range(1, len(marker))}
        self._tails = {marker[n:] for marker in folded for n in range(1, len(marker))}
        self._marker = re.compile(_any_of(folded), re.IGNORECASE)
        self._opener = re.compile(_any_of({marker[0] for marker in folded}), re.IGNORECASE)
        self._separator = re.compile(_any_of(set(separators)))

    def escape(self, value: Any, tag: str) -> Any:
        """Escapes every string in a JSON value, keys included."""
        if isinstance(value, str):
            ends = sorted({offset + 1 for offset in self._suspects(value)})
            return tag.join(value[start:end] for start, end in pairwise([0, *ends, len(value)]))
        if isinstance(value, dict):
            return {self.escape(key, tag): self.escape(item, tag) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tag) for item in value]
        return value

    def _suspects(self, text: str) -> Iterator[int]:
        yield from _starts(self._marker, text)

        # Templates trim, so the edges are looked for inside any white space.
        core = text.strip()
        if not core or core.lower() in self._words:
            return
        start = text.index(core[0])
        end = start + len(core)
        opening = core[: self._longest].lower()
        if any(opening[:n] in self._tails for n in range(1, len(opening) + 1)):
            yield start
        if len(core) < self._longest and opening in self._all:
            yield end - 1
        yield from self._unfinished(text, end)
        for cut in _starts(self._separator, text):
            yield from self._unfinished(text, cut)

    def _unfinished(self, text: str, end: int) -> Iterator[int]:
        """Where a marker begins that is cut short at `end`."""
        for match in self._opener.finditer(text, max(0, end - self._longest), end):
            if text[match.start() : end].rstrip().lower() in self._heads:
                yield match.start()


def _starts(pattern: re.Pattern[str], text: str) -> Iterator[int]:
    """Of all matches, overlapping ones too. A look-ahead would hold the GIL many times as long."""
    position = 0
    while position <= len(text) and (match := pattern.search(text, position)):
        yield match.start()
        position = match.start() + 1


def _any_of(strings: Collection[str]) -> str:
    """A pattern for where any of `strings` begins: a trie, as there may be thousands."""
    if not strings:
        return "(?!)"
    if "" in strings:
        return ""
    if len(strings) == 1:
        return re.escape(*strings)
    branches = (
        re.escape(first) + _any_of([string[1:] for string in group])
        for first, group in groupby(sorted(strings), key=lambda string: string[0])
    )
    return f"(?:{'|'.join(branches)})"
