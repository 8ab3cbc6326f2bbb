"""Builds a grammar in llguidance's Lark, rule by rule.

llguidance's lexer is greedy and never goes back. So where two literals may come next, neither may
be a part of the other's start: spell each whole, in one call of `literal`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from tailrace.worker.text.dialects.dialect import to_json
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer, any_of

_ANY = "/(?s:.*)/"


class LarkBuilder:
    """The rules of one grammar, each added once under a generated name."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ids, self._token = _marker_tokens(tokenizer)
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines]) + "\n"

    def rule(self, body: str, options: str = "") -> str:
        """A name for an expression, which then binds as one item."""
        return self._name("r", options, body or '""')

    def terminal(self, body: str) -> str:
        """A name for an expression that the lexer matches as a whole."""
        return self._name("T", "", body)

    def new_name(self) -> str:
        """For a rule that is defined later."""
        name = f"r{len(self._names)}"
        self._names[name] = name
        return name

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(body or '""' for body in bodies))

    def literal(self, markup: str) -> str:
        """Markup, in which a marker that is a token must be that token."""
        parts = enumerate(self._token.split(markup))
        return " ".join(f"<[{self._ids[x]}]>" if at % 2 else quote(x) for at, x in parts if x)

    def split(self, markup: str) -> tuple[str, str]:
        """The text before the first marker that is a token, and all the rest."""
        lead = self._token.split(markup)[0]
        return lead, markup.removeprefix(lead)

    def text(self, avoid: Iterable[str] = (), not_start: str = "") -> str:
        """Any text that spells nothing of `avoid`, and whose start does not match `not_start`."""
        return self.avoiding(avoid, not_start) + "?"

    def until(self, marker: str, avoid: Iterable[str] = (), not_start: str = "") -> str:
        """Text as in `text`, and then the marker."""
        lead, rest = self.split(marker)
        if not rest:  # A lazy rule ends where it first matches.
            body = f"({_ANY} {quote(marker)}) & {self.avoiding(avoid, not_start)}"
            return self.rule(self.terminal(body), "[lazy]")
        text = self.avoiding([marker, *avoid], not_start)
        head = self.terminal(f"{text} {quote(lead)}") if lead else f"{text}?"
        return f"{head} {self.literal(rest)}"

    def until_line(self, marker: str, avoid: Iterable[str], not_start: str) -> str:
        """As `until`, for a marker that is only text and must start a line."""
        text = self.avoiding([marker, *avoid], not_start)
        return self.rule(self.terminal(f'({text} "\\n")? {quote(marker)}'), "[lazy]")

    def avoiding(self, avoid: Iterable[str], not_start: str = "") -> str:
        """The terminal behind `text`."""
        banned = [not_start] if not_start else []
        if spellings := " | ".join(map(quote, sorted(set(filter(None, avoid))))):
            banned.append(f"{_ANY} ({spellings})")
        body = f"{_ANY} & ~(({' | '.join(banned)}) {_ANY})" if banned else _ANY
        return self.terminal(body)

    def _name(self, prefix: str, options: str, body: str) -> str:
        key = f"{prefix}{options}: {body}"
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.define(self._names[key] + options, body)
        return self._names[key]


def quote(text: str) -> str:
    return to_json(text).replace("\x7f", "\\u007f")


@lru_cache(maxsize=16)
def _marker_tokens(tokenizer: Tokenizer) -> tuple[dict[str, int], re.Pattern[str]]:
    """The tokens that llguidance matches by id alone, and a pattern that splits text at them."""
    ids = {token: id for id, token in tokenizer.added_tokens.items() if id in tokenizer.marker_ids}
    return ids, re.compile(f"({any_of(ids)})")
