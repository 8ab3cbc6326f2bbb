"""Finding where each request starts and ends.

Brackets end a sound object. Those of a broken one cannot be trusted, so its layout ends it.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tailrace.protocol.batchfile.cursor import Waits, _TextCursor
from tailrace.protocol.batchfile.lines import EXCERPT, InputLine, custom_id, fault
from tailrace.protocol.json_text import replace_lone_surrogates

_BLANKS = re.compile(rb"[ \t]*")
_PADDING = re.compile(rb"[\0\x1a]*")  # What a crash or an old editor leaves at a file's end.
_REST_OF_LINE = re.compile(rb"[^\n]*")
_UP_TO_OBJECT = re.compile(rb"[^{\n]*")
_IN_STRING = re.compile(rb'[^"\\\n]*(?:\\.[^"\\\n]*)*')
_UP_TO_BRACKET = re.compile(rb'(?:[^"{}\[\]\n]+|"' + _IN_STRING.pattern + rb'")*')
_MOST_WRAPPED = 100_000  # Lines. If their object is broken, all are reported at once.
_AFTER_OBJECT = (b"", b"\n", b"{", b"\0", b"\x1a", codecs.BOM_UTF8[:1])


@dataclass
class _Layout:
    line: int
    indent: int
    is_block: bool  # Its opening brace ends a line, as a pretty-printer's does.
    is_indented: bool | None = None  # Known from its second line.


class Splitter:
    def __init__(self, cursor: _TextCursor, limit: int, found: Callable[[InputLine], None]) -> None:
        self._cursor = cursor
        self._limit = limit
        self._found = found
        self._in_array = False

    def run(self) -> Waits[None]:
        cursor = self._cursor
        while head := (yield from cursor.skip_space()):
            cursor.mark()
            if head == b"{":
                if not self._take_plain_line():
                    yield from self._take_object()
            elif not (yield from self._skip_punctuation(head)):
                yield from cursor.skip(_UP_TO_OBJECT if self._in_array else _REST_OF_LINE)
                self._found(self._judge(cursor.line, bytes(cursor.kept), cursor.size))

    def _take_plain_line(self) -> bool:
        """A shortcut for the usual line, to the result that `_take_object` would give."""
        data = None if self._in_array else self._cursor.line_at_hand()
        if data is None or len(data) > self._limit or fault(data):
            return False
        self._cursor.advance(len(data))
        self._found(InputLine(self._cursor.line, data.rstrip()))
        return True

    def _skip_punctuation(self, head: bytes) -> Waits[bool]:
        cursor = self._cursor
        if head == b"[":
            cursor.advance()
            if (yield from cursor.skip(_BLANKS)) not in (b"{", b"]", b"\n"):
                return False
            self._in_array = True
        elif self._in_array and head in b",]":
            cursor.advance()
            self._in_array = head == b","
        elif (yield from cursor.peek(3)) == codecs.BOM_UTF8:
            cursor.advance(3)
        else:
            yield from cursor.skip(_PADDING)
        return cursor.size > 0

    def _take_object(self) -> Waits[None]:
        cursor = self._cursor
        cursor.advance()
        layout = _Layout(cursor.line, cursor.indent, (yield from cursor.skip(_BLANKS)) == b"\n")
        if (yield from self._skip_members(layout)):
            size = cursor.size
            ends_well = yield from self._skip_separator()
            line = self._judge(layout.line, bytes(cursor.kept[:size]), size)
            if ends_well and not line.error:
                self._found(line)
                return
            if not (ends_well and self._in_array):
                yield from cursor.skip(_REST_OF_LINE)
            if layout.is_block:
                yield from self._skip_block(layout)
            if ends_well and (layout.is_block or cursor.line == layout.line):
                self._found(line)
                return
        self._report_broken(layout)

    def _skip_members(self, layout: _Layout) -> Waits[bool]:
        """Whether the object's brackets closed."""
        cursor, depth = self._cursor, 1
        while depth:
            head = yield from cursor.skip(_UP_TO_BRACKET)
            if head == b'"':
                yield from self._skip_string()
            elif head in (b"", b"\n"):
                if not (yield from self._goes_on(layout)):
                    return False
            else:
                depth += 1 if head in b"{[" else -1
                cursor.advance()
        return True

    def _skip_string(self) -> Waits[None]:
        cursor = self._cursor
        cursor.advance()
        while (head := (yield from cursor.skip(_IN_STRING))) == b"\\":
            cursor.advance(len((yield from cursor.peek(2)).removesuffix(b"\n")))
        if head == b'"':
            cursor.advance()

    def _goes_on(self, layout: _Layout) -> Waits[bool]:
        """At the end of a line, whether the next belongs to the object that is still open."""
        cursor = self._cursor
        lacks_value = cursor.kept[-80:].rstrip().endswith((b"[", b",", b":"))
        head = yield from cursor.skip_space()
        is_deeper = cursor.indent > layout.indent
        if layout.is_indented is None:
            layout.is_indented = is_deeper and head != b"{"
        is_endless = cursor.size > self._limit or cursor.line - layout.line > _MOST_WRAPPED
        if not head or (is_endless and not layout.is_block):
            return False
        if layout.is_block and layout.is_indented:
            # Some printers open an array's next object on the line that closes this one.
            if self._in_array and not is_deeper and (yield from cursor.peek(4)) == b"}, {":
                cursor.advance()
                return False
            return is_deeper or head in b'"}],'
        if head == b"{":
            return lacks_value and (is_deeper or layout.is_block or not self._in_array)
        return lacks_value or is_deeper or head in b'"}],'

    def _skip_separator(self) -> Waits[bool]:
        """Whether what follows an object's last brace may follow an object."""
        head = yield from self._cursor.skip(_BLANKS)
        has_comma = head == b","
        if has_comma:
            self._cursor.advance()
            head = yield from self._cursor.skip(_BLANKS)
        return head in _AFTER_OBJECT or (self._in_array and (has_comma or head == b"]"))

    def _skip_block(self, layout: _Layout) -> Waits[None]:
        """Pass what is left of a block whose brackets closed too soon."""
        cursor = self._cursor
        while (head := (yield from cursor.skip_space())) and cursor.indent > layout.indent:
            yield from cursor.skip(_REST_OF_LINE)
        if head == b"}":
            cursor.advance()

    def _report_broken(self, layout: _Layout) -> None:
        kept, size = bytes(self._cursor.kept), self._cursor.size
        if layout.is_block or size > self._limit:
            self._found(self._judge(layout.line, kept, size))
            return
        # A line that was cut short has taken in those after it, which may be requests themselves.
        for number, text in enumerate(kept.split(b"\n"), layout.line):
            data = text.strip().removeprefix(codecs.BOM_UTF8).removesuffix(b",")
            is_inner = len(text) - len(text.lstrip()) > layout.indent or data[:1] in b"}]"
            if number == layout.line or not is_inner or custom_id(data) is not None:
                self._found(self._judge(number, data, len(data)))

    def _judge(self, number: int, data: bytes, size: int) -> InputLine:
        data = replace_lone_surrogates(data)
        line = InputLine(number, data.rstrip())
        if size > self._limit:
            return _broken(line, f"longer than the limit of {self._limit:,} bytes")
        if cause := fault(line.data):
            return _broken(line, cause)
        return InputLine(number, msgspec.json.format(data, indent=-1)) if b"\n" in data else line


def _broken(line: InputLine, cause: str) -> InputLine:
    return InputLine(line.number, line.data[:EXCERPT], cause)
