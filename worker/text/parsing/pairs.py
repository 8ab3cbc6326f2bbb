"""Reads arguments that are written as tagged keys and values, and emits them as JSON."""

from __future__ import annotations

import re
from typing import Any

from tailrace.worker.text.dialects.shapes import ANY, ValueType, argument_type
from tailrace.worker.text.dialects.syntax import PairSyntax
from tailrace.worker.text.parsing.cursor import Steps, TextCursor
from tailrace.worker.text.parsing.json_text import copy_value, escape
from tailrace.worker.text.parsing.sink import Sink
from tailrace.worker.text.parsing.values import RawValue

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
