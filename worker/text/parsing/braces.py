"""Reads arguments that are like JSON but for bare keys and raw strings, and emits them as JSON."""

from __future__ import annotations

from tailrace.worker.text.dialects.shapes import ANY
from tailrace.worker.text.parsing.cursor import Emit, Steps, TextCursor
from tailrace.worker.text.parsing.json_text import copy_string, escape
from tailrace.worker.text.parsing.values import RawValue

_PUNCTUATION = ("{", "}", "[", "]", ",", ":")


def copy_braces(cursor: TextCursor, emit: Emit, quote: str, stops: tuple[str, ...]) -> Steps[bool]:
    """Starts at the opening brace. Returns whether the arguments came to their end."""
    nesting: list[str] = []
    last = ""
    while True:
        yield from cursor.space()
        if (yield from cursor.sees(*stops)):
            return False
        cursor.take_stump(quote, *stops)
        if cursor.exhausted:
            return False
        if (yield from cursor.take(quote)):
            emit('"')
            if not (yield from cursor.scan((quote,), lambda x: emit(escape(x)), stumps=False)):
                return False
            cursor.skip(quote)
            emit('"')
            last = quote
        elif (yield from cursor.sees('"')):
            yield from copy_string(cursor, emit)
            last = quote
        elif mark := (yield from cursor.take(*_PUNCTUATION)):
            emit(mark + " " * (mark in ",:"))
            last = mark
            if mark in "{[":
                nesting.append(mark)
            elif mark in "}]":
                nesting.pop()
                if not nesting:
                    return True
        else:
            is_key = nesting[-1] == "{" and last != ":"
            ends = (":", "}") if is_key else (",", "}", "]")
            parts: list[str] = []
            if not (yield from cursor.scan((*ends, quote, *stops), parts.append)):
                emit('"' * is_key + escape("".join(parts)))
                return False
            emit_word("".join(parts).strip(), emit, is_key=is_key)


def emit_word(word: str, emit: Emit, *, is_key: bool) -> None:
    if is_key:
        emit(f'"{escape(word)}"')
    else:
        value = RawValue(ANY, emit)
        value.add(word)
        value.close()
