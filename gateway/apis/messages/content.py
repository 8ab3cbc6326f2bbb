"""Anthropic's `system` and `messages`, as a job's messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct

from tailrace.gateway.apis.messages.arguments import written
from tailrace.gateway.apis.steering import drop_billing_header
from tailrace.gateway.apis.turns import Piece, Turns, only_text, unsupported_part
from tailrace.gateway.bodies import Json, Kinds, convert, described_as, invalid, missing
from tailrace.protocol.jobs import Message, Picture, ToolCall

Content = str | list[Annotated[Json, described_as("ContentBlock")]]


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Block(Struct):
    type: str


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class _ToolReference(Struct):
    tool_name: str


class _Source(Struct):
    type: str
    data: str = ""
    content: Content = ""
    url: str | None = None


class _Image(Struct):
    source: _Source


class _Document(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: Content


BLOCKS: Kinds = {
    "text": _Text,
    "image": _Image,
    "thinking": _Thinking,
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
    "tool_reference": _ToolReference,
    "document": _Document,
    "search_result": _SearchResult,
    "redacted_thinking|[a-z_]+_tool_(use|result)": _Block,
}


def read_messages(system: Content, messages: Sequence[Turn]) -> tuple[Message, ...]:
    turns = Turns()
    if text := drop_billing_header(only_text(_read(system, "system"))):
        turns.say("system", [text])
    for index, message in enumerate(messages):
        path = f"messages[{index}].content"
        if message.role == "assistant":
            _read_assistant(turns, message.content, path)
        elif message.role == "user":
            _read_user(turns, message.content, path)
        else:
            turns.say("system", _read(message.content, path))
    return turns.messages()


def _read_assistant(turns: Turns, content: Content, path: str) -> None:
    turn = turns.assistant
    for kind, block, at in _blocks(content, path):
        if kind == "thinking":
            turn.reasoning.append(convert(block, _Thinking, at).thinking)
        elif kind == "tool_use":
            use = convert(block, _ToolUse, at)
            turn.calls.append(ToolCall(use.id, use.name, written(use.input)))
        elif not _is_anthropics_own(kind):
            turn.texts.append(only_text(_pieces(kind, block, at)))


def _is_anthropics_own(kind: str) -> bool:
    """Encrypted reasoning and the work of hosted tools, from turns that Anthropic served."""
    return kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result"))


def _read_user(turns: Turns, content: Content, path: str) -> None:
    """Results go first, because templates look for them straight after their calls."""
    said: list[Piece] = []
    for kind, block, at in _blocks(content, path):
        if kind == "tool_result":
            result = convert(block, _ToolResult, at)
            pieces = _read(result.content or "", f"{at}.content")
            turns.answer(result.tool_use_id, _as_error(pieces) if result.is_error else pieces)
        else:
            said += _pieces(kind, block, at)
    if said or not content:
        turns.say("user", said)


def _as_error(pieces: list[Piece]) -> list[Piece]:
    first, *rest = pieces
    if isinstance(first, Picture):
        return ["Error: ", *pieces]
    return pieces if first.startswith("Error") else [f"Error: {first}", *rest]


def _blocks(content: Content, path: str) -> Iterator[tuple[str, Json, str]]:
    if isinstance(content, str):
        yield "text", {"text": content}, path
        return
    for index, block in enumerate(content):
        at = f"{path}[{index}]"
        yield convert(block, _Block, at).type, block, at


def _read(content: Content, path: str) -> list[Piece]:
    return [piece for block in _blocks(content, path) for piece in _pieces(*block)]


def _pieces(kind: str, block: Json, at: str) -> list[Piece]:
    if kind == "text":
        return [convert(block, _Text, at).text]
    if kind == "image":
        return [Picture(_link(convert(block, _Image, at).source, f"{at}.source"), at)]
    if kind == "tool_reference":
        return [f"Tool: {convert(block, _ToolReference, at).tool_name}"]
    if kind == "search_result":
        result = convert(block, _SearchResult, at)
        return [result.title, result.source, *(_read(result.content, f"{at}.content") or [""])]
    if kind == "document":
        document = convert(block, _Document, at)
        source = document.source
        if source.type in ("text", "content"):
            body = _read(source.data or source.content, f"{at}.source.content")
            heading = filter(None, (document.title, document.context))
            return [*heading, *([] if body == [""] else body)] or [""]
    if kind in ("thinking", "tool_use", "tool_result"):
        role = "a user" if kind == "tool_result" else "an assistant"
        raise invalid(at, f"a '{kind}' block belongs in {role} message")
    raise unsupported_part(at, kind)


def _link(source: _Source, at: str) -> str:
    if source.type == "base64":
        return f"data:;base64,{source.data}"
    if source.type != "url":
        raise invalid(f"{at}.type", "expected 'base64' or 'url'", code="unsupported_content")
    if source.url is None:
        raise missing(f"{at}.url")
    return source.url
