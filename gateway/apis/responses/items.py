"""The items of a conversation: their ids, their types, and which of them outlast a compaction.

In a compaction the model sums up the conversation, and its summary stands for most of the items.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from tailrace.gateway.http.bodies import Json, convert, dump, missing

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

SUMMARY_REQUEST = (
    "This conversation is about to be replaced by a summary, from which you will go on. Write that "
    "summary now, and nothing else. Say what the user wants, what has been done and found so far, "
    "and what is left to do. Keep the names, paths, figures and decisions that you will need."
)
SUMMARY_PREFACE = "The conversation so far has been replaced by this summary of it:"
COMPACTION_TRIGGER = "compaction_trigger"
PlacedItem = tuple[str, Json]
"""An item, after its path in the request."""
_USER_BYTES = 4096  # So few that even a small context gains room.


class ItemHeader(Struct):
    """The fields that any item may have."""

    type: str | None = None
    id: str | None = None


def item_id(kind: str, job_id: str, side: Literal["i", "o"], index: int) -> str:
    """The id names the response that holds the item, so references need no index."""
    return f"{_PREFIXES.get(kind, 'item')}_{job_id}_{side}{index}"


def job_of_item(reference: str) -> str | None:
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


def is_instruction(item: Json) -> bool:
    """Instructions and settings, which hold for all the turns after them."""
    if item["type"] == "message":
        return item.get("role") in ("system", "developer")
    return item["type"] in ("additional_tools", "configuration_update")


def retained_items(items: Sequence[PlacedItem]) -> list[PlacedItem]:
    """What a summary does not replace: instructions, settings and the user's latest messages."""
    kept, room = [], _USER_BYTES
    for path, item in reversed(items):
        if is_users := item["type"] == "message" and item.get("role") == "user":
            room -= len(dump(item))
        if is_instruction(item) or (is_users and room >= 0):
            kept.append((path, item))
    return kept[::-1]


def drop_compacted(items: Sequence[PlacedItem]) -> Sequence[PlacedItem]:
    """Leave out what a summary has replaced, which a chain of stored responses still holds."""
    is_answered = False
    for index in reversed(range(len(items))):
        item = items[index][1]
        if item["type"] == COMPACTION_TRIGGER and is_answered:
            return [*retained_items(items[:index]), *items[index + 1 :]]
        is_answered |= item["type"] == "compaction" and item.get("status") != "incomplete"
    return items
