"""Reads arguments that are written as in a Python call, and emits them as JSON."""

from __future__ import annotations

import re
import sys

from tailrace.worker.text.parsing.braces import emit_word
from tailrace.worker.text.parsing.cursor import Emit, Steps, TextCursor
from tailrace.worker.text.parsing.json_text import escape
from tailrace.worker.text.tokenizer import well_formed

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
