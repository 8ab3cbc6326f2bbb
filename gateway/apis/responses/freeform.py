"""A custom tool's free-form input. To the model it is a function's one string argument."""

from __future__ import annotations

import json
import re

from tailrace.gateway.bodies import Json, dump

_CUSTOM_SCHEMA: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}

_OPENING = re.compile(r'\s*+\{\s*+"input"\s*+:\s*+"')
_CLOSING = re.compile(r'"\s*\}?\s*')
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_unescape = json.JSONDecoder(strict=False).decode


def as_arguments(text: str) -> str:
    return dump({"input": text}).decode()


class CustomInputStream:
    """Reads the string out of `{"input": "..."}` as it grows. All else is delivered as written."""

    def __init__(self) -> None:
        self._held = ""
        self._is_inside = False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_inside:
            if (opening := _OPENING.match(self._held)) is None:
                return ""
            self._held, self._is_inside = self._held[opening.end() :], True
        characters = _CHARACTERS.match(self._held)
        assert characters is not None
        self._held = self._held[characters.end() :]
        return str(_unescape(f'"{characters[0]}"'))

    def close(self) -> str:
        return "" if self._is_inside and _CLOSING.fullmatch(self._held) else self._held
