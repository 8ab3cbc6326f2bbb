"""Reads a call's arguments as they come, in any dialect's syntax, and emits them as JSON.

Arguments that are JSON already are copied unchanged.
"""

from __future__ import annotations

import ast
import json
import re
import sys
import warnings
from typing import Any, NoReturn

from tailrace.worker.text.dialects.dialect import PairSyntax, json_escape
from tailrace.worker.text.dialects.value_types import ANY, ValueType, argument_type
from tailrace.worker.text.parsing.cursor import Cursor, Emit, Sink, Steps
from tailrace.worker.text.tokenizer.tokenizer import well_formed

_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_LITERAL_TYPES = {"true": "boolean", "false": "boolean", "null": "null", "none": "null"}
_OPENER_TYPES = {"{": "object", "[": "array"} | dict.fromkeys("-0123456789", "number")
_MAX_PYTHON = 100_000  # Python's own parser is not safe on texts of any size.
_PAIR_KEY = re.compile('[^<>"\n\ud800-\udfff]*')
_STRING = ValueType(frozenset({"string"}), any_string=True, free=True, choices=())
_JSON_OPENERS = {"{": "object", "[": "array", '"': "string"}
_PUNCTUATION = ("{", "}", "[", "]", ",", ":")

# Of arguments that are written as keywords.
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


def _loads(text: str) -> Any:
    """Raises `ValueError` for all that is not JSON, which includes Python's `NaN`."""
    try:
        return json.loads(text, parse_constant=_refuse)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def is_object(text: str) -> bool:
    try:
        return isinstance(_loads(text), dict)
    except ValueError:
        return False


def copy_value(cursor: Cursor, emit: Emit, stops: tuple[str, ...] = ()) -> Steps[bool]:
    """Returns whether the value came to its end. `stops` break it off, except inside a string."""
    first = yield from cursor.peek()
    if first == '"':
        return (yield from _copy_string(cursor, emit))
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
            yield from _copy_string(cursor, emit)
            continue
        emit(cursor.skip(mark))
        depth += 1 if mark in "{[" else -1
        if not depth:
            return True


def _copy_string(cursor: Cursor, emit: Emit) -> Steps[bool]:
    emit(cursor.skip('"'))
    while mark := (yield from cursor.scan(('"', "\\"), emit)):
        emit(cursor.skip(mark))
        if mark == '"':
            return True
        emit(cursor.skip((yield from cursor.peek())))
    return False


def read_string(cursor: Cursor) -> Steps[str | None]:
    parts: list[str] = []
    if (yield from cursor.sees('"')):
        yield from _copy_string(cursor, parts.append)
    return _decode_string("".join(parts))


def _decode_string(text: str) -> str | None:
    try:
        return well_formed(json.loads(text, strict=False))
    except ValueError:
        return None


def copy_arguments(cursor: Cursor, emit: Emit, stops: tuple[str, ...]) -> Steps[bool]:
    """Reads what stands where a JSON object should. Returns whether it came to its end."""
    yield from cursor.space()
    if (yield from cursor.sees(*stops)) or (yield from cursor.take("null")) or cursor.exhausted:
        emit("" if cursor.cut_short else "{}")
        return not cursor.cut_short
    first = yield from cursor.peek()
    if first == '"':  # Models that learnt from OpenAI's wire format put the object in a string.
        parts: list[str] = []
        whole = yield from _copy_string(cursor, parts.append)
        decoded = _decode_string("".join(parts))
        emit("".join(parts) if decoded is None else decoded or "{}")
        return whole
    if first in "{[":
        return (yield from copy_value(cursor, emit, stops))
    return bool((yield from cursor.scan(stops, emit)))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


