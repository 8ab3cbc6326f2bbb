"""Reads JSON as it comes, without changing it, and turns raw values into JSON."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any, NoReturn

from tailrace.worker.text.dialects.dialect import json_escape
from tailrace.worker.text.dialects.value_types import ValueType
from tailrace.worker.text.parsing.cursor import Emit, ParseCursor, Steps
from tailrace.worker.text.tokenizer.tokenizer import well_formed

_SCALAR = re.compile(r"[\w.+-]*")

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {"true": "boolean", "false": "boolean", "null": "null", "none": "null"}
_OPENERS = {"{": "object", "[": "array"} | dict.fromkeys("-0123456789", "number")
_MAX_PYTHON = 100_000  # Python's own parser is not safe on texts of any size.


def loads(text: str) -> Any:
    """Raises `ValueError` for all that is not JSON, which includes Python's `NaN`."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def is_object(text: str) -> bool:
    try:
        return isinstance(loads(text), dict)
    except ValueError:
        return False


def copy_value(cursor: ParseCursor, emit: Emit, stops: tuple[str, ...] = ()) -> Steps[bool]:
    """Returns whether the value came to its end. `stops` break it off, except inside a string."""
    first = yield from cursor.peek()
    if first == '"':
        return (yield from copy_string(cursor, emit))
    if first not in ("{", "["):
        scalar = yield from cursor.span(_SCALAR)
        emit(scalar)
        return bool(scalar) and not cursor.exhausted
    depth = 0
    while True:
        mark = yield from cursor.scan(('"', "{", "}", "[", "]", *stops), emit)
        if not mark or mark in stops:
            return False
        if mark == '"':
            yield from copy_string(cursor, emit)
            continue
        emit(cursor.skip(mark))
        depth += 1 if mark in "{[" else -1
        if not depth:
            return True


def copy_string(cursor: ParseCursor, emit: Emit) -> Steps[bool]:
    emit(cursor.skip('"'))
    while mark := (yield from cursor.scan(('"', "\\"), emit)):
        emit(cursor.skip(mark))
        if mark == '"':
            return True
        emit(cursor.skip((yield from cursor.peek())))
    return False


def read_string(cursor: ParseCursor) -> Steps[str | None]:
    parts: list[str] = []
    if (yield from cursor.sees('"')):
        yield from copy_string(cursor, parts.append)
    return decode_string("".join(parts))


def decode_string(text: str) -> str | None:
    try:
        return well_formed(json.loads(text, strict=False))
    except ValueError:
        return None


def copy_arguments(cursor: ParseCursor, emit: Emit, stops: tuple[str, ...]) -> Steps[bool]:
    """Reads what stands where a JSON object should. Returns whether it came to its end."""
    yield from cursor.space()
    if (yield from cursor.sees(*stops)) or (yield from cursor.take("null")) or cursor.exhausted:
        emit("" if cursor.cut_short else "{}")
        return not cursor.cut_short
    first = yield from cursor.peek()
    if first == '"':  # Models that learnt from OpenAI's wire format put the object in a string.
        parts: list[str] = []
        whole = yield from copy_string(cursor, parts.append)
        decoded = decode_string("".join(parts))
        emit("".join(parts) if decoded is None else decoded or "{}")
        return whole
    if first in "{[":
        return (yield from copy_value(cursor, emit, stops))
    return bool((yield from cursor.scan(stops, emit)))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


class RawValue:
    """A value that is written as raw text, emitted as JSON of a type that its schema allows.

    It streams as soon as it can only be a string. All else waits, since it may fail to convert.
    """

    def __init__(self, allowed: ValueType, emit: Emit, *, quoted: bool = False) -> None:
        self._types = allowed.types - {"string"}
        if allowed.any_string and not quoted:
            self._types -= {"number"}
        self._emit = emit
        self._quoted = quoted  # A string, too, is written as JSON.
        self._held: list[str] = []
        self._streams = False
        self._waits = quoted

    def add(self, text: str) -> None:
        if self._streams:
            self._emit(json_escape(text))
            return
        self._held.append(text)
        if self._waits:
            return
        head = "".join(self._held)
        word = head.strip().lower()
        if _OPENERS.get(word[:1]) in self._types:
            self._waits = True
        elif self._types and (
            not word or any(x.startswith(word) for x, kind in _WORDS.items() if kind in self._types)
        ):
            self._waits = len(head) > 32  # All but a few characters are white space.
        else:
            self._stream()

    def leave_open(self) -> None:
        if not self._streams:
            self._emit("".join(self._held))

    def _stream(self) -> None:
        if not self._streams:
            self._streams = True
            self._emit('"' + json_escape("".join(self._held)))

    def close(self) -> None:
        if not self._streams and (converted := self._convert("".join(self._held).strip())):
            self._emit(converted)
        else:
            self._stream()
            self._emit('"')

    def _convert(self, text: str) -> str | None:
        kind = _WORDS.get(text.lower()) or _OPENERS.get(text[:1])
        if kind not in self._types and not (self._quoted and text.startswith('"')):
            return None
        if kind in ("boolean", "null"):
            return "null" if kind == "null" else text.lower()
        if kind == "number":
            return text if _NUMBER.fullmatch(text) else None
        try:
            loads(text)
        except ValueError:
            return _from_python(text)
        return text


def _from_python(text: str) -> str | None:
    """Some templates print lists and objects as Python does, and their models follow."""
    if len(text) > _MAX_PYTHON:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        if not isinstance(value, list | dict):
            return None
        return well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None
