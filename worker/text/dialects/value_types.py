"""What a tool's schema says about one value, for dialects that write strings without quotes.

Schemas come from clients and need not be valid, so nothing here raises.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$comment", "$defs", "definitions", "strict"}
)
_TYPES = frozenset({"string", "number", "boolean", "null", "array", "object"})
_INDEX = re.compile("0|[1-9][0-9]{0,8}")
_MAX_BRANCHES = 256
_WORDS = frozenset({"null", "none", "true", "false"})


@dataclass(frozen=True)
class ValueType:
    """The JSON types that a value may have, and whether raw text can express it."""

    types: frozenset[str]  # An integer counts as a number.
    any_string: bool  # Every string is valid, so one that looks like a number stays a string.
    free: bool  # Whatever raw text is written, it is read as a valid value.
    choices: tuple[str | None, ...]  # All of the valid values, if raw text tells them apart.

    @property
    def needs_json(self) -> bool:
        """Only JSON, with its quotes, can be held to this schema."""
        return not self.free and not self.choices


ANY = ValueType(_TYPES, any_string=False, free=True, choices=())


def argument_type(root: Any, key: str) -> ValueType:
    objects = [branch for branch, _ in branches(root, root)]
    found = [x["properties"][key] for x in objects if key in as_mapping(x.get("properties"))]
    found = found or [x["additionalProperties"] for x in objects if "additionalProperties" in x]
    return value_type({"anyOf": found}, root) if found else ANY


def value_type(schema: Any, root: Any) -> ValueType:
    types: set[str] = set()
    choices: list[Any] = []
    any_string, free, finite = False, True, True
    for branch, whole in branches(schema, root):
        keywords = branch.keys() - ANNOTATIONS
        if whole and not keywords:
            return ANY
        own = _types(branch)
        plain = whole and keywords == {"type"}
        types |= own
        any_string |= plain and "string" in own
        free &= plain and not own & {"array", "object"}
        if plain and own == {"null"}:
            choices.append(None)
        elif whole and keywords - {"type"} in ({"enum"}, {"const"}):
            choices += [value for value in listed_values(branch) if _type_of(value) in own]
        else:
            finite = False
    finite &= all(x is None or (isinstance(x, str) and _reads_back(x, types)) for x in choices)
    return ValueType(
        frozenset(types or _TYPES), any_string, free and any_string, tuple(choices) * finite
    )


def resolve(reference: Any, root: Any) -> Any:
    """The schema that a local `$ref` names, or `None`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in reference_steps(reference):
        if isinstance(root, list) and _INDEX.fullmatch(step) and int(step) < len(root):
            root = root[int(step)]
        else:
            root = as_mapping(root).get(step)
    return root


def reference_steps(reference: str) -> tuple[str, ...]:
    """The keys and indices that a local `$ref` follows."""
    return tuple(x.replace("~1", "/").replace("~0", "~") for x in unquote(reference).split("/")[1:])


def branches(schema: Any, root: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    """The schemas that a value may match, each with whether matching it is enough."""
    pending = [(schema, True)]
    for _ in range(_MAX_BRANCHES):  # References can form a loop.
        if not pending:
            return
        schema, whole = pending.pop()
        branch = as_mapping(schema)
        parts = [resolve(branch["$ref"], root)] if "$ref" in branch else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            parts += branch[keyword] if isinstance(branch.get(keyword), list) else []
        keywords = branch.keys() - ANNOTATIONS
        if not parts or keywords & {"type", "enum", "const", "properties"}:
            yield branch, whole and not parts and (schema is True or isinstance(schema, dict))
        if parts and ("type" not in branch or branch["type"] == "object"):
            enough = keywords == {"anyOf"} or (len(keywords) == 1 and len(parts) == 1)
            pending += [(part, whole and enough) for part in reversed(parts)]
    yield {}, False


def _types(branch: dict[str, Any]) -> frozenset[str]:
    if known := _TYPES & {"number" if x == "integer" else str(x) for x in stated_types(branch)}:
        return known
    if values := listed_values(branch):
        return frozenset(map(_type_of, values))
    return frozenset({"object"}) if "properties" in branch else _TYPES


def stated_types(schema: dict[str, Any], *default: str) -> list[Any]:
    stated = schema.get("type", list(default))
    return stated if isinstance(stated, list) else [stated]


def listed_values(branch: dict[str, Any]) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def _reads_back(text: str, types: set[str]) -> bool:
    """Whether a string, written raw, is sure to be read as that string."""
    if "<" in text or not types <= {"string", "null"}:
        return False
    return "null" not in types or text.strip().lower() not in _WORDS


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
