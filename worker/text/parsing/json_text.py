"""Reads JSON as it comes, without changing it."""

from __future__ import annotations

import json
import re
from typing import Any, NoReturn

from tailrace.worker.text.parsing.cursor import Emit, Steps, TextCursor
from tailrace.worker.text.tokenizer import well_formed

_SCALAR = re.compile(r"[\w.+-]*")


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


def escape(text: str) -> str:
    """The text as part of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_value(cursor: TextCursor, emit: Emit, stops: tuple[str, ...] = ()) -> Steps[bool]:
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


def copy_string(cursor: TextCursor, emit: Emit) -> Steps[bool]:
    emit(cursor.skip('"'))
    while mark := (yield from cursor.scan(('"', "\\"), emit)):
        emit(cursor.skip(mark))
        if mark == '"':
            return True
        emit(cursor.skip((yield from cursor.peek())))
    return False


def read_string(cursor: TextCursor) -> Steps[str | None]:
    parts: list[str] = []
    if (yield from cursor.sees('"')):
        yield from copy_string(cursor, parts.append)
    return decode_string("".join(parts))


def decode_string(text: str) -> str | None:
    try:
        return well_formed(json.loads(text, strict=False))
    except ValueError:
        return None


def copy_arguments(cursor: TextCursor, emit: Emit, stops: tuple[str, ...]) -> Steps[bool]:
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
