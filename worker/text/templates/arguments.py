"""Reads a past call's arguments, which may be anything that a model wrote."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from tailrace.protocol.json_text import replace_lone_surrogates
from tailrace.worker.text.dialects.writing import without_repeats
from tailrace.worker.text.templates.sandbox import RawArguments

_DEEPEST = 32  # Templates walk values by recursion.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+(")?|[\[\]{}]', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}


def as_object(text: str, escape: Callable[[Any], Any]) -> dict[str, Any]:
    """Escapes after decoding, as JSON can spell a marker in many ways.

    Broken arguments stay as they are in a template that writes JSON. One that writes each
    parameter gets those of a call that was cut short, or else the whole text as one.
    """
    if not text.strip():
        return {}
    ending = _ending(text)
    value = None if ending is None else _decode(text + ending)
    if value is not None and not ending:
        return dict(escape(value))
    return RawArguments(escape(value or {"arguments": text}), escape(text))


def as_text(text: str, escape: Callable[[Any], Any]) -> str:
    """The model's own spelling, unless that hides something to be escaped."""
    value = as_object(text, escape)
    if isinstance(value, RawArguments):
        return str(value)
    return text if value == _decode(text) else json.dumps(value, ensure_ascii=False)


def _ending(text: str) -> str | None:
    """What closes the open string and brackets, or `None` if they are nested too deeply."""
    closers: list[str] = []
    for match in _STRING_OR_BRACKET.finditer(text):
        token = text[match.start()]
        if token in _CLOSERS:
            closers.append(_CLOSERS[token])
            if len(closers) > _DEEPEST:
                return None
        elif token != '"':
            del closers[-1:]
        elif not match[1]:
            closers.append('"')
    return "".join(reversed(closers))


def _decode(text: str) -> dict[str, Any] | None:
    try:
        whole = replace_lone_surrogates(text.encode())
        value = json.loads(whole.decode(), object_pairs_hook=without_repeats, strict=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
