"""Compaction: the model sums up a conversation, and its summary stands for most of the items."""

from __future__ import annotations

from collections.abc import Sequence

from tailrace.gateway.bodies import Json, dump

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


def is_standing(item: Json) -> bool:
    """Instructions and settings, which hold for all the turns after them."""
    if item["type"] == "message":
        return item.get("role") in ("system", "developer")
    return item["type"] in ("additional_tools", "configuration_update")


def retained(items: Sequence[PlacedItem]) -> list[PlacedItem]:
    """What a summary does not replace: instructions, settings and the user's latest messages."""
    kept, room = [], _USER_BYTES
    for path, item in reversed(items):
        if is_users := item["type"] == "message" and item.get("role") == "user":
            room -= len(dump(item))
        if is_standing(item) or (is_users and room >= 0):
            kept.append((path, item))
    return kept[::-1]


def compacted(items: Sequence[PlacedItem]) -> Sequence[PlacedItem]:
    """A chain of responses still holds all the items before a trigger that was answered."""
    is_answered = False
    for index in reversed(range(len(items))):
        item = items[index][1]
        if item["type"] == COMPACTION_TRIGGER and is_answered:
            return [*retained(items[:index]), *items[index + 1 :]]
        is_answered |= item["type"] == "compaction" and item.get("status") != "incomplete"
    return items
