"""One line of batch input, and one of output."""

from __future__ import annotations

import re
import secrets
from typing import NamedTuple

import msgspec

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
