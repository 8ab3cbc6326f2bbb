"""A place in text that arrives in pieces.

From a file's bytes to UTF-8 with plain newlines, and what to say of a file that is no batch.

One line of batch input, and one of output.

Finding where each request starts and ends.

Brackets end a sound object. Those of a broken one cannot be trusted, so its layout ends it.

The reader of batch files.

Batch files as people save them, and single lines of batch input and output.
"""

from __future__ import annotations

import codecs
import re
import secrets
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from tailrace.protocol.errors import RequestError
from tailrace.protocol.json_text import replace_lone_surrogates

T = TypeVar("T")
Waits = Generator[None, None, T]
"""Yields whenever it needs more text, so no result depends on where a piece ended."""

_SPACE = re.compile(rb"[ \t\n]*")


class _TextCursor:
    def __init__(self, limit: int) -> None:
        self.ended = False
        self.line = 1
        self.indent = 0  # Of the current line.
        self.kept = bytearray()  # What was passed since `mark`, up to the limit.
        self.size = 0  # How much was passed since `mark`.
        self._limit = limit
        self._text = b""
        self._at = 0
        self._is_new = True

    def extend(self, text: bytes) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> None:
        self.kept.clear()
        self.size = 0

    def advance(self, count: int = 1) -> None:
        if self.size < self._limit:
            self.kept += self._text[self._at : self._at + min(count, self._limit - self.size)]
        self.size += count
        self._at += count

    def line_at_hand(self) -> bytes | None:
        """The rest of this line, if all of it has arrived."""
        end = self._text.find(b"\n", self._at)
        return self._text[self._at : end] if end >= 0 else None

    def peek(self, count: int = 1) -> Waits[bytes]:
        """Gives fewer bytes only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def skip(self, run: re.Pattern[bytes]) -> Waits[bytes]:
        """Pass a run that holds no newline, and give the byte that follows it."""
        while True:
            self.advance(len(self._match(run)))
            if self._at < len(self._text) or self.ended:
                return self._text[self._at : self._at + 1]
            yield

    def skip_space(self) -> Waits[bytes]:
        """Pass blanks and newlines, and give the byte that follows them."""
        in_margin, self._is_new = self._is_new, False
        while True:
            space = self._match(_SPACE)
            self.advance(len(space))
            if newlines := space.count(b"\n"):
                self.line, self.indent, in_margin = self.line + newlines, 0, True
            if in_margin:
                self.indent += len(space) - space.rfind(b"\n") - 1
            if self._at < len(self._text) or self.ended:
                return self._text[self._at : self._at + 1]
            yield

    def _match(self, run: re.Pattern[bytes]) -> bytes:
        found = run.match(self._text, self._at)
        return found[0] if found else b""


_SNIFFED = 16
_BINARY = {
    rb"\x1f\x8b": "a gzip archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
    rb"BZh[1-9]": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb"PK[\x03\x05\x07]": "a zip archive, or an Excel or Word file",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word file",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF-": "a PDF",
    rb"\{\\rtf": "rich text (RTF)",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
}
# With no BOM, the zero bytes of the first characters give the encoding away.
_WIDE = {
    rb"\xff\xfe\0\0|([^\0]\0\0\0){2}": "utf-32-le",
    rb"\0\0\xfe\xff|(\0\0\0[^\0]){2}": "utf-32-be",
    rb"\xff\xfe|([^\0]\0){2}": "utf-16-le",
    rb"\xfe\xff|(\0[^\0]){2}": "utf-16-be",
}

# A lone surrogate is not valid in UTF-8 either, so the line that holds the fault is refused.
_KEEP_FAULT = "tailrace-keep-fault"
codecs.register_error(_KEEP_FAULT, lambda error: ("\ud800", getattr(error, "end", 0)))


class _TextDecoder:
    def __init__(self) -> None:
        self._head: bytes | None = b""  # `None` once the encoding is known.
        self._wide: codecs.IncrementalDecoder | None = None
        self._after_return = False

    def decode(self, chunk: bytes, *, final: bool = False) -> bytes:
        if self._head is not None:
            self._head += chunk
            if len(self._head) < _SNIFFED and not final:
                return b""
            chunk, self._head = self._head, None
            if kind := _look_up(_BINARY, chunk):
                raise wrong_format(f"looks like {kind}")
            if encoding := _look_up(_WIDE, chunk):
                self._wide = codecs.getincrementaldecoder(encoding)(_KEEP_FAULT)
        if self._wide:
            chunk = self._wide.decode(chunk, final).encode(errors="surrogatepass")
        if not chunk:
            return b""
        text = chunk.removeprefix(b"\n") if self._after_return else chunk
        self._after_return = chunk.endswith(b"\r")
        return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def describe(lines: list[bytes]) -> str:
    """What a file is, given its first lines, none of which opens a JSON object."""
    if not lines:
        return "is empty"
    if any(re.search(rb"[\0-\x08]", line) for line in lines):
        return "looks like binary data"
    if lines[0].startswith(b"<"):
        return "looks like HTML or XML"
    if all(line.startswith((b"[", b'"{')) for line in lines):
        return "looks like JSON, but not like a list of objects"
    for separator in (b"\t", b",", b";"):
        if 2 * sum(separator in line for line in lines) > len(lines):
            return "looks like a table (CSV or TSV)"
    return "looks like plain text"


def wrong_format(finding: str) -> RequestError:
    return RequestError(
        f"The file {finding}; a batch needs JSON Lines, with one request on each line",
        code="invalid_file_format",
    )


def _look_up(table: dict[bytes, str], head: bytes) -> str | None:
    return next((name for start, name in table.items() if re.match(start, head)), None)


_ID_IN_BROKEN_LINE = re.compile(
    rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,512}"|-?\d[\d.eE+-]*(?=[\s,}]))'
)
EXCERPT = 1024  # Bytes that are kept of a broken line.


class InputLine(NamedTuple):
    number: int  # Where it starts in the file, from 1. An array on one line gives many the same.
    data: bytes  # One JSON object, as UTF-8 on one line. Of a broken line, only its first bytes.
    error: str | None = None  # Why it is broken, to follow "Line 7: ".


class _Identified(msgspec.Struct):
    custom_id: msgspec.Raw = msgspec.Raw(b"null")


_decode = msgspec.json.Decoder(_Identified).decode


def fault(data: bytes) -> str | None:
    """Why these bytes are not one JSON object, if they are not."""
    try:
        data.decode()
        _decode(data)
    except UnicodeDecodeError as error:
        return f"not valid Unicode at byte {error.start}; save the file as UTF-8"
    except msgspec.ValidationError:
        return "not a JSON object"
    except msgspec.DecodeError as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        return f"not valid JSON: {'it ends too soon' if 'truncated' in cause else cause}"
    except RecursionError:
        return "nested too deeply"
    return None


def custom_id(data: bytes) -> str | None:
    """A line's id as text, and a number as it was written. A broken line may still show its id."""
    try:
        written = bytes(_decode(data).custom_id)
    except (ValueError, RecursionError):
        found = _ID_IN_BROKEN_LINE.search(data, 0, EXCERPT)
        written = found[1] if found else b"null"
    if written[0] in b"-0123456789":
        return written.decode()
    try:
        return msgspec.json.decode(written, type=str)
    except ValueError:
        return None


