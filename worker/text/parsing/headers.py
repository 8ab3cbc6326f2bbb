"""Reads a turn that is a series of messages with fixed headers, as in Muse and Inkling."""

from __future__ import annotations

from tailrace.worker.text.dialects.syntax import Dialect, HeaderSyntax
from tailrace.worker.text.dialects.turn import TurnState
from tailrace.worker.text.parsing.calls import AnswerReader
from tailrace.worker.text.parsing.cursor import Steps, TextCursor
from tailrace.worker.text.parsing.reasoning import read_reasoning_message
from tailrace.worker.text.parsing.sink import EventSink


class HeaderReader:
    """A message whose header cannot be read is delivered as text, header and all."""

    def __init__(
        self,
        cursor: TextCursor,
        events: EventSink,
        dialect: Dialect,
        headers: HeaderSyntax,
        turn: TurnState,
    ) -> None:
        self._cursor = cursor
        self._events = events
        self._headers = headers
        self._turn = turn
        self._calls = AnswerReader(cursor, events, dialect.calls, turn)
        self._thought = dialect.thinking.opener.lstrip()
        self._texts = headers.answer.lstrip(), headers.commentary.lstrip()
        self._breaks = dialect.thinking.closer, dialect.thinking.gap
        self._opener = dialect.calls.opener.strip()

    def read(self) -> Steps[None]:
        cursor = self._cursor
        if self._turn.stage == "reasoning":
            yield from self._reasoning()
        elif self._turn.stage == "answering":
            yield from self._answer()
        while (yield from cursor.peek()):
            yield from cursor.space()
            fixed = *self._breaks, self._thought, *self._texts
            if not (seen := (yield from cursor.take(*fixed))):
                cursor.take_stump(*fixed)
            if not seen and not cursor.exhausted:
                yield from self._call()
                continue
            self._events.markup(cursor.claim())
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
            self._events.fault("a message's header cannot be read")
        self._events.text(cursor.claim())
        yield from self._answer()

    def _reasoning(self) -> Steps[None]:
        return read_reasoning_message(self._cursor, self._events, self._breaks)

    def _answer(self) -> Steps[None]:
        cursor = self._cursor
        breaks = (
            () if self._turn.verbatim else self._breaks
        )  # A constraint allows no more messages.
        yield from cursor.scan(breaks, lambda _: self._events.text(cursor.claim()))