class _RawValue:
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
        if _OPENER_TYPES.get(word[:1]) in self._types:
            self._waits = True
        elif self._types and (
            not word
            or any(x.startswith(word) for x, kind in _LITERAL_TYPES.items() if kind in self._types)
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
        kind = _LITERAL_TYPES.get(text.lower()) or _OPENER_TYPES.get(text[:1])
        if kind not in self._types and not (self._quoted and text.startswith('"')):
            return None
        if kind in ("boolean", "null"):
            return "null" if kind == "null" else text.lower()
        if kind == "number":
            return text if _NUMBER.fullmatch(text) else None
        try:
            _loads(text)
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


class PairReader:
    """Reads arguments in a `PairSyntax`. `stops` are the markers that may follow the last pair."""

    def __init__(
        self, cursor: Cursor, sink: Sink, pairs: PairSyntax, stops: tuple[str, ...]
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
            sink.markup(cursor.drain())
            yield from cursor.space()
            if not (yield from cursor.take(self._pairs.key)):
                break
            key = yield from cursor.span(_PAIR_KEY)
            marker = yield from self._value_marker()
            if not marker:
                return self._break_off()
            sink.arguments(f'{comma}"{json_escape(key)}": ')
            comma = ", "
            if not (yield from self._value(marker, argument_type(schema, key), enforced)):
                return False
        if not (yield from cursor.sees(*self._stops)):
            cursor.take_partial(self._pairs.key, *self._stops)
            if cursor.cut_short:
                return False
            if not cursor.exhausted:
                return self._break_off()
        sink.arguments("}")
        return True

    def _break_off(self) -> bool:
        """What cannot be read goes into the arguments as it is, so that they do not look whole."""
        self._cursor.take_partial(self._pairs.value, self._pairs.json_value)
        source = self._cursor.drain()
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
                cursor.take_partial(tag)
                return ""
        return pairs.value

    def _value(self, marker: str, allowed: ValueType, enforced: bool) -> Steps[bool]:
        cursor, pairs, emit = self._cursor, self._pairs, self._sink.arguments
        yield from cursor.take(pairs.frame)
        is_json = marker == pairs.json_value
        if is_json:
            allowed = ANY
        elif pairs.json_value:
            allowed = _STRING
        else:
            is_json = enforced and allowed.needs_json

        # A grammar enforces this JSON, so it can stream, and no marker in its strings counts.
        if is_json and enforced and _JSON_OPENERS.get((yield from cursor.peek())) in allowed.types:
            yield from copy_value(cursor, emit, (pairs.end,))
            ends = pairs.frame + pairs.end, pairs.end
            return bool(cursor.skip((yield from cursor.scan(ends, emit, partials=False))))

        value = _RawValue(allowed, emit, quoted=is_json)
        while end := (
            yield from cursor.scan((pairs.frame + pairs.end, pairs.end), value.add, partials=False)
        ):
            # A value may mention its own end, so that counts only where the call goes on from it.
            text = cursor.skip(end) + (yield from cursor.space())
            follows = yield from cursor.sees(pairs.key, *self._stops)
            if not follows:
                cursor.take_partial(pairs.key, *self._stops)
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


def copy_braces(cursor: Cursor, emit: Emit, quote: str, stops: tuple[str, ...]) -> Steps[bool]:
    """Reads a `BraceSyntax` from its opening brace. Returns whether it came to its end."""
    nesting: list[str] = []
    last = ""
    while True:
        yield from cursor.space()
        if (yield from cursor.sees(*stops)):
            return False
        cursor.take_partial(quote, *stops)
        if cursor.exhausted:
            return False
        if (yield from cursor.take(quote)):
            emit('"')
            if not (
                yield from cursor.scan((quote,), lambda x: emit(json_escape(x)), partials=False)
            ):
                return False
            cursor.skip(quote)
            emit('"')
            last = quote
        elif (yield from cursor.sees('"')):
            yield from _copy_string(cursor, emit)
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
                emit('"' * is_key + json_escape("".join(parts)))
                return False
            _emit_word("".join(parts).strip(), emit, is_key=is_key)


def _emit_word(word: str, emit: Emit, *, is_key: bool) -> None:
    if is_key:
        emit(f'"{json_escape(word)}"')
    else:
        value = _RawValue(ANY, emit)
        value.add(word)
        value.close()


class KeywordReader:
    """Reads arguments in a `KeywordSyntax`, with literals of Python and of JSON.

    Some templates escape nothing, so a quote ends a string only where the call goes on from it.
    For that, `between` is what parts two calls, and `closer` what ends them all.
    """

    def __init__(self, cursor: Cursor, emit: Emit, between: str, closer: str) -> None:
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
            emit(f'{comma}"{json_escape(key.strip())}": ')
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
        _emit_word(word, self._emit, is_key=is_key)
        return True

    def _string(self, quote: str, *, nested: bool) -> Steps[bool]:
        cursor, emit = self._cursor, self._emit
        emit('"')
        while mark := (yield from cursor.scan((quote, "\\"), lambda x: emit(json_escape(x)))):
            cursor.skip(mark)
            if mark != quote:
                emit((yield from self._escaped(quote)))
            elif (yield from self._ends_string(nested=nested)):
                emit('"')
                return True
            else:
                emit(json_escape(quote))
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
            return json_escape(_ESCAPES.get(cursor.skip(letter), letter))
        if letter not in _CODES:
            return "" if cursor.cut_short else json_escape("\\")
        cursor.skip(letter)
        text, _ = yield from cursor.ahead(_DIGITS)
        digits = text[: _CODES[letter]]
        is_code = len(digits) == _CODES[letter] and _DIGITS.fullmatch(digits)
        if not is_code or int(digits, 16) > sys.maxunicode:
            return json_escape("\\" + letter)
        cursor.skip(digits)
        # JSON's own form stays, so that the halves of a surrogate pair meet again.
        return f"\\u{digits}" if letter == "u" else json_escape(well_formed(chr(int(digits, 16))))
