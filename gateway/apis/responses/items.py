"""The items of `input`, as a job's messages."""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from tailrace.gateway.apis.responses.freeform import as_arguments
from tailrace.gateway.apis.responses.tools import Origin, flat_name
from tailrace.gateway.apis.turns import Piece, Turns, only_text, unsupported_part
from tailrace.gateway.bodies import Json, Kinds, convert, dump, invalid, missing, quote
from tailrace.protocol.jobs import Message, Picture, ToolCall

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_[io][0-9]+")
_SEAL = "tailrace.1."

# What hosted tools did in turns that OpenAI served.
_HOSTED = frozenset(
    {
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_call",
        "mcp_list_tools",
        "web_search_call",
    }
)


class _Head(Struct):
    type: str | None = None
    id: str | None = None


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None


class _Reasoning(Struct):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""


class _Result(Struct):
    call_id: str
    output: str | list[_Part] | None = None


ITEMS: Kinds = {
    None: _Message,
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call|custom_tool_call": _Call,
    "function_call_output|custom_tool_call_output": _Result,
    "|".join(["item_reference", *sorted(_HOSTED)]): _Head,
}


def item_id(kind: str, job_id: str, side: Literal["i", "o"], index: int) -> str:
    """The id names the response that holds the item, so references need no index."""
    return f"{_PREFIXES.get(kind, 'item')}_{job_id}_{side}{index}"


def home_of(reference: str) -> str | None:
    found = _ITEM_ID.fullmatch(reference)
    return found[1] if found else None


def seal(reasoning: str) -> str:
    """`encrypted_content`, which is only encoded: the same client gets the text in the clear."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def typed(item: Json, path: str) -> Json:
    """The item with its type, which messages and references may leave out."""
    head = convert(item, _Head, path)
    kind = head.type or ("item_reference" if head.id and "role" not in item else "message")
    if kind == "item_reference" and head.id is None:
        raise missing(f"{path}.id")
    return item | {"type": kind}


def listed(item: Json, job_id: str, index: int) -> Json:
    """An input item in the full form that `input_items` returns."""
    item = item | {
        "id": item.get("id") or item_id(item["type"], job_id, "i", index),
        "status": item.get("status") or "completed",
    }
    if item["type"] == "message" and not isinstance(item.get("content"), list):
        part: Json = {"type": "input_text", "text": item.get("content") or ""}
        if item["role"] == "assistant":
            part |= {"type": "output_text", "annotations": []}
        item["content"] = [part]
    return item


def read_items(
    instructions: str | None, items: Iterable[tuple[str, Json]], origins: Mapping[str, Origin]
) -> tuple[Message, ...]:
    """Each item comes with its path. References are left for whoever can look them up."""
    turns = Turns()
    if instructions:
        turns.say("system", [instructions])
    previous = None
    for path, item in items:
        kind = item["type"]
        if kind == "message":
            message = convert(item, _Message, path)
            pieces = _pieces(message.content, f"{path}.content")
            if message.role != "assistant":
                turns.say(message.role, pieces)
            elif previous == "message" and turns.assistant.texts:
                turns.assistant.texts += ["\n\n", only_text(pieces)]
            else:
                turns.assistant.texts.append(only_text(pieces))
        elif kind == "reasoning":
            if text := _reasoning(convert(item, _Reasoning, path), path):
                turns.assistant.reasoning.append(text)
        elif kind in ("function_call", "custom_tool_call"):
            turns.assistant.calls.append(_call(kind, convert(item, _Call, path), origins))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = convert(item, _Result, path)
            turns.answer(result.call_id, _pieces(result.output, f"{path}.output"))
        elif kind != "item_reference" and kind not in _HOSTED:
            reason = f"items of type {quote(kind)} are not supported"
            raise invalid(path, reason, code="unsupported_content")
        previous = kind
    return turns.messages()


def _call(kind: str, call: _Call, origins: Mapping[str, Origin]) -> ToolCall:
    arguments = as_arguments(call.input) if kind == "custom_tool_call" else call.arguments
    if not isinstance(arguments, str):
        arguments = dump(arguments).decode()
    return ToolCall(call.call_id, flat_name(origins, call.name, call.namespace), arguments)


def _reasoning(item: _Reasoning, path: str) -> str:
    if item.content:
        return only_text(_pieces(item.content, f"{path}.content"))
    if item.encrypted_content and item.encrypted_content.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            encoded = item.encrypted_content.removeprefix(_SEAL)
            return base64.b64decode(encoded, validate=True).decode()
        raise invalid(f"{path}.encrypted_content", "it has been altered")
    return only_text(_pieces(item.summary, f"{path}.summary"))


def _pieces(content: str | list[_Part] | None, path: str) -> list[Piece]:
    if not isinstance(content, list):
        return [content or ""]
    return [_piece(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _piece(part: _Part, path: str) -> Piece:
    if part.type == "input_image":
        if part.image_url is not None:
            return Picture(part.image_url, path)
        if part.file_id is None:
            raise missing(f"{path}.image_url")
        reason = "a picture cannot come from a file; send it in 'image_url'"
        raise invalid(f"{path}.file_id", reason, code="unsupported_content")
    if part.type == "refusal":
        return part.refusal or ""
    if not part.type.endswith("text"):
        raise unsupported_part(path, part.type)
    if part.text is None:
        raise missing(f"{path}.text")
    return part.text
