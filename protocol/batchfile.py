"""Batch files as people save them, and single lines of batch input and output."""

from __future__ import annotations

import codecs
import io
import json
import re
import secrets
from collections.abc import Generator, Iterator
from typing import NamedTuple

import msgspec

from tailrace.protocol.errors import RequestError
from tailrace.protocol.json_text import replace_lone_surrogates

MAX_LINE = 64 * 2**20
_EXCERPT = 1024  # Bytes that are kept of a broken line.
_PREAMBLE = 100  # Lines with no request, after which a file is taken for another format.
_NOT_A_BATCH = (
    "The file holds no request that can be read; a batch file is uncompressed JSON Lines, "
    'with an object such as {"custom_id": "1", "url": "...", "body": {...}} on each line'
)

# Between objects may stand an array's punctuation, the padding that a crash or an old editor
# leaves, and the byte-order marks of files that were joined.
_NEXT_START = re.compile(rb"(?!\xef\xbb\xbf)[^ \t\n,\[\]\0\x1a\xbb\xbf]")
_AFTER_OBJECT = re.compile(rb"[ \t]*+,?[ \t]*+(?:[\n{\[\]\0\x1a]|\xef\xbb\xbf)")
# In an array, any value may follow a comma. A member's name there shows that a brace is missing.
_BEFORE_VALUE = re.compile(rb'[ \t]*+,[ \t]*+(?:[^"]|"(?:[^"\\\n]|\\.)*+"[ \t]*+[^:])')
_END_OF_LINE = re.compile(rb"\n")
# A broken item's brackets and quotes cannot be trusted, so it ends where another request starts.
_REQUEST_MEMBER = rb'"(?:custom_id|method|url|body)"'
_END_OF_ITEM = re.compile(rb"\n|, {0,4}(?=\{ ?%s)" % _REQUEST_MEMBER)
_LOOK_BACK = 8  # Bytes of the next request that can pass for more of one that was cut short.
_DEEPEST_INDENT = 100
_INDENTED_OBJECT = re.compile(rb"\{[ \t]*\n([ \t]{1,%d})" % _DEEPEST_INDENT)
_ID_IN_BROKEN_LINE = re.compile(
    rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,512}"|-?\d[\d.eE+-]*(?=[\s,}]))'
)

# A lone surrogate is not valid in UTF-8 either, so only the line that holds the fault is refused.
_KEEP_FAULT = "tailrace-keep-fault"
codecs.register_error(_KEEP_FAULT, lambda error: ("\ud800", getattr(error, "end", 0)))


class InputLine(NamedTuple):
    """One request of a batch file, or what stood in the place of one."""

    number: int  # Where it starts in the file, from 1. An array on one line gives many the same.
    data: bytes  # One JSON object, as UTF-8 on one line. Of a broken line, only its first bytes.
    error: str | None = None  # Why it is broken, to follow "Line 7: ".


class _Identified(msgspec.Struct):
    custom_id: msgspec.Raw = msgspec.Raw(b"null")


# It checks the syntax of all the rest, but builds nothing from it.
_decode = msgspec.json.Decoder(_Identified).decode


