"""Items as they are stored and sent back: their ids and their types."""

from __future__ import annotations

import re
from typing import Literal

from msgspec import Struct

from tailrace.gateway.bodies import Json, convert, missing

_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "shell_call": "sh",
    "local_shell_call": "lsh",
    "apply_patch_call": "apc",
    "tool_search_call": "tsc",
    "compaction": "cmp",
}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_[io][0-9]+")


class ItemHeader(Struct):
    type: str | None = None
    id: str | None = None


def item_id(kind: str, job_id: str, side: Literal["i", "o"], index: int) -> str:
    """The id names the response that holds the item, so references need no index."""
    return f"{_PREFIXES.get(kind, 'item')}_{job_id}_{side}{index}"


def home_of(reference: str) -> str | None:
    found = _ITEM_ID.fullmatch(reference)
    return found[1] if found else None


def typed(item: Json, path: str) -> Json:
    """The item with its type, which messages and references may leave out."""
    head = convert(item, ItemHeader, path)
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
