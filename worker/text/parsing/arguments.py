"""Reads arguments that are written as tagged keys and values, and emits them as JSON.

Reads arguments that are like JSON but for bare keys and raw strings, and emits them as JSON.

Reads arguments that are written as in a Python call, and emits them as JSON.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from tailrace.worker.text.dialects.dialect import PairSyntax
from tailrace.worker.text.dialects.value_types import ANY, ValueType, argument_type
from tailrace.worker.text.parsing.cursor import Emit, Sink, Steps, TextCursor
from tailrace.worker.text.parsing.json_text import RawValue, copy_string, copy_value, escape
from tailrace.worker.text.tokenizer.tokenizer import well_formed

KEY = re.compile('[^<>"\n\ud800-\udfff]*')
_STRING = ValueType(frozenset({"string"}), any_string=True, free=True, choices=())
_JSON_OPENERS = {"{": "object", "[": "array", '"': "string"}


class PairReader:
    """`stops` are the markers that may follow the last pair."""

    def __init__(
        self, cursor: TextCursor, sink: Sink, pairs: PairSyntax, stops: tuple[str, ...]
    ) -> None:
        self._cursor = cursor
        self._sink = sink
        self._pairs = pairs
        self._stops = stops

    def read(self, schema: Any, *, enforced: bool) -> Steps[bool]:
        """Returns whether the arguments came to their end."""
        cursor, sink = self._cursor, self._sink
        sink.arguments("{")
        comma = ""
        while True:
            sink.markup(cursor.claim())
            yield from cursor.space()
            if not (yield from cursor.take(self._pairs.key)):
                break
            key = yield from cursor.span(KEY)
            marker = yield from self._value_marker()
            if not marker:
                return self._break_off()
            sink.arguments(f'{comma}"{escape(key)}": ')
            comma = ", "
            if not (yield from self._value(marker, argument_type(schema, key), enforced)):
                return False
        if not (yield from cursor.sees(*self._stops)):
            cursor.take_stump(self._pairs.key, *self._stops)
            if cursor.cut_short:
                return False
            if not cursor.exhausted:
                return self._break_off()
        sink.arguments("}")
        return True

    def _break_off(self) -> bool:
        """What cannot be read goes into the arguments as it is, so that they do not look whole."""
        self._cursor.take_stump(self._pairs.value, self._pairs.json_value)
        source = self._cursor.claim()
        self._sink.markup(source)
        if not self._cursor.cut_short:
            self._sink.arguments(source)
        return False

    def _value_marker(self) -> Steps[str]:
        cursor, pairs = self._cursor, self._pairs
        if pairs.json_value:
            return (yield from cursor.take(pairs.value, pairs.json_value))
        for index, tag in enumerate(_tags(pairs.value)):
            if index:
                yield from cursor.space()
            if not (yield from cursor.take(tag)):
                cursor.take_stump(tag)
                return ""
        return pairs.value

    def _value(self, marker: str, shape: ValueType, enforced: bool) -> Steps[bool]:
        cursor, pairs, emit = self._cursor, self._pairs, self._sink.arguments
        yield from cursor.take(pairs.frame)
        is_json = marker == pairs.json_value
        if is_json:
            shape = ANY
        elif pairs.json_value:
            shape = _STRING
        else:
            is_json = enforced and shape.needs_json

        # A grammar vouches for this JSON, so it can stream, and no marker in its strings counts.
        if is_json and enforced and _JSON_OPENERS.get((yield from cursor.peek())) in shape.types:
            yield from copy_value(cursor, emit, (pairs.end,))
            ends = pairs.frame + pairs.end, pairs.end
            return bool(cursor.skip((yield from cursor.scan(ends, emit, stumps=False))))

        value = RawValue(shape, emit, quoted=is_json)
        while end := (
            yield from cursor.scan((pairs.frame + pairs.end, pairs.end), value.add, stumps=False)
        ):
            # A value may mention its own end, so that counts only where the call goes on from it.
            text = cursor.skip(end) + (yield from cursor.space())
            follows = yield from cursor.sees(pairs.key, *self._stops)
            if not follows:
                cursor.take_stump(pairs.key, *self._stops)
            if follows or cursor.exhausted:
                value.close()
                return True
            if pairs.frame and text.endswith(pairs.frame) and (yield from cursor.sees(pairs.end)):
                text = text.removesuffix(pairs.frame)
            value.add(text)
        value.leave_open()
        return False


def _tags(marker: str) -> list[str]:
    """The two tags of a marker such as `</arg_key><arg_value>`, which white space may part."""
    return re.findall("[\ud800-\udfff]|[^\\s>\ud800-\udfff]*>", marker)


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


_KEY = "[^=,()\\[\\]{}<'\"\n\ud800-\udfff]"
_KEYS = re.compile(f"{_KEY}*")
_WORD = re.compile("[^,:()\\[\\]{}<'\"\ud800-\udfff]*")
_QUOTES = ('"""', "'''", '"', "'")
_BRACKETS = {"[": "[", "(": "[", "{": "{", "]": "]", ")": "]", "}": "}"}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_CODES = {"x": 2, "u": 4, "U": 8}  # How many hexadecimal digits follow.
_DIGITS = re.compile("[0-9a-fA-F]{0,8}")
_UNDECIDED = re.compile("[^=(\\]<'\"\ud800-\udfff]{0,256}")
_SPACE = re.compile(r"\s{0,256}")


