"""A conversation that arrives in pieces, as Messages and Responses send it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from tailrace.gateway.bodies import invalid, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Message, Picture, ToolCall

Piece = str | Picture


class _Turn(Struct):
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []

    def message(self) -> Message:
        reasoning = "".join(self.reasoning) or None
        return Message("assistant", "".join(self.texts), None, reasoning, tuple(self.calls))


class Turns:
    """The assistant's pieces make one message for as long as nobody else speaks."""

    def __init__(self) -> None:
        self._turns: list[Message | _Turn] = []

    @property
    def assistant(self) -> _Turn:
        turn = self._turns[-1] if self._turns else None
        if not isinstance(turn, _Turn):
            self._turns.append(turn := _Turn())
        return turn

    def say(self, role: Literal["system", "developer", "user"], pieces: Iterable[Piece]) -> None:
        text, pictures = assemble(pieces)
        self._turns.append(Message(role, text, pictures=pictures))

    def answer(self, call_id: str, result: Iterable[Piece]) -> None:
        text, pictures = assemble(result)
        self._turns.append(Message("tool", text, call_id=call_id, pictures=pictures))

    def messages(self) -> tuple[Message, ...]:
        return tuple(turn.message() if isinstance(turn, _Turn) else turn for turn in self._turns)


def assemble(pieces: Iterable[Piece]) -> tuple[str, tuple[Picture, ...]]:
    """A newline parts neighbouring texts. Nothing is put around a picture."""
    texts, pictures, length, gap = [], [], 0, ""
    for piece in pieces:
        if isinstance(piece, Picture):
            pictures.append(structs.replace(piece, at=length))
            gap = ""
        else:
            texts.append(gap + piece)
            length, gap = length + len(texts[-1]), "\n"
    return "".join(texts), tuple(pictures)


def only_text(pieces: Iterable[Piece]) -> str:
    """For the places that hold no picture, such as what the model said."""
    text, pictures = assemble(pieces)
    if pictures:
        reason = "a picture cannot stand here; send it in a user's message or a tool's result"
        raise invalid(pictures[0].param, reason, code="unsupported_content")
    return text


def unsupported_part(path: str, kind: str) -> RequestError:
    reason = f"only text and pictures are supported, and this part is of type {quote(kind)}"
    return invalid(path, reason, code="unsupported_content")
