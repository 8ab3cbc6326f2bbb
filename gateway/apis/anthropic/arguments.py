"""A call's arguments as Anthropic's `input`, which is an object whatever the model wrote.

Anthropic's SDK parses the deltas as they come, and raises at the first that is not JSON. So text is
passed on only up to a point where the object could still be closed. If it proves to be broken, the
object is closed there, with all that the model wrote under `INVALID_JSON`.
"""

from __future__ import annotations

import re

from tailrace.gateway.apis.common.prompt import as_text_or_json
from tailrace.gateway.http.bodies import Json, decode, dump
from tailrace.gateway.http.limits import MAX_DEPTH

INVALID = "INVALID_JSON"

_DEPTH = MAX_DEPTH - 8  # The input comes back inside a body.
_SPACE = r"[ \t\n\r]*+"
_HEX = "[0-9a-fA-F]"
_HIGH = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_CHARACTERS = (
    rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}})*+"
)
_INTEGER = r"-?(?:0|[1-9][0-9]{0,999})"
_SCALAR = rf"true|false|null|{_INTEGER}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"

_TEXT = re.compile(_CHARACTERS)
_TOKEN = re.compile(rf'{_SPACE}([][{{}}:,"]|(?:{_SCALAR})(?=[] \t\n\r,}}]))')
_KEY = re.compile(rf'{_SPACE}("{_CHARACTERS}")')
_BLANK = re.compile(_SPACE)

# The beginnings of a token, by the state that awaits it.
_PART_OF_ESCAPE = rf"(?:{_HIGH})?(?:\\(?:u{_HEX}{{0,3}})?)?"
_BEGINNINGS = {
    "text": re.compile(_PART_OF_ESCAPE),
    "key": re.compile(rf'{_SPACE}(?:"{_CHARACTERS}{_PART_OF_ESCAPE})?'),
    "value": re.compile(
        rf"{_SPACE}(?:t|tru?|true|f|fa|fals?|false|n|nu|null?|-"
        rf"|{_INTEGER}(?:\.|(?:\.[0-9]+)?(?:[eE][-+]?[0-9]*)?))?"
    ),
}


def written(tool_input: object) -> str:
    """The arguments as the model wrote them, from an `input` that a client sends back."""
    if isinstance(tool_input, dict) and isinstance(tool_input.get(INVALID), str):
        tool_input = tool_input[INVALID]
    return as_text_or_json({} if tool_input is None else tool_input)


class ToolInputStream:
    """An incremental JSON scanner, which passes on as much of a call's arguments as is safe."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._held = ""
        self._scanned = 0  # How much of `_held` has been read.
        self._safe = 0  # How much of it may be sent.
        self._state = "start"
        self._closers: list[str] = []
        self._is_empty = False  # The innermost array or object has only just opened.
        self._key = ""  # The last one of the outermost object, in its quotes.
        self._ending = "{"  # What leads from the text that was sent to a new outermost key.

    def push(self, text: str) -> str:
        self._held += text
        while self._advance():
            pass
        ready, self._held = self._held[: self._safe], self._held[self._safe :]
        self._scanned -= self._safe
        self._safe = 0
        self._sent.append(ready)
        return ready

    def close(self, complete: bool) -> tuple[str, Json]:
        """The last delta, and the input."""
        sent = "".join(self._sent)
        arguments = sent + self._held
        is_clean = _BEGINNINGS.get(self._state, _BLANK).fullmatch(self._held, self._scanned)
        if is_clean and self._state == "done":
            return self._held, decode(arguments)
        if is_clean and self._state == "start" and complete:
            return "{}", {}
        if is_clean and self._state != "start" and not complete:
            return self._held, {INVALID: arguments}  # Cut off, so the JSON stays open.
        rest = f'{self._ending}"{INVALID}":{dump(arguments).decode()}}}'
        return rest, decode(sent + rest)

    def _advance(self) -> bool:
        if self._state == "text":
            return self._read_text()
        if self._state == "key" and (key := _KEY.match(self._held, self._scanned)):
            if len(self._closers) == 1:
                self._key = key[1]
            self._scanned, self._state, self._is_empty = key.end(), "colon", False
            return True
        token = _TOKEN.match(self._held, self._scanned)
        if token is None or not self._take(token[1]):
            return False
        self._scanned = token.end()
        if token[1] not in ":," and self._state != "done":
            self._mark_safe()
        return True

    def _read_text(self) -> bool:
        text = _TEXT.match(self._held, self._scanned)
        assert text is not None
        ends = self._held.startswith('"', text.end())
        self._scanned = text.end() + ends
        if ends:
            self._state = "next"
        self._mark_safe()
        return ends

    def _take(self, token: str) -> bool:
        state, closers = self._state, self._closers
        if closers and token == closers[-1] and (state == "next" or self._is_empty):
            closers.pop()
            self._state = "next" if closers else "done"
        elif (state, token) == ("next", ","):
            self._state = "key" if closers[-1] == "}" else "value"
        elif (state, token) == ("colon", ":"):
            self._state = "value"
        elif token == "{" and state in ("start", "value") and len(closers) < _DEPTH:
            closers.append("}")
            self._state = "key"
        elif token == "[" and state == "value" and len(closers) < _DEPTH:
            closers.append("]")
        elif state == "value" and token not in "[]{}:,":
            self._state = "text" if token == '"' else "next"
        else:
            return False
        self._is_empty = token in "[{"
        return True

    def _mark_safe(self) -> None:
        self._safe = self._scanned
        closing = '"' * (self._state == "text") + "".join(reversed(self._closers[1:]))
        # The last member may be a fragment, and no tool should act on one. A repeated key wins.
        self._ending = f"{closing},{self._key}:null," if self._key else ""
