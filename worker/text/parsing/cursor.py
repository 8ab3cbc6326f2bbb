"""The cursor that a streaming parser reads from, and the sink that it writes to.

Each step is a generator, which yields until enough text has come to be sure of its result. So no
result depends on how the text was split, and no text is read again but the start of a marker.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from tailrace.worker.text.dialects.dialect import Dialect
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer, any_of

T = TypeVar("T")
Steps = Generator[None, None, T]
Emit = Callable[[str], object]

_FIRST_SYMBOL = 0xD800
_SPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    """A position in streamed text. Special tokens go in as symbols, and come out spelt."""

    def __init__(self, spellings: Mapping[int, str]) -> None:
        self.spellings = spellings
        self.at_line_start = True
        self._text = ""
        self._at = 0
        self._read: list[str] = []
        self._ended = False
        self._cut_off = False
        self._draining: tuple[Emit, frozenset[str]] | None = None  # Whereto, and markers' initials.

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, *, cut_off: bool) -> None:
        self._ended = True
        self._cut_off = cut_off

    @property
    def exhausted(self) -> bool:
        return self._ended and self._at == len(self._text)

    @property
    def cut_short(self) -> bool:
        """All is read, and the model had more to say."""
        return self._cut_off and self.exhausted

    def passes_to(self, emit: Emit) -> frozenset[str] | None:
        """If it would hand a word straight to `emit`: the characters that the word must lack."""
        is_at_rest = self._at == len(self._text) and not (self._read or self.at_line_start)
        if is_at_rest and self._draining and self._draining[0] == emit:
            return self._draining[1]
        return None

    def drain(self) -> str:
        """What was read since the last call. A parser hands all of it on, so nothing is lost."""
        return self.drain_symbols().translate(self.spellings)

    def drain_symbols(self) -> str:
        """As `drain`, but with symbols, for another cursor to read."""
        text = "".join(self._read)
        self._read.clear()
        return text

    def skip(self, seen: str) -> str:
        """Reads what a step has just seen."""
        if seen:
            self._at += len(seen)
            self._read.append(seen)
            self.at_line_start = seen[-1] == "\n"
        return seen.translate(self.spellings)

    def peek(self) -> Steps[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *literals: str) -> Steps[str]:
        """The first of the literals that comes next, if any does."""
        for literal in filter(None, literals):
            while not self._ended and self._is_start_of(literal):
                yield
            if self._text.startswith(literal, self._at):
                return literal
        return ""

    def ahead(self, run: re.Pattern[str]) -> Steps[tuple[str, bool]]:
        """A run of bounded length and the character after it, unread; and whether the text ends."""
        while True:
            match = run.match(self._text, self._at)
            end = match.end() if match else self._at
            if end < len(self._text) or self._ended:
                return self._text[self._at : end + 1], end == len(self._text)
            yield

    def take(self, *literals: str) -> Steps[str]:
        seen = yield from self.sees(*literals)
        self.skip(seen)
        return seen

    def take_partial(self, *literals: str) -> None:
        """Reads the start of a literal, if the text is cut off within it."""
        if self._cut_off and any(map(self._is_start_of, literals)):
            self.skip(self._text[self._at :])

    def span(self, characters: re.Pattern[str]) -> Steps[str]:
        """Reads a run. The pattern is one class of characters and a star."""
        parts = []
        while True:
            match = characters.match(self._text, self._at)
            parts.append(self.skip(match[0] if match else ""))
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def space(self) -> Steps[str]:
        return self.span(_SPACE)

    def scan(self, markers: tuple[str, ...], emit: Emit, *, partials: bool = True) -> Steps[str]:
        """Emits all that comes before a marker. Returns the marker unread, or none at the end.

        Without `partials`, a marker that is cut off is read but not emitted.
        """
        whole, or_start = _searches(markers)
        while True:
            final = self._ended and (partials or not self._cut_off)
            match = (whole if final else or_start).search(self._text, self._at)
            if text := self._text[self._at : match.start() if match else None]:
                emit(self.skip(text))
            if match and match.lastgroup == "whole":
                return match[0]
            if self._ended:
                self.skip(self._text[self._at :])
                return ""
            yield

    def drain_until(self, markers: tuple[str, ...], emit: Emit) -> Steps[str]:
        """As `scan`, but emits by `drain`, so with all that was read earlier."""
        self._draining = emit, frozenset(marker[0] for marker in markers if marker)
        marker = yield from self.scan(markers, lambda _: emit(self.drain()))
        self._draining = None
        return marker

    def _is_start_of(self, literal: str) -> bool:
        left = len(self._text) - self._at
        return left < len(literal) and literal.startswith(self._text[self._at :])


@lru_cache(maxsize=512)
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a whole marker, and for that or the start of one at the text's end."""
    whole = f"(?P<whole>{any_of(markers)})"
    start = any_of({marker[:length] for marker in markers for length in range(1, len(marker))})
    return re.compile(whole), re.compile(rf"(?:{start})\Z|{whole}")


class MarkerSymbols:
    """One character for each special token in a dialect's markers, and the dialect spelt in those.

    The characters are lone surrogates, which decoded text never holds. So a parser can tell a
    special token from text that spells it, and needs nothing but strings.
    """

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        # The tokens that end a turn or wrap a result do not concern the parser.
        read = "\0".join(replace(dialect, result=("", ""), stops=(), other_markers=()).markers)
        tokens = {id: tokenizer.added_tokens[id] for id in sorted(tokenizer.special_ids)}
        ids = [id for id, token in tokens.items() if len(token) > 2 and token in read]
        self.by_id = {id: chr(_FIRST_SYMBOL + index) for index, id in enumerate(ids)}
        self.spellings = {ord(symbol): tokens[id] for id, symbol in self.by_id.items()}
        self._by_token = {tokens[id]: symbol for id, symbol in self.by_id.items()}
        self._token = re.compile(any_of(self._by_token))
        self.dialect: Dialect = self._respell(dialect)

    def _respell(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token.sub(lambda match: self._by_token[match[0]], value)
        if is_dataclass(value) and not isinstance(value, type):
            parts = {x.name: self._respell(getattr(value, x.name)) for x in fields(value)}
            return replace(value, **parts)
        return value


symbols_of = lru_cache(maxsize=64)(MarkerSymbols)


class Sink(Protocol):
    """Takes what a parser reads. Each character arrives once, as `text` or as `markup`.

    A call's characters are markup, and arrive after its `begin`.
    """

    def text(self, text: str) -> None: ...
    def markup(self, text: str) -> None: ...
    def begin(self, name: str) -> None: ...
    def arguments(self, text: str) -> None: ...
    def end(self) -> None: ...
    def report_malformed(self, cause: str) -> None: ...


class TurnSink(Sink, Protocol):
    """The sink of a whole turn, which also takes reasoning."""

    in_reasoning: bool

    def reasoning(self, text: str) -> None: ...
