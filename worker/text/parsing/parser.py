"""Reads an answer: text, with calls in it.

Reads reasoning, which may turn out to hold the turn's calls.

Some models call a tool without closing their reasoning. Whether they have shows only at the end,
so from a call to a declared tool onwards, reasoning is held back.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from tailrace.worker.text.dialects.dialect import CallSyntax, Dialect, NamedCallSyntax, TurnState
from tailrace.worker.text.parsing.arguments import KeywordReader, PairReader, copy_braces
from tailrace.worker.text.parsing.cursor import Sink, Steps, TextCursor, TurnSink
from tailrace.worker.text.parsing.json_text import (
    copy_arguments,
    copy_value,
    is_object,
    read_string,
)

_NAME = re.compile('[^\\s<>"{}\\[\\]\ud800-\udfff]*')
_CALLED_NAME = re.compile('[^\\s<>"(){}\\[\\]\ud800-\udfff]*')  # A parenthesis ends it.
_SEPARATORS = re.compile(r"[ \t\r\n;]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


class AnswerReader:
    """Markup is held until it names a call. If it never does, it is delivered as text."""

    def __init__(self, cursor: TextCursor, sink: Sink, syntax: CallSyntax, turn: TurnState) -> None:
        self._cursor = cursor
        self._sink = sink
        self._syntax = syntax
        self._turn = turn
        self._opener = syntax.opener.strip()
        self._closer = syntax.closer.strip()
        self._name = name = _CALLED_NAME if syntax.named and syntax.named.keywords else _NAME
        self._odd_names = sorted((x for x in turn.tools if not name.fullmatch(x)), reverse=True)

    def read(self, *, at_start: bool = True) -> Steps[None]:
        cursor, turn, named = self._cursor, self._turn, self._syntax.named
        if not turn.tools or (turn.verbatim and not (yield from cursor.sees(self._opener))):
            yield from cursor.scan((), self._say)
            return
        if self._syntax.unmarked and at_start:
            yield from self._unmarked()
        alone = named.before if named and named.stands_alone else ""
        strays = tuple(map(chr, cursor.spellings))
        while marker := (yield from cursor.scan((self._opener, alone, *strays), self._say)):
            if marker == self._opener:
                cursor.skip(marker)
                yield from self.block()
            elif named and marker == alone and cursor.at_line_start:
                yield from self._alone(named)
            else:
                self._say(cursor.skip(marker))
                if marker != alone:
                    self._sink.fault("a marker is out of place")

    def _say(self, _: str = "") -> None:
        self._sink.text(self._cursor.claim())

    def _accept(self) -> None:
        self._sink.markup(self._cursor.claim())

    def _give_up(self) -> None:
        self._say()
        self._sink.fault("a call cannot be read")

    def _unmarked(self) -> Steps[None]:
        cursor = self._cursor
        yield from cursor.space()
        while (yield from cursor.sees("{")) and (yield from self._envelope(marked=False)):
            self._accept()
            if not (yield from cursor.span(_SEPARATORS)).strip() and not (
                yield from cursor.sees("{")
            ):
                break
        self._say()

    def _alone(self, named: NamedCallSyntax) -> Steps[None]:
        if (yield from self._named(named, marked=False)):
            self._accept()
            yield from self._cursor.space()
            if (yield from self._cursor.take(self._closer)):
                self._accept()
        self._say()

    def block(self) -> Steps[None]:
        """Reads from after the opener to after the closer."""
        cursor, named = self._cursor, self._syntax.named
        yield from cursor.space()
        listed = not (yield from cursor.sees(self._opener)) and (yield from cursor.take("["))
        found = False
        while True:
            yield from cursor.space()
            if (yield from cursor.sees("{")):
                read = yield from self._envelope(marked=True)
            elif named and (yield from self._may_be_named(named, bool(listed), found)):
                read = yield from self._named(named, marked=True)
            else:
                break
            if not read:
                return self._give_up()
            found = True
            self._accept()
            if not listed and not self._closer:
                return None
            yield from cursor.space()
            yield from cursor.take(",")

        if listed and (yield from cursor.take("]")):
            found = True  # An empty list says that no tool is needed.
            self._accept()
            if not self._closer:
                return None
            yield from cursor.space()
        if not found:
            return self._give_up()
        closed = yield from cursor.take(self._closer)
        if not closed:
            cursor.take_stump(self._closer, named.before if named else "")
        if closed or cursor.exhausted or (yield from cursor.sees(self._opener)):
            return self._accept()
        return self._give_up()

    def name(self) -> Steps[str]:
        cursor = self._cursor
        return (yield from cursor.take(*self._odd_names)) or (yield from cursor.span(self._name))

    def _may_be_named(self, named: NamedCallSyntax, listed: bool, found: bool) -> Steps[bool]:
        """Whether to read what comes next in a block as a call by name."""
        cursor = self._cursor
        if named.keywords:  # Nothing but its name begins one.
            odd = yield from cursor.sees(*self._odd_names)
            first = yield from cursor.peek()
            return bool(odd or (first and self._name.fullmatch(first)))
        return not listed and (not found or bool((yield from cursor.sees(named.before))))

    def _named(self, named: NamedCallSyntax, *, marked: bool) -> Steps[bool]:
        cursor = self._cursor
        if named.before and not (yield from cursor.take(named.before)):
            return False
        name = yield from self.name()
        if (yield from cursor.take(named.id_marker)):
            yield from cursor.span(_NAME)
        if not name or not (marked or name in self._turn.tools):
            return False
        yield from cursor.space()
        after = named.after.strip()
        starts = ("{", named.pairs.key, self._closer) if named.pairs else ("{",)
        if not (yield from cursor.take(after) if after else cursor.sees(*starts)):
            return False

        self._sink.begin(name)
        end = named.end.strip()
        whole = yield from self._arguments(named, name, (end, self._closer))
        self._end(whole)
        if end:
            yield from cursor.space()
            if not (yield from cursor.take(end)):
                cursor.take_stump(end)
        return True

    def _arguments(self, named: NamedCallSyntax, name: str, stops: tuple[str, ...]) -> Steps[bool]:
        cursor, emit = self._cursor, self._sink.arguments
        if named.braces:
            return (yield from copy_braces(cursor, emit, named.braces.quote, stops))
        yield from cursor.space()
        if named.keywords and not (yield from cursor.sees("{")):
            if (yield from KeywordReader(cursor, emit, self._syntax.between, self._closer).read()):
                return True
            return bool((yield from cursor.scan((self._closer,), emit, stumps=False)))
        if named.pairs is None or (yield from cursor.sees("{")):
            return (yield from copy_arguments(cursor, emit, (*stops, self._opener)))
        tool = self._turn.tools.get(name)
        enforced = tool is not None and self._turn.enforces(tool)
        reader = PairReader(cursor, self._sink, named.pairs, stops)
        if (yield from reader.read(tool and tool.parameters, enforced=enforced)):
            return True
        return bool((yield from cursor.scan(stops, emit)))

    def _envelope(self, *, marked: bool) -> Steps[bool]:
        """Returns whether all of it was read. Its call may have been delivered even if not."""
        cursor, sink = self._cursor, self._sink
        cursor.skip("{")
        stops = self._closer, self._opener
        name: str | None = None
        early: list[str] = []  # Arguments that come before the name.
        delivered = False
        while True:
            yield from cursor.space()
            if not (yield from cursor.sees('"')):
                break
            key = yield from read_string(cursor)
            yield from cursor.space()
            if not (yield from cursor.take(":")):
                return self._cut_envelope(name, delivered, marked)
            yield from cursor.space()
            if key == "name" and name is None:
                if not (name := (yield from read_string(cursor))):
                    return False
            elif (
                key in (*_ARGUMENT_KEYS, self._syntax.arguments_key) and not delivered and not early
            ):
                if name is None:
                    yield from copy_arguments(cursor, early.append, stops)
                else:
                    sink.begin(name)
                    self._end((yield from copy_arguments(cursor, sink.arguments, stops)))
                    self._accept()
                    delivered = True
            elif key in _IDLE_KEYS:
                yield from copy_value(cursor, lambda _: None, stops)
            else:
                return False
            yield from cursor.space()
            yield from cursor.take(",")

        closed = yield from cursor.take("}")
        if delivered or not closed:
            return delivered or self._cut_envelope(name, delivered, marked)
        if not name or not (marked or early or name in self._turn.tools):
            return False
        sink.begin(name)
        sink.arguments("".join(early) or "{}")
        sink.end()
        return True

    def _cut_envelope(self, name: str | None, delivered: bool, marked: bool) -> bool:
        """A call that is cut off after its name is still a call, and stays open."""
        if not self._cursor.cut_short or not name or not (marked or name in self._turn.tools):
            return False
        if not delivered:
            self._sink.begin(name)
        return True

    def _end(self, whole: bool) -> None:
        if whole or not self._cursor.cut_short:
            self._sink.end()


def read_reasoning(
    cursor: TextCursor, events: TurnSink, dialect: Dialect, turn: TurnState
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
    cursor: TextCursor, events: TurnSink, ends: tuple[str, ...]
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
    def __init__(self, events: TurnSink, tools: Collection[str]) -> None:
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
