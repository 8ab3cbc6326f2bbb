"""OpenAI's `messages`, its `tools`, and the fields that say how to render them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tailrace.gateway.apis.prompting import Prompting
from tailrace.gateway.apis.steering import ToolName, drop_billing_header, make_tool
from tailrace.gateway.apis.turns import Piece, assemble, only_text, unsupported_part
from tailrace.gateway.apis.unsupported import (
    NEUTRAL_VALUES_IN_CHAT,
    refuse_unsupported,
    unsupported,
)
from tailrace.gateway.bodies import Json, convert, dump, invalid, missing
from tailrace.protocol.jobs import Chat, Message, Picture, Tool, ToolCall


class _Link(Struct):
    url: str


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Link | str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None  # DeepSeek's and Mistral's way to continue the final message.
    partial: bool | None = None  # Moonshot's.
    tools: Any = None  # SGLang's.
    audio: Any = None
    images: Any = None  # Ollama's place for pictures.
    function_call: Any = None


class _Declaration(Struct):
    name: ToolName
    description: Any = None
    parameters: Any = None
    strict: bool | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Declaration | None = None


class Conversation(Prompting, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: tuple[_Tool, ...] = ()


def parse_chat(fields: Json) -> Chat:
    refuse_unsupported(fields, NEUTRAL_VALUES_IN_CHAT)
    body = convert(fields, Conversation)
    last = body.messages[-1]
    continues = body.continue_final_message or bool(last.prefix or last.partial)
    if continues and body.add_generation_prompt:
        raise invalid("continue_final_message", "it cannot go with 'add_generation_prompt'")
    messages = [_message(m, f"messages[{i}]") for i, m in enumerate(body.messages)]
    if messages[0].role == "system" and not messages[0].pictures:
        messages[0] = structs.replace(messages[0], content=drop_billing_header(messages[0].content))
    chat = Chat(
        messages=tuple(messages),
        add_generation_prompt=not continues and body.add_generation_prompt is not False,
        continue_final_message=continues,
        tools=tuple(_tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools)),
    )
    return body.apply(chat)


def _tool(tool: _Tool, path: str) -> Tool:
    if tool.type != "function":
        raise unsupported(f"{path}.type", "must be 'function'; /v1/responses has other kinds")
    if (f := tool.function) is None:
        raise missing(f"{path}.function")
    return make_tool(f.name, f.description, f.parameters, f.strict, f"{path}.function.parameters")


def _message(message: _Message, path: str) -> Message:
    if message.audio is not None:
        raise unsupported(f"{path}.audio", "is not supported; send text or pictures")
    if message.images:
        raise unsupported(f"{path}.images", "is not supported; send 'image_url' parts in 'content'")
    if message.function_call is not None:
        raise unsupported(f"{path}.function_call", "is not supported; use 'tool_calls'")
    if message.tools:
        raise unsupported(
            f"{path}.tools", "is not supported; declare them in the top-level 'tools'"
        )
    if message.content is None and message.role not in ("assistant", "tool"):
        raise missing(f"{path}.content")
    pieces: list[Piece]
    if isinstance(parts := message.content, list):
        pieces = [_piece(part, f"{path}.content[{i}]") for i, part in enumerate(parts)]
    else:
        pieces = [parts or ""]
    content, pictures = assemble([only_text(pieces)] if message.role == "assistant" else pieces)
    return Message(
        role=message.role,
        content=content or message.refusal or "",
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        calls=tuple(map(_call, message.tool_calls or ())),
        call_id=message.tool_call_id,
        pictures=pictures,
    )


def _piece(part: _Part, path: str) -> Piece:
    if part.type in ("image_url", "input_image"):
        if (link := part.image_url) is None:
            raise missing(f"{path}.image_url")
        return Picture(link if isinstance(link, str) else link.url, path)
    if part.type in ("text", "input_text", "output_text"):
        field, text = "text", part.text
    elif part.type == "refusal":
        field, text = "refusal", part.refusal
    else:
        raise unsupported_part(path, part.type)
    if text is None:
        raise missing(f"{path}.{field}")
    return text


def _call(call: _ToolCall) -> ToolCall:
    arguments = call.function.arguments
    if not isinstance(arguments, str):
        arguments = dump(arguments or {}).decode()
    return ToolCall(id=call.id or "", name=call.function.name, arguments=arguments)
