"""Pieces of markup, and a parser that records all that it hands on."""

from tailrace.protocol.jobs import Constraint, ToolCall
from tailrace.worker.text.parsing.cursor import Cursor
from tailrace.worker.text.parsing.reader import EventSink, StopMatcher, read_turn
from tests.worker.text.dialects.support import gather

CALLS = [
    ToolCall("abcdefghi", "f", '{"s": " é\\"\\n", "n": 12, "o": {"k": [true, null]}}'),
    ToolCall("abcdefghi", "other", "{}"),
]
BITS = [*'{}[]",:\\<>\n f1é', '{"name": "f"', '"arguments": ', "null", "final", " to=functions.f"]
REQUESTS = [{}, {}, {}, {"tools": ()}, {"constraint": Constraint("regex", ".*", "regex")}]


class Audited(EventSink):
    """Records what the parser hands on."""

    seen = ""

    def text(self, text):
        self.seen += text
        super().text(text)

    def reasoning(self, text):
        self.seen += text
        super().reasoning(text)

    def markup(self, text):
        self.seen += text


def parse(symbols, turn, chunks, cut_off):
    cursor = Cursor(symbols.spellings)
    events = Audited("job", 0, turn.tools, StopMatcher((), include=False))
    steps = read_turn(cursor, events, symbols.dialect, turn)
    for chunk in chunks:
        cursor.feed(chunk)
        next(steps, None)
    cursor.end(cut_off=cut_off)
    assert next(steps, "finished") == "finished"
    events.close()
    return gather(events.drain(), events), events.seen