class KeywordReader:
    """Takes literals of Python and of JSON. `between` parts two calls, and `closer` ends them all.

    Some templates escape nothing, so a quote ends a string only where the call goes on from it.
    """

    def __init__(self, cursor: TextCursor, emit: Emit, between: str, closer: str) -> None:
        self._cursor = cursor
        self._emit = emit
        self._closer = closer
        next_call = rf"[,{re.escape(between.strip(' '))}].*\("
        self._goes_on = re.compile(
            rf"\s*(,\s*{_KEY}+=|(,\s*)?\)\s*(,?\s*\]|{re.escape(closer[0])}|{next_call}))", re.S
        )

    def read(self) -> Steps[bool]:
        """Reads up to the call's `)`. Returns whether the arguments came to their end."""
        cursor, emit = self._cursor, self._emit
        emit("{")
        comma = ""
        while True:
            yield from cursor.space()
            if (yield from cursor.sees(")")):
                emit("}")
                return True
            key = yield from cursor.span(_KEYS)
            if not key or not (yield from cursor.take("=")):
                # What cannot be read goes into the arguments, so that they do not look whole.
                emit("" if cursor.cut_short else comma + key)
                return False
            emit(f'{comma}"{escape(key.strip())}": ')
            comma = ", "
            if not (yield from self._value()):
                return False
            yield from cursor.space()
            yield from cursor.take(",")

    def _value(self) -> Steps[bool]:
        cursor, emit = self._cursor, self._emit
        nesting: list[str] = []
        comma = ""  # Held back, as Python allows one before a closing bracket.
        is_key = False
        while True:
            yield from cursor.space()
            mark = yield from cursor.peek()
            if nesting and mark in ("]", ")", "}"):
                emit(_BRACKETS[cursor.skip(mark)])
                nesting.pop()
                comma = ""
            elif nesting and mark in (",", ":"):
                cursor.skip(mark)
                emit(comma + ": " * (mark == ":"))
                comma = ", " * (mark == ",")
                is_key = mark == "," and nesting[-1] == "{"
            else:
                emit(comma if mark else "")
                comma = ""
                if mark in ("[", "(", "{"):
                    emit(_BRACKETS[cursor.skip(mark)])
                    nesting.append(mark)
                    is_key = mark == "{"
                elif not (yield from self._scalar(nested=bool(nesting), is_key=is_key)):
                    return False
            if not nesting:
                return True

    def _scalar(self, *, nested: bool, is_key: bool) -> Steps[bool]:
        cursor = self._cursor
        if quote := (yield from cursor.take(*_QUOTES)):
            return (yield from self._string(quote, nested=nested))
        word = (yield from cursor.span(_WORD)).strip()
        if not word or cursor.cut_short:
            return False
        emit_word(word, self._emit, is_key=is_key)
        return True

    def _string(self, quote: str, *, nested: bool) -> Steps[bool]:
        cursor, emit = self._cursor, self._emit
        emit('"')
        while mark := (yield from cursor.scan((quote, "\\"), lambda x: emit(escape(x)))):
            cursor.skip(mark)
            if mark != quote:
                emit((yield from self._escaped(quote)))
            elif (yield from self._ends_string(nested=nested)):
                emit('"')
                return True
            else:
                emit(escape(quote))
        return False

    def _ends_string(self, *, nested: bool) -> Steps[bool]:
        text, is_all = yield from self._cursor.ahead(_SPACE if nested else _UNDECIDED)
        if nested or is_all:
            return text.lstrip()[:1] in ",:)]}"
        return bool(self._goes_on.match(text))

    def _escaped(self, quote: str) -> Steps[str]:
        """Reads what follows a backslash. As in Python, the backslash stays if it means nothing."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if letter in _ESCAPES or (letter == "/" and quote == '"'):
            return escape(_ESCAPES.get(cursor.skip(letter), letter))
        if letter not in _CODES:
            return "" if cursor.cut_short else escape("\\")
        cursor.skip(letter)
        text, _ = yield from cursor.ahead(_DIGITS)
        digits = text[: _CODES[letter]]
        is_code = len(digits) == _CODES[letter] and _DIGITS.fullmatch(digits)
        if not is_code or int(digits, 16) > sys.maxunicode:
            return escape("\\" + letter)
        cursor.skip(digits)
        # JSON's own form stays, so that the halves of a surrogate pair meet again.
        return f"\\u{digits}" if letter == "u" else escape(well_formed(chr(int(digits, 16))))
