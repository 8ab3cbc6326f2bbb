"""Reads reasoning, which may turn out to hold the turn's calls.

Some models call a tool without closing their reasoning. Whether they have shows only at the end,
so from a call to a declared tool onwards, reasoning is held back.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.dialects.turn import TurnState
from tailrace.worker.text.parsing.calls import AnswerReader
from tailrace.worker.text.parsing.cursor import Steps, TextCursor
from tailrace.worker.text.parsing.json_text import is_object
from tailrace.worker.text.parsing.sink import EventSink


def read_reasoning(
    cursor: TextCursor, events: EventSink, dialect: Dialect, turn: TurnState
) -> Steps[None]:
    """Reads from after the opener to after the closer."""
    draft = _ReasoningSink(events, turn.tools)
    inner = TextCursor(cursor.spellings)
    steps = AnswerReader(inner, draft, dialect.calls, replace(turn, verbatim=False)).read(
        at_start=False
    )

    def forward(_: str) -> None:
        inner.feed(cursor.claim_symbols())
        next(steps, None)

    closer = yield from cursor.scan((dialect.thinking.closer.strip(),), forward)
    inner.end(cut_off=False)
    next(steps, None)
    draft.release(as_calls=not closer and not cursor.cut_short, closed=bool(closer))
    cursor.skip(closer)
    events.markup(cursor.claim())


def read_reasoning_message(
    cursor: TextCursor, events: EventSink, ends: tuple[str, ...]
) -> Steps[None]:
    """Reads up to any of `ends`, in a dialect whose calls are messages of their own."""
    events.in_reasoning = True
    yield from cursor.scan(ends, lambda _: events.reasoning(cursor.claim()))
    events.in_reasoning = False


@dataclass
class _HeldText:
    name: str | None = None  # Of the tool, if it is a call.
    source: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)


class _ReasoningSink:
    def __init__(self, events: EventSink, tools: Collection[str]) -> None:
        self._events = events
        self._tools = tools
        self._held: list[_HeldText] = []
        self._newlines = 0  # They are only framing if the reasoning ends after them.

    def text(self, text: str) -> None:
        if not self._held:
            self._say(text)
        elif text:
            self._held.append(_HeldText(source=[text]))

    def markup(self, text: str) -> None:
        if self._held:
            self._held[-1].source.append(text)
        else:
            self._say(text)

    def begin(self, name: str) -> None:
        if self._held or name in self._tools:
            self._held.append(_HeldText(name))

    def arguments(self, text: str) -> None:
        if self._held:
            self._held[-1].arguments.append(text)

    def end(self) -> None:
        if len(self._held) == 1 and not self._is_call(self._held[0]):
            self._say("".join(self._held.pop().source))

    def fault(self, cause: str) -> None:
        """Reasoning is free to mention markup."""

    def release(self, *, as_calls: bool, closed: bool) -> None:
        calls = []
        for stretch in self._held:
            if as_calls and stretch.name and self._is_call(stretch):
                calls.append((stretch.name, "".join(stretch.arguments)))
                self._events.markup("".join(stretch.source))
            else:
                self._say("".join(stretch.source))
        if closed or calls:
            self._events.markup("\n" * self._newlines)
        else:
            self._events.reasoning("\n" * self._newlines)
        for name, arguments in calls:
            self._events.begin(name)
            self._events.arguments(arguments)
            self._events.end()

    def _is_call(self, stretch: _HeldText) -> bool:
        return stretch.name in self._tools and is_object("".join(stretch.arguments))

    def _say(self, text: str) -> None:
        if words := text.rstrip("\n"):
            self._events.reasoning("\n" * self._newlines + words)
            self._newlines = 0
        self._newlines += len(text) - len(words)
