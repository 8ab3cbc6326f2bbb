"""Mends two things that JSON allows and its readers fail on: lone surrogates and line breaks."""

from __future__ import annotations

import re

_LONE_SURROGATE = re.compile(
    rb"""\\u[dD](?:
        [89abAB][0-9a-fA-F]{2} (?!\\u[dD][c-fC-F][0-9a-fA-F]{2})
      | (?<!\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD]) [c-fC-F][0-9a-fA-F]{2}
    )""",
    re.VERBOSE,
)
_NOT_UTF8 = b"\xff"
_LINE_BREAKS = {mark.encode(): b"\\u%04x" % ord(mark) for mark in "\x85\u2028\u2029"}


def replace_lone_surrogates(data: bytes) -> bytes:
    """Turn each escape for half of a character into that for U+FFFD. No offset changes.

    JavaScript writes one wherever it has cut a string in the middle of an emoji.
    """
    if _NOT_UTF8 in data or (b"\\ud" not in data and b"\\uD" not in data):
        return data
    # With the escaped backslashes out of the way, each one that is left begins an escape.
    masked = data.replace(b"\\\\", _NOT_UTF8)
    return _LONE_SURROGATE.sub(rb"\\ufffd", masked).replace(_NOT_UTF8, b"\\\\")


def escape_line_breaks(data: bytes) -> bytes:
    """Escape the characters at which `splitlines` and `iter_lines` would cut a line of JSON."""
    if not data.isascii():
        for mark, escaped in _LINE_BREAKS.items():
            data = data.replace(mark, escaped)
    return data
