"""Parses a turn that is a series of messages, each with a header."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod

from tailrace.worker.text.dialects.dialect import ChannelSyntax, Dialect, TurnState
from tailrace.worker.text.parsing.arguments import copy_arguments
from tailrace.worker.text.parsing.cursor import Cursor, Steps, TurnSink
from tailrace.worker.text.parsing.parser import AnswerReader

_WORD = re.compile("[^ \t\r\n<{\ud800-\udfff]*")
_PLAIN_WORDS = ("assistant", "analysis", "commentary", "final", "json", "code")
_MAX_WORDS = 8


class _MessageSeriesReader(ABC):
    _breaks: tuple[str, ...]  # The markers that end a message.
    _verbatim_breaks: tuple[str, ...] = ()  # Those that also end an answer under a constraint.

    def __init__(self, cursor: Cursor, events: TurnSink, turn: TurnState) -> None:
        self._cursor = cursor
        self._events = events
        self._turn = turn

    def read(self) -> Steps[None]:
        if self._turn.stage == "reasoning":
            yield from self._reasoning()
        elif self._turn.stage == "answering":
            yield from self._answer()
        while (yield from self._cursor.peek()):
            yield from self._message()

    @abstractmethod
    def _message(self) -> Steps[None]: ...

    def _reasoning(self) -> Steps[None]:
        self._events.in_reasoning = True
        yield from self._cursor.drain_until(self._breaks, self._events.reasoning)
        self._events.in_reasoning = False

    def _answer(self) -> Steps[None]:
        breaks = self._verbatim_breaks if self._turn.verbatim else self._breaks
        yield from self._cursor.drain_until(breaks, self._events.text)


class ChannelReader(_MessageSeriesReader):
    """Reads messages in a `ChannelSyntax`, as in Harmony.

    Models often garble a header, so its words count in any order, and markers may be missing.
    """

    def __init__(
        self, cursor: Cursor, events: TurnSink, channels: ChannelSyntax, turn: TurnState
    ) -> None:
        super().__init__(cursor, events, turn)
        self._channels = channels
        self._ends = channels.end, channels.call, channels.finish
        self._breaks = *self._ends, channels.start, channels.channel
        # Only a special token can be told from text that a constraint allowed.
        self._verbatim_breaks = tuple(marker for marker in self._breaks if len(marker) == 1)

    def _message(self) -> Steps[None]:
        cursor, events = self._cursor, self._events
        if (yield from cursor.take(*self._ends)):
            events.markup(cursor.drain())
            return
        words = yield from self._header()
        begun = yield from cursor.take(self._channels.message)
        recipients = [x[3:] for x in words if x.startswith("to=") and x != "to=assistant"]
        name = recipients[0].removeprefix("functions.") if recipients else ""
        if name and self._turn.tools and (begun or (yield from cursor.sees("{"))):
            yield from self._call(name)
        elif begun and not name:
            events.markup(cursor.drain())
            is_thought = "final" not in words and any(x.startswith("analysis") for x in words)
            yield from self._reasoning() if is_thought else self._answer()
        elif cursor.exhausted and _says_nothing(words, cut_short=cursor.cut_short):
            events.markup(cursor.drain())
        else:
            if not begun:
                events.report_malformed("a message's header cannot be read")
            if "analysis" in words and not name:
                events.reasoning(cursor.drain())
                yield from self._reasoning()
            else:
                events.text(cursor.drain())
                yield from self._answer()

    def _header(self) -> Steps[list[str]]:
        cursor, channels = self._cursor, self._channels
        markers = channels.start, channels.channel, channels.constrain
        words: list[str] = []
        while len(words) < _MAX_WORDS:
            yield from cursor.space()
            if (yield from cursor.take(*markers)):
                continue
            if (yield from cursor.sees(channels.message, *self._ends)):
                break
            cursor.take_partial(*markers, channels.message)
            if not (word := (yield from cursor.span(_WORD))):
                break
            words.append(word)
        return words

    def _call(self, name: str) -> Steps[None]:
        cursor, events = self._cursor, self._events
        events.begin(name)
        whole = yield from copy_arguments(cursor, events.arguments, self._breaks)
        if whole or not cursor.cut_short:
            events.end()
        yield from cursor.space()
        events.markup(cursor.drain())
        if not (yield from cursor.sees(*self._breaks)) and not cursor.exhausted:
            events.report_malformed("text follows a call's arguments")
            yield from self._answer()


def _says_nothing(words: list[str], *, cut_short: bool) -> bool:
    """Whether a header that has no message is mere framing."""
    if cut_short:
        return all(any(plain.startswith(word) for plain in _PLAIN_WORDS) for word in words)
    return words in ([], ["assistant"])


class HeaderReader(_MessageSeriesReader):
    """Reads messages in a `HeaderSyntax`, as in Muse and Inkling.

    A message whose header cannot be read is delivered as text, header and all.
    """

    def __init__(self, cursor: Cursor, events: TurnSink, dialect: Dialect, turn: TurnState) -> None:
        super().__init__(cursor, events, turn)
        assert dialect.headers
        self._headers = headers = dialect.headers
        self._calls = AnswerReader(cursor, events, dialect.calls, turn)
        self._thought = dialect.thinking.opener.lstrip()
        self._texts = headers.answer.lstrip(), headers.commentary.lstrip()
        self._breaks = dialect.thinking.closer, dialect.thinking.gap
        self._opener = dialect.calls.opener.strip()

    def _message(self) -> Steps[None]:
        cursor = self._cursor
        yield from cursor.space()
        fixed = *self._breaks, self._thought, *self._texts
        if not (seen := (yield from cursor.take(*fixed))):
            cursor.take_partial(*fixed)
        if not seen and not cursor.exhausted:
            yield from self._call()
            return
        self._events.markup(cursor.drain())
        if seen == self._thought:
            yield from self._reasoning()
        elif seen in self._texts:
            yield from self._answer()

    def _call(self) -> Steps[None]:
        cursor, headers = self._cursor, self._headers
        if self._turn.tools:
            yield from cursor.take(headers.before_name.lstrip())
            yield from self._calls.name()
            yield from cursor.take(headers.after_name)
            yield from cursor.space()
            if (yield from cursor.take(self._opener)):
                yield from self._calls.block()
                return
            self._events.report_malformed("a message's header cannot be read")
        self._events.text(cursor.drain())
        yield from self._answer()
