"""The parser: one turn, in any dialect."""

from __future__ import annotations

import re

from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.dialects.turn import TurnState
from tailrace.worker.text.parsing.calls import AnswerReader
from tailrace.worker.text.parsing.channels import ChannelReader
from tailrace.worker.text.parsing.cursor import Steps, TextCursor
from tailrace.worker.text.parsing.headers import HeaderReader
from tailrace.worker.text.parsing.reasoning import read_reasoning
from tailrace.worker.text.parsing.sink import EventSink

_NEWLINES = re.compile("\n*")


def read_turn(
    cursor: TextCursor, events: EventSink, dialect: Dialect, turn: TurnState
) -> Steps[None]:
    if dialect.channels:
        yield from ChannelReader(cursor, events, dialect.channels, turn).read()
        return
    if dialect.headers:
        yield from HeaderReader(cursor, events, dialect, dialect.headers, turn).read()
        return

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
        events.markup(cursor.claim())
        yield from read_reasoning(cursor, events, dialect, turn)
        events.in_reasoning = False

    if opened or (turn.stage == "reasoned" and not turn.midway):
        if not turn.verbatim:
            yield from cursor.span(_NEWLINES)
        elif opened:  # The grammar put exactly this here, and any more is the answer's own.
            yield from cursor.take(thinking.gap)
        events.markup(cursor.claim())
        cursor.at_line_start = True
    events.text(cursor.claim())
    yield from AnswerReader(cursor, events, dialect.calls, turn).read()
