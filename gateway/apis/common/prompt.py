"""A conversation that arrives in pieces: texts, images, and parts that no model here can read."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from tailrace.gateway.bodies import dump, invalid, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Message, Picture, Tool, ToolCall
from tailrace.protocol.omissions import essential_messages, omission_note

_SEAL = "tailrace.1."


class UnreadablePart(Struct, frozen=True):
    """A part such as audio or a PDF. In the history it becomes a note, and elsewhere an error."""

    what: str  # As the note names it, such as "A PDF".
    error: RequestError


Piece = str | Picture | UnreadablePart


class _AssistantTurn(Struct):
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []

    def message(self) -> Message:
        reasoning = "".join(self.reasoning) or None
        return Message("assistant", "".join(self.texts), None, reasoning, tuple(self.calls))


class MessageBuilder:
    """Builds a job's messages.

    The assistant's pieces make one message for as long as nobody else speaks.
    """

    def __init__(self) -> None:
        self._turns: list[Message | _AssistantTurn] = []
        self._errors: dict[int, RequestError] = {}  # Of each turn's first unreadable part.

    @property
    def assistant(self) -> _AssistantTurn:
        turn = self._turns[-1] if self._turns else None
        if not isinstance(turn, _AssistantTurn):
            self._turns.append(turn := _AssistantTurn())
        return turn

    def add(self, message: Message, pieces: Iterable[Piece]) -> None:
        """Adds a whole message, with the pieces as its content."""
        pieces = [as_text(pieces)] if message.role == "assistant" else list(pieces)
        if error := next((p.error for p in pieces if isinstance(p, UnreadablePart)), None):
            self._errors[len(self._turns)] = error
        text, pictures = _assemble(pieces)
        self._turns.append(structs.replace(message, content=text, pictures=pictures))

    def say(self, role: Literal["system", "developer", "user"], pieces: Iterable[Piece]) -> None:
        self.add(Message(role), pieces)

    def answer(self, call_id: str, result: Iterable[Piece]) -> None:
        self.add(Message("tool", call_id=call_id), result)

    def messages(self) -> tuple[Message, ...]:
        """Raises `RequestError` for an unreadable part that no note can stand for."""
        messages = tuple(t.message() if isinstance(t, _AssistantTurn) else t for t in self._turns)
        if self._errors and (refused := essential_messages(messages) & self._errors.keys()):
            raise self._errors[min(refused)]
        return messages


def _assemble(pieces: Iterable[Piece]) -> tuple[str, tuple[Picture, ...]]:
    """A newline parts neighbouring texts. Nothing is put around a picture."""
    texts, pictures, length, gap = [], [], 0, ""
    for piece in pieces:
        if isinstance(piece, Picture):
            pictures.append(structs.replace(piece, at=length))
            gap = ""
        else:
            text = (
                piece if isinstance(piece, str) else omission_note(piece.what, "it cannot be read")
            )
            texts.append(gap + text)
            length, gap = length + len(texts[-1]), "\n"
    return "".join(texts), tuple(pictures)


def as_text(pieces: Iterable[Piece]) -> str:
    """For what the model said in the past, where a note stands for all that is not text."""
    omitted = omission_note("An image", "your own turns hold only text")
    return _assemble(omitted if isinstance(piece, Picture) else piece for piece in pieces)[0]


def only_text(pieces: Iterable[Piece]) -> str:
    """For the places that refuse all but text, such as Anthropic's `system`."""
    texts = []
    for piece in pieces:
        if isinstance(piece, UnreadablePart):
            raise piece.error
        if isinstance(piece, Picture):
            reason = "a picture cannot stand here; send it in a user's message or a tool's result"
            raise invalid(piece.param, reason, code="unsupported_content")
        texts.append(piece)
    return "\n".join(texts)


def unreadable(path: str, kind: str) -> UnreadablePart:
    reason = f"only text and pictures are supported, and this part is of type {quote(kind)}"
    error = invalid(path, reason, code="unsupported_content")
    return UnreadablePart(f"A part of type {quote(kind)}", error)


def seal(reasoning: str) -> str:
    """Reasoning in a field that a client only sends back. It is encoded, and not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str | None, path: str) -> str | None:
    """The reasoning, unless another server wrote the field."""
    if not sealed or not sealed.startswith(_SEAL):
        return None
    with contextlib.suppress(ValueError):
        return base64.b64decode(sealed.removeprefix(_SEAL), validate=True).decode()
    raise invalid(path, "it has been altered")


def define_tool(tool: Tool) -> str:
    """The text that shows a deferred tool to the model, at the place where it is loaded."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    signature = dump({key: value for key, value in fields.items() if value is not None}).decode()
    return f"You can now call this tool, like the others: {signature}"
