"""A place in text that arrives in pieces."""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
"""Yields whenever it needs more text, so no result depends on where a piece ended."""

_SPACE = re.compile(rb"[ \t\n]*")


class _TextCursor:
    def __init__(self, limit: int) -> None:
        self.ended = False
        self.line = 1
        self.indent = 0  # Of the current line.
        self.kept = bytearray()  # What was passed since `mark`, up to the limit.
        self.size = 0  # How much was passed since `mark`.
        self._limit = limit
        self._text = b""
        self._at = 0
        self._is_new = True

    def extend(self, text: bytes) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> None:
        self.kept.clear()
        self.size = 0

    def advance(self, count: int = 1) -> None:
        if self.size < self._limit:
            self.kept += self._text[self._at : self._at + min(count, self._limit - self.size)]
        self.size += count
        self._at += count

    def line_at_hand(self) -> bytes | None:
        """The rest of this line, if all of it has arrived."""
        end = self._text.find(b"\n", self._at)
        return self._text[self._at : end] if end >= 0 else None

    def peek(self, count: int = 1) -> Waits[bytes]:
        """Gives fewer bytes only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def skip(self, run: re.Pattern[bytes]) -> Waits[bytes]:
        """Pass a run that holds no newline, and give the byte that follows it."""
        while True:
            self.advance(len(self._match(run)))
            if self._at < len(self._text) or self.ended:
                return self._text[self._at : self._at + 1]
            yield

    def skip_space(self) -> Waits[bytes]:
        """Pass blanks and newlines, and give the byte that follows them."""
        in_margin, self._is_new = self._is_new, False
        while True:
            space = self._match(_SPACE)
            self.advance(len(space))
            if newlines := space.count(b"\n"):
                self.line, self.indent, in_margin = self.line + newlines, 0, True
            if in_margin:
                self.indent += len(space) - space.rfind(b"\n") - 1
            if self._at < len(self._text) or self.ended:
                return self._text[self._at : self._at + 1]
            yield

    def _match(self, run: re.Pattern[bytes]) -> bytes:
        found = run.match(self._text, self._at)
        return found[0] if found else b""
