"""What every API puts into a prompt: messages, tools, and the options of thinking."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field, structs

from tailrace.gateway.http.bodies import dump, invalid, is_deeper, quote
from tailrace.gateway.http.limits import MAX_DEPTH, MAX_NAME_LENGTH
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import (
    Chat,
    ImageRef,
    Message,
    Tool,
    ToolCall,
    essential_messages,
    omission_note,
)

ToolName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Effort = Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")]  # A template writes it into the prompt.
Budget = Annotated[int, Meta(ge=-1)]
Verbosity = Literal["low", "medium", "high"]
T = TypeVar("T")

_BILLING_HEADER = "x-anthropic-billing-header:"
# No open model has a setting for this, so it is told in words. `medium` is how it talks anyway.
_LENGTHS = {
    "low": "Keep your answers brief, and leave out what was not asked for.",
    "high": "Give thorough and detailed answers, with explanations.",
}
_OPAQUE_PREFIX = "tailrace.1."


class ThinkingOptions(Struct, frozen=True):
    """The `thinking` field, as Anthropic and others have it."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] | None = None
    enable: bool | None = None
    budget_tokens: Budget | None = None

    @property
    def switch(self) -> bool | None:
        return self.enable if self.type is None else self.type != "disabled"


class ReasoningOptions(Struct, frozen=True):
    """OpenAI's `reasoning`, with OpenRouter's `enabled` and `max_tokens`."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class PromptOptions(Struct, kw_only=True):
    """The fields for thinking and verbosity, under each server's names for them."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: ThinkingOptions | bool = ThinkingOptions()
    reasoning: ReasoningOptions | bool = ReasoningOptions()
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    verbosity: Verbosity | None = None

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self._reasoning.effort

    @property
    def budget(self) -> int | None:
        return _first(
            self.thinking_token_budget,
            self._thinking.budget_tokens,
            self._reasoning.max_tokens,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget_tokens,
        )

    def apply(self, chat: Chat) -> Chat:
        by_effort = None if self.effort is None else self.effort != "none"
        by_template = self.chat_template_kwargs.get("enable_thinking")
        thinking = _first(
            by_template if isinstance(by_template, bool) else None,
            self.enable_thinking,
            self._thinking.switch,
            self._reasoning.enabled,
            by_effort,
            True if self._reasoning.max_tokens else None,
        )
        messages = list(chat.messages)
        if self._reasoning.context == "current_turn":
            start = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
            messages[:start] = [structs.replace(m, reasoning=None) for m in messages[:start]]
        if instruction := _LENGTHS.get(self.verbosity or ""):
            messages.insert(_count_instructions(messages), Message("system", instruction))
        return structs.replace(
            chat,
            messages=tuple(messages),
            template_kwargs=self.chat_template_kwargs,
            thinking=thinking,
            reasoning_effort=self.effort if by_effort else None,
        )

    @property
    def _thinking(self) -> ThinkingOptions:
        given = self.thinking
        return ThinkingOptions(enable=given) if isinstance(given, bool) else given

    @property
    def _reasoning(self) -> ReasoningOptions:
        given = self.reasoning
        return ReasoningOptions(enabled=given) if isinstance(given, bool) else given


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _count_instructions(messages: Sequence[Message]) -> int:
    """How many system messages there are at the top."""
    others = (i for i, m in enumerate(messages) if m.role not in ("system", "developer"))
    return next(others, len(messages))


class UnreadablePart(Struct, frozen=True):
    """A part such as audio or a PDF. In the history it becomes a note, and elsewhere an error."""

    what: str  # As the note names it, such as "A PDF".
    error: RequestError


Piece = str | ImageRef | UnreadablePart


class _AssistantTurn(Struct):
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []

    def message(self) -> Message:
        reasoning = "".join(self.reasoning) or None
        return Message("assistant", "".join(self.texts), None, reasoning, tuple(self.calls))


class MessageBuilder:
    """Builds a job's messages from texts, images and parts that cannot be read.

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
        text, images = _assemble(pieces)
        self._turns.append(structs.replace(message, content=text, images=images))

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


def _assemble(pieces: Iterable[Piece]) -> tuple[str, tuple[ImageRef, ...]]:
    """Join the texts with newlines, and note where each image stands among them."""
    texts, images, length, gap = [], [], 0, ""
    for piece in pieces:
        if isinstance(piece, ImageRef):
            images.append(structs.replace(piece, at=length))
            gap = ""
        else:
            if isinstance(piece, UnreadablePart):
                piece = omission_note(piece.what, "it cannot be read")
            texts.append(gap + piece)
            length, gap = length + len(texts[-1]), "\n"
    return "".join(texts), tuple(images)


def as_text(pieces: Iterable[Piece]) -> str:
    """For what the model said in the past, where a note stands for all that is not text."""
    omitted = omission_note("An image", "your own turns hold only text")
    return _assemble(omitted if isinstance(piece, ImageRef) else piece for piece in pieces)[0]


def only_text(pieces: Iterable[Piece]) -> str:
    """For the places that refuse all but text, such as Anthropic's `system`."""
    texts = []
    for piece in pieces:
        if isinstance(piece, UnreadablePart):
            raise piece.error
        if isinstance(piece, ImageRef):
            reason = "an image cannot stand here; send it in a user's message or a tool's result"
            raise invalid(piece.param, reason, code="unsupported_content")
        texts.append(piece)
    return "\n".join(texts)


def unreadable(path: str, kind: str) -> UnreadablePart:
    reason = f"only text and images are supported, and this part is of type {quote(kind)}"
    error = invalid(path, reason, code="unsupported_content")
    return UnreadablePart(f"A part of type {quote(kind)}", error)


def encode_opaque(reasoning: str) -> str:
    """Reasoning in a field that a client only sends back. It is encoded, and not encrypted."""
    return _OPAQUE_PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_opaque(opaque: str | None, path: str) -> str | None:
    """The reasoning, unless another server wrote the field."""
    if not opaque or not opaque.startswith(_OPAQUE_PREFIX):
        return None
    with contextlib.suppress(ValueError):
        return base64.b64decode(opaque.removeprefix(_OPAQUE_PREFIX), validate=True).decode()
    raise invalid(path, "it has been altered")


def make_tool(
    name: str, description: object, schema: object, strict: bool | None, path: str
) -> Tool:
    """A schema that a template could not walk reaches the model as text, unless it is strict."""
    text = None if description is None else as_text_or_json(description)
    if isinstance(schema, dict) and not is_deeper(schema, MAX_DEPTH):
        return Tool(name, text, schema, bool(strict))
    if not schema or schema is True:
        return Tool(name, text, None, bool(strict))
    if strict:
        raise invalid(path, f"a strict schema is an object, nested {MAX_DEPTH} deep at most")
    text = f"{text or ''}\n\nThe schema of the arguments: {as_text_or_json(schema)}".lstrip()
    return Tool(name, text, {"type": "object"})


def as_text_or_json(value: object) -> str:
    """A field that clients send either as text or as the JSON value that the text would hold."""
    return value if isinstance(value, str) else dump(value).decode()


def define_tool(tool: Tool) -> str:
    """The text that shows a deferred tool to the model, at the place where it is loaded."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    signature = dump({key: value for key, value in fields.items() if value is not None}).decode()
    return f"You can now call this tool, like the others: {signature}"


def drop_billing_header(system: str) -> str:
    """Claude Code's first line differs in each request, so no prefix would ever be reused."""
    return system.partition("\n")[2] if system.startswith(_BILLING_HEADER) else system