class BatchFileReader:
    """An incremental reader of JSON Lines, JSON arrays and objects over several lines.

    It gives the same lines however the file is cut into chunks, and its memory is bounded by the
    longest line. A file in another format raises `RequestError` before it has given any line.
    """

    def __init__(self, max_line: int = MAX_LINE) -> None:
        self._limit = max_line
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._pending = bytearray()  # As in the file until its encoding is known, and then UTF-8.
        self._wanted = 4  # How long `_pending` must be before another look at it.
        self._number = 1  # Of the line at which it starts.
        self._in_array = False
        self._skip_to: re.Pattern[bytes] | None = None  # The end of what was reported as broken.
        self._preamble: list[InputLine] | None = []  # `None` once a request has been seen.

    def feed(self, chunk: bytes, *, final: bool = False) -> Iterator[InputLine]:
        """Read all of the result before the next call."""
        if not self._decoder:
            self._pending += chunk
            if len(self._pending) < self._wanted and not final:
                return
            chunk, self._pending = bytes(self._pending), bytearray()
            decoder = codecs.getincrementaldecoder(json.detect_encoding(chunk))(_KEEP_FAULT)
            self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._pending += self._decoder.decode(chunk, final).encode(errors="surrogatepass")
        if len(self._pending) < self._wanted and not final:
            return
        for line in self._split(final):
            if self._preamble is None:
                yield line
            elif not line.error or re.match(rb'\{\s*"', line.data):
                yield from (*self._preamble, line)
                self._preamble = None
            elif len(self._preamble) < _PREAMBLE and not re.search(rb"[\0-\x08]", line.data):
                self._preamble.append(line)
            else:
                raise RequestError(_NOT_A_BATCH, code="invalid_file_format")
        if final and self._preamble is not None:
            raise RequestError(_NOT_A_BATCH, code="invalid_file_format")

    def close(self) -> Iterator[InputLine]:
        return self.feed(b"", final=True)

    def _split(self, final: bool) -> Iterator[InputLine]:
        """Take from `_pending` every line that no further text could change."""
        text = replace_lone_surrogates(bytes(self._pending)) + b"\n" * final
        at = 0
        while (at := self._next_start(text, at)) < len(text) and not self._skip_to:
            stop = min(len(text), at + self._limit + 1)
            end, is_closed = _scan(text, at, stop)
            if is_closed and self._may_follow_object(text, end, stop):
                yield self._check(text[at:end])
                at = self._advance(text, at, end)
            elif final or stop > at + self._limit or self._end_of_broken.search(text, end, stop):
                at = yield from self._report_broken(text, at, end, stop)
            else:
                break
        del self._pending[:at]
        self._wanted = min(2 * len(self._pending), self._limit)  # Doubling keeps the time linear.

    def _may_follow_object(self, text: bytes, at: int, stop: int) -> bool:
        is_item = self._in_array and _BEFORE_VALUE.match(text, at, stop)
        return bool(is_item or _AFTER_OBJECT.match(text, at, stop))

    @property
    def _end_of_broken(self) -> re.Pattern[bytes]:
        return _END_OF_ITEM if self._in_array else _END_OF_LINE

    def _next_start(self, text: bytes, at: int) -> int:
        if self._skip_to:
            if not (found := self._skip_to.search(text, at)):
                return self._advance(text, at, max(at, len(text) - 2 * _DEEPEST_INDENT))
            at, self._skip_to = self._advance(text, at, found.end()), None
        found = _NEXT_START.search(text, at)
        start = found.start() if found else len(text)
        if brackets := re.findall(rb"[\[\]]", text[at:start]):
            self._in_array = brackets[-1] == b"["
        return self._advance(text, at, start)

    def _report_broken(
        self, text: bytes, at: int, fault: int, stop: int
    ) -> Generator[InputLine, None, int]:
        """Report what starts at `at` and is no JSON from `fault` on. Returns where to go on."""
        before_fault = text.rfind(b"\n", at, fault)
        indented = _INDENTED_OBJECT.match(text, at, stop)
        end = indented and _end_of_indented(indented[1])
        if before_fault < 0 or (end and not end.search(text, at, before_fault)):
            fault = max(at, before_fault + 1, fault - _LOOK_BACK)
            found = self._end_of_broken.search(text, fault, stop)
            yield self._check(text[at : found.start() if found else stop])
            self._skip_to = end or self._end_of_broken
            return at if end else fault
        # A line that was cut short has taken in those after it, which may be requests themselves.
        while at < before_fault:
            line_end = text.index(b"\n", at)
            yield self._check(text[at:line_end].rstrip(b" \t,]"))
            at = self._next_start(text, line_end)
        return at

    def _advance(self, text: bytes, at: int, to: int) -> int:
        self._number += text.count(b"\n", at, to)
        return to

    def _check(self, data: bytes) -> InputLine:
        too_long = len(data) > self._limit and f"longer than the limit of {self._limit:,} bytes"
        if error := too_long or _fault(data):
            if self._may_hide_requests(data):
                error += "; other requests on this line may not have been read"
            return InputLine(self._number, data[:_EXCERPT].rstrip(), error)
        if b"\n" in data:
            data = msgspec.json.format(data, indent=-1)
        return InputLine(self._number, data)

    def _may_hide_requests(self, broken: bytes) -> bool:
        if self._in_array:  # Where it may have been cut short before its own id.
            return len(broken) > self._limit or b"custom_id" in broken[1:].partition(b"{")[2]
        return broken.count(b"custom_id") > 1


def _scan(text: bytes, start: int, stop: int) -> tuple[int, bool]:
    """Whether an object begins at `start`, and where it ends, or else where it stops being JSON."""
    if not text.startswith(b"{", start):
        return start, False
    try:
        _decode(memoryview(text)[start:stop])
    except (ValueError, RecursionError) as error:
        # Only its message tells how far the library has read.
        found = re.search(r"(trailing characters )?\(byte (\d+)\)$", str(error))
        if not found or not found[1]:
            return start + int(found[2]) if found else stop, False
        stop = start + int(found[2]) - 1
    return text.rindex(b"}", start, stop) + 1, True


def _end_of_indented(indent: bytes) -> re.Pattern[bytes]:
    """An object ends at a line that is indented less than its members, or at the next request."""
    outer_line = rb"\n[ \t]{0,%d}(?:\}|(?=\S))" % (len(indent) - 1)
    return re.compile(rb"%s|, ?(?=\{\n%s%s)" % (outer_line, indent, _REQUEST_MEMBER))


def _fault(data: bytes) -> str | None:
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
        found = _ID_IN_BROKEN_LINE.search(data, 0, _EXCERPT)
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
