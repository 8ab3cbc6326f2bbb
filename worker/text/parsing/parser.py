"""Parses a turn that is optional reasoning and then an answer: text, with tool calls in it."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from tailrace.worker.text.dialects.dialect import (
    BraceSyntax,
    CallSyntax,
    Dialect,
    NamedCallSyntax,
    PairSyntax,
    TurnState,
)
from tailrace.worker.text.parsing.arguments import (
    KeywordReader,
    PairReader,
    copy_arguments,
    copy_braces,
    copy_value,
    is_object,
    read_string,
)
from tailrace.worker.text.parsing.cursor import Cursor, Sink, Steps, TurnSink

_NAME = re.compile('[^\\s<>"{}\\[\\]\ud800-\udfff]*')
_CALLED_NAME = re.compile('[^\\s<>"(){}\\[\\]\ud800-\udfff]*')  # A parenthesis ends it.
_SEPARATORS = re.compile(r"[ \t\r\n;]*")
_CALL_NUMBER = re.compile(r":[0-9]+\Z")
_NEWLINES = re.compile("\n*")
_IGNORED_KEYS = ("id", "type")


def read_plain_turn(
    cursor: Cursor, events: TurnSink, dialect: Dialect, turn: TurnState
) -> Steps[None]:
    """Reads any reasoning, and then the answer."""
    thinking = dialect.thinking
    opened = turn.stage == "reasoning"
    if turn.stage == "fresh" and (dialect.reasons or not turn.verbatim):
        if not turn.verbatim:
            yield from cursor.space()
        opened = bool((yield from cursor.take(thinking.opener, thinking.lead + thinking.opener)))

    if opened:
        events.in_reasoning = True
        if not turn.midway:
            if turn.stage == "reasoning":  # Models repeat what the prompt has opened.
                yield from cursor.take(thinking.opener)
            yield from cursor.span(_NEWLINES)
        events.markup(cursor.drain())
        yield from _read_reasoning(cursor, events, dialect, turn)
        events.in_reasoning = False

    if opened or (turn.stage == "reasoned" and not turn.midway):
        if not turn.verbatim:
            yield from cursor.span(_NEWLINES)
        elif opened:  # The grammar put exactly this here, and any more is the answer's own.
            yield from cursor.take(thinking.gap)
        events.markup(cursor.drain())
        cursor.at_line_start = True
    events.text(cursor.drain())
    yield from AnswerReader(cursor, events, dialect.calls, turn).read()


class AnswerReader:
    """Reads an answer: text, with tool calls in it.

    Markup is held back until it names a call. If it never does, it is delivered as text.
    """

    def __init__(self, cursor: Cursor, sink: Sink, syntax: CallSyntax, turn: TurnState) -> None:
        self._cursor = cursor
        self._sink = sink
        self._syntax = syntax
        self._turn = turn
        self._opener = syntax.opener.strip()
        self._closer = syntax.closer.strip()
        self._argument_keys = "arguments", "parameters", syntax.arguments_key
        self._name = name = _CALLED_NAME if syntax.has_keywords else _NAME
        self._odd_names = sorted((x for x in turn.tools if not name.fullmatch(x)), reverse=True)

    def read(self, *, at_start: bool = True) -> Steps[None]:
        cursor, turn, named = self._cursor, self._turn, self._syntax.named
        if not turn.tools or (turn.verbatim and not (yield from cursor.sees(self._opener))):
            yield from cursor.drain_until((), self._sink.text)
            return
        if self._syntax.unmarked and at_start:
            yield from self._unmarked()
        alone = named.before if named and named.stands_alone else ""
        markers = self._opener, alone, *map(chr, cursor.spellings)
        while marker := (yield from cursor.drain_until(markers, self._sink.text)):
            if marker == self._opener:
                cursor.skip(marker)
                yield from self.block()
            elif named and marker == alone and cursor.at_line_start:
                yield from self._alone(named)
            else:
                cursor.skip(marker)
                self._as_text()
                if marker != alone:
                    self._sink.report_malformed("a marker is out of place")

    def _as_text(self) -> None:
        self._sink.text(self._cursor.drain())

    def _as_markup(self) -> None:
        self._sink.markup(self._cursor.drain())

    def _as_malformed(self) -> None:
        self._as_text()
        self._sink.report_malformed("a call cannot be read")

    def _unmarked(self) -> Steps[None]:
        cursor = self._cursor
        yield from cursor.space()
        while (yield from cursor.sees("{")) and (yield from self._envelope(marked=False)):
            self._as_markup()
            separator = (yield from cursor.span(_SEPARATORS)).strip()
            if not separator and not (yield from cursor.sees("{")):
                break
        self._as_text()

    def _alone(self, named: NamedCallSyntax) -> Steps[None]:
        if (yield from self._named(named, marked=False)):
            self._as_markup()
            yield from self._cursor.space()
            if (yield from self._cursor.take(self._closer)):
                self._as_markup()
        self._as_text()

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
                return self._as_malformed()
            found = True
            self._as_markup()
            if not listed and not self._closer:
                return None
            yield from cursor.space()
            yield from cursor.take(",")

        if listed and (yield from cursor.take("]")):
            found = True  # An empty list says that no tool is needed.
            self._as_markup()
            if not self._closer:
                return None
            yield from cursor.space()
        if not found:
            return self._as_malformed()
        closed = yield from cursor.take(self._closer)
        if not closed:
            cursor.take_partial(self._closer, named.before if named else "")
        if closed or cursor.exhausted or (yield from cursor.sees(self._opener)):
            return self._as_markup()
        return self._as_malformed()

    def name(self) -> Steps[str]:
        cursor = self._cursor
        return (yield from cursor.take(*self._odd_names)) or (yield from cursor.span(self._name))

    def _may_be_named(self, named: NamedCallSyntax, listed: bool, found: bool) -> Steps[bool]:
        """Whether to read what comes next in a block as a call by name."""
        cursor = self._cursor
        if self._syntax.has_keywords:  # Nothing but its name begins one.
            odd = yield from cursor.sees(*self._odd_names)
            first = yield from cursor.peek()
            return bool(odd or (first and self._name.fullmatch(first)))
        return not listed and (not found or bool((yield from cursor.sees(named.before))))

    def _named(self, named: NamedCallSyntax, *, marked: bool) -> Steps[bool]:
        cursor = self._cursor
        if named.before and not (yield from cursor.take(named.before)):
            return False
        name = yield from self._name_in_id(named) if named.namespace else self.name()
        if (yield from cursor.take(named.id_marker)):
            yield from cursor.span(_NAME)
        if not name or not (marked or name in self._turn.tools):
            return False
        yield from cursor.space()
        after = named.after.strip()
        syntax = named.arguments
        starts = ("{", syntax.key, self._closer) if isinstance(syntax, PairSyntax) else ("{",)
        if not (yield from cursor.take(after) if after else cursor.sees(*starts)):
            return False

        self._sink.begin(name)
        end = named.end.strip()
        whole = yield from self._arguments(named, name, (end, self._closer))
        self._end(whole)
        if end:
            yield from cursor.space()
            if not (yield from cursor.take(end)):
                cursor.take_partial(end)
        return True

    def _name_in_id(self, named: NamedCallSyntax) -> Steps[str]:
        cursor = self._cursor
        yield from cursor.space()
        yield from cursor.take(named.namespace)
        name = yield from self.name()
        return _CALL_NUMBER.sub("", name + (yield from cursor.span(_NAME)))

    def _arguments(self, named: NamedCallSyntax, name: str, stops: tuple[str, ...]) -> Steps[bool]:
        cursor, emit = self._cursor, self._sink.arguments
        if isinstance(syntax := named.arguments, BraceSyntax):
            return (yield from copy_braces(cursor, emit, syntax.quote, stops))
        yield from cursor.space()
        if self._syntax.has_keywords and not (yield from cursor.sees("{")):
            if (yield from KeywordReader(cursor, emit, self._syntax.between, self._closer).read()):
                return True
            return bool((yield from cursor.scan((self._closer,), emit, partials=False)))
        if not isinstance(syntax, PairSyntax) or (yield from cursor.sees("{")):
            return (yield from copy_arguments(cursor, emit, (*stops, self._opener)))
        tool = self._turn.tools.get(name)
        enforced = tool is not None and self._turn.enforces(tool)
        reader = PairReader(cursor, self._sink, syntax, stops)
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
            elif key in self._argument_keys and not delivered and not early:
                if name is None:
                    yield from copy_arguments(cursor, early.append, stops)
                else:
                    sink.begin(name)
                    self._end((yield from copy_arguments(cursor, sink.arguments, stops)))
                    self._as_markup()
                    delivered = True
            elif key in _IGNORED_KEYS:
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


def _read_reasoning(
    cursor: Cursor, events: TurnSink, dialect: Dialect, turn: TurnState
) -> Steps[None]:
    """Reads from after the opener to after the closer."""
    sink = _ReasoningSink(events, turn.tools)
    inner = Cursor(cursor.spellings)
    reader = AnswerReader(inner, sink, dialect.calls, replace(turn, verbatim=False))
    steps = reader.read(at_start=False)

    def forward(_: str) -> None:
        inner.feed(cursor.drain_symbols())
        next(steps, None)

    closer = yield from cursor.scan((dialect.thinking.closer.strip(),), forward)
    inner.end(cut_off=False)
    next(steps, None)
    sink.release(as_calls=not closer and not cursor.cut_short, closed=bool(closer))
    cursor.skip(closer)
    events.markup(cursor.drain())


@dataclass
class _HeldText:
    name: str | None = None  # Of the tool, if it is a call.
    source: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)


class _ReasoningSink:
    """Takes reasoning, which may turn out to hold the turn's calls.

    Some models call a tool without closing their reasoning. Whether they have shows only at the
    end, so from a call to a declared tool onwards, reasoning is held back.
    """

    def __init__(self, events: TurnSink, tools: Collection[str]) -> None:
        self._events = events
        self._tools = tools
        self._held: list[_HeldText] = []
        self._newlines = 0  # They are only framing if the reasoning ends after them.

    def text(self, text: str) -> None:
        if not self._held:
            self._emit(text)
        elif text:
            self._held.append(_HeldText(source=[text]))

    def markup(self, text: str) -> None:
        if self._held:
            self._held[-1].source.append(text)
        else:
            self._emit(text)

    def begin(self, name: str) -> None:
        if self._held or name in self._tools:
            self._held.append(_HeldText(name))

    def arguments(self, text: str) -> None:
        if self._held:
            self._held[-1].arguments.append(text)

    def end(self) -> None:
        if len(self._held) == 1 and not self._is_call(self._held[0]):
            self._emit("".join(self._held.pop().source))

    def report_malformed(self, cause: str) -> None:
        """Does nothing: reasoning is free to mention markup."""

    def release(self, *, as_calls: bool, closed: bool) -> None:
        calls = []
        for held in self._held:
            if as_calls and held.name and self._is_call(held):
                calls.append((held.name, "".join(held.arguments)))
                self._events.markup("".join(held.source))
            else:
                self._emit("".join(held.source))
        if closed or calls:
            self._events.markup("\n" * self._newlines)
        else:
            self._events.reasoning("\n" * self._newlines)
        for name, arguments in calls:
            self._events.begin(name)
            self._events.arguments(arguments)
            self._events.end()

    def _is_call(self, held: _HeldText) -> bool:
        return held.name in self._tools and is_object("".join(held.arguments))

    def _emit(self, text: str) -> None:
        if words := text.rstrip("\n"):
            self._events.reasoning("\n" * self._newlines + words)
            self._newlines = 0
        self._newlines += len(text) - len(words)