def error_line(custom_id: str | None, code: str, message: str) -> bytes:
    """The result of a line that never ran. It has no newline."""
    return msgspec.json.encode(
        {
            "id": f"batch_req_{secrets.token_hex(16)}",
            "custom_id": custom_id,
            "response": None,
            "error": {"code": code, "message": message},
        }
    )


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


MAX_LINE = 64 * 2**20
_PIECE = 2**16  # Bounds what one match of a pattern can cost.
_PREAMBLE = 100  # Lines with no object, after which a file is taken for another format.


class BatchFileReader:
    """Gives the same lines however the file is cut into chunks, and holds one line at most.

    A file in another format raises `RequestError`, once and before it has given any line.
    """

    def __init__(self, max_line: int = MAX_LINE) -> None:
        self._decoder = _TextDecoder()
        self._cursor = _TextCursor(max_line)
        self._splitting = Splitter(self._cursor, max_line, self._found).run()
        self._lines: list[InputLine] = []
        self._is_batch = False

    def feed(self, chunk: bytes) -> list[InputLine]:
        for start in range(0, len(chunk), _PIECE):
            self._read(chunk[start : start + _PIECE], final=False)
        return self._hand_over()

    def close(self) -> list[InputLine]:
        self._read(b"", final=True)
        return self._hand_over()

    def _read(self, piece: bytes, *, final: bool) -> None:
        if self._cursor.ended:
            return
        try:
            self._cursor.extend(self._decoder.decode(piece, final=final))
            self._cursor.ended = final
            next(self._splitting, None)
            if final and not self._is_batch:
                raise self._refusal()
        except RequestError:
            self._cursor.ended = True
            raise

    def _found(self, line: InputLine) -> None:
        self._lines.append(line)
        self._is_batch = self._is_batch or line.data.startswith(b"{")
        if not self._is_batch and len(self._lines) > _PREAMBLE:
            raise self._refusal()

    def _refusal(self) -> RequestError:
        return wrong_format(describe([line.data for line in self._lines]))

    def _hand_over(self) -> list[InputLine]:
        if not self._is_batch:
            return []
        lines, self._lines = self._lines, []
        return lines


__all__ = ["BatchFileReader", "InputLine", "custom_id", "error_line"]
