"""Grammar rules for a call's arguments, in each of the ways that dialects write them.

What a dialect's own syntax cannot hold to a schema is written as JSON, which the parser takes
wherever arguments or a value may stand.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Tool
from tailrace.worker.text.dialects.dialect import (
    BraceSyntax,
    KeywordSyntax,
    NamedCallSyntax,
    PairSyntax,
    to_json,
)
from tailrace.worker.text.dialects.value_types import (
    ANNOTATIONS,
    argument_type,
    resolve,
    stated_types,
    value_type,
)
from tailrace.worker.text.grammar.lark import LarkBuilder, quote
from tailrace.worker.text.grammar.schemas import json_rule

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_BARE_KEY = re.compile(r"[\w$.@-]+")
_FREE_KEY = r"/[\w$.@-]{1,128}/"
_MAX_REPEATS = 64
_PYTHON_LITERALS = {
    "string": r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/""",
    "boolean": '"True" | "False"',
    "null": '"None"',
}


class _Inexpressible(Exception):
    """The dialect's own syntax cannot be held to the schema."""


def arguments_rule(
    lark: LarkBuilder, named: NamedCallSyntax | None, tool: Tool, *, enforced: bool
) -> str:
    schema, as_json = _enforceable(tool) if enforced else (_ANY_OBJECT, json_rule(_ANY_OBJECT))
    with contextlib.suppress(_Inexpressible, RequestError, RecursionError):
        match named and named.arguments:
            case PairSyntax() as pairs:
                return _pairs(lark, pairs, schema)
            case BraceSyntax(mark):
                return _BraceRules(lark, mark, schema).value(schema)
            case KeywordSyntax(python):
                return _keyword_arguments(lark, schema, python=python)
    return lark.rule(as_json)


def _enforceable(tool: Tool) -> tuple[dict[str, Any], str]:
    schema = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
    try:
        if "object" not in stated_types(schema, "object"):
            raise RequestError("The keyword `type` of its parameters must be `object`.")
        schema = {**schema, "type": "object"}
        return schema, json_rule(schema)
    except RequestError as error:
        if tool.strict:
            message = f"The tool `{tool.name}` cannot be strict. {error}"
            raise RequestError(message, param="tools", code="invalid_schema") from error
        return _ANY_OBJECT, json_rule(_ANY_OBJECT)


def _pairs(lark: LarkBuilder, pairs: PairSyntax, root: dict[str, Any]) -> str:
    schema = _referred(root)
    members = _members(schema)
    if members is None:
        tail = _pair_value(lark, pairs, root, "", schema.get("additionalProperties", True))
        return lark.rule(f"({lark.literal(pairs.key)} {_FREE_KEY} {tail})*")
    items = []
    for key, part, required in members:
        if not _BARE_KEY.fullmatch(key):
            raise _Inexpressible
        pair = f"{lark.literal(pairs.key + key)} {_pair_value(lark, pairs, root, key, part)}"
        items.append(lark.rule(pair) + ("" if required else "?"))
    return lark.rule(" ".join(items))


def _pair_value(
    lark: LarkBuilder, pairs: PairSyntax, root: dict[str, Any], key: str, schema: Any
) -> str:
    """All that follows a key."""
    allowed = argument_type(root, key)
    raw = lark.literal(pairs.value + pairs.frame)
    typed = lark.literal((pairs.json_value or pairs.value) + pairs.frame)
    end = pairs.frame + pairs.end
    options = [
        f"{typed} {lark.literal('null' + end)}" if x is None else f"{raw} {lark.literal(x + end)}"
        for x in allowed.choices
    ]
    if allowed.free:
        options = [f"{raw} {lark.until(pairs.end)}"]
    if allowed.needs_json or (allowed.free and pairs.json_value and allowed.types != {"string"}):
        options.append(f"{typed} {_json(lark, schema, root)} {lark.literal(end)}")
    return f"{lark.either(options)} {lark.literal(pairs.gap)}"


def _keyword_arguments(lark: LarkBuilder, root: dict[str, Any], *, python: bool) -> str:
    def value(part: Any) -> str:
        return lark.either([_json(lark, part, root), *(_in_python(part, root) if python else [])])

    schema = _referred(root)
    members = _members(schema)
    if members is None:
        pair = f'{_FREE_KEY} "=" {value(schema.get("additionalProperties", True))}'
        return lark.rule(f'({pair} (", " {pair})*)?')
    if not all(_BARE_KEY.fullmatch(key) for key, _, _ in members):
        raise _Inexpressible
    pairs = [(f"{quote(key + '=')} {value(part)}", required) for key, part, required in members]
    return _joined(lark, pairs, ", ")


def _in_python(schema: Any, root: dict[str, Any]) -> list[str]:
    """Valid values that Python spells otherwise than JSON, where it is plain which those are."""
    if choices := value_type(schema, root).choices:
        return [quote(repr(choice)) for choice in choices]
    if (keywords := _keywords(schema)) == set():
        return list(_PYTHON_LITERALS.values())
    if keywords == {"anyOf"}:
        return [literal for part in schema["anyOf"] for literal in _in_python(part, root)]
    kinds = stated_types(schema) if keywords == {"type"} else []
    return [literal for kind, literal in _PYTHON_LITERALS.items() if kind in kinds]


class _BraceRules:
    def __init__(self, lark: LarkBuilder, mark: str, root: dict[str, Any]) -> None:
        self._lark = lark
        self._mark = mark
        self._root = root
        self._recursive: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        lark = self._lark
        if (keywords := _keywords(schema)) is None:
            raise _Inexpressible
        if not keywords:
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            return self._once("", {"type": kinds})
        kind = schema.get("type")
        if keywords == {"$ref"} or (schema is self._root and keywords == {"$ref", "type"}):
            target = resolve(schema["$ref"], self._root)
            if schema is not self._root or _is_object(target):
                return self._once(schema["$ref"], target)
        if keywords == {"anyOf"}:
            return lark.either([self.value(part) for part in schema["anyOf"]])
        if choices := value_type(schema, self._root).choices:
            return lark.either(self._constant(choice) for choice in choices)
        if isinstance(kind, list) and not keywords & {"enum", "const"}:
            return lark.either([self.value({**schema, "type": one}) for one in kind])
        if kind == "string" and keywords == {"type"}:
            return lark.rule(f"{lark.literal(self._mark)} {lark.until(self._mark)}")
        if kind == "object" and keywords <= _OBJECT_KEYWORDS:
            return self._object(schema)
        if kind == "array" and keywords <= _ARRAY_KEYWORDS:
            return self._array(schema)
        return _json(lark, schema, self._root)

    def _once(self, reference: str, schema: Any) -> str:
        """A rule that may refer to itself."""
        if reference not in self._recursive:
            name = self._recursive[reference] = self._lark.new_name()
            body = '""'  # A grammar must define every name, even one that it no longer uses.
            try:
                body = self.value(schema)
            finally:
                self._lark.define(name, body)
        return self._recursive[reference]

    def _constant(self, value: str | None) -> str:
        if value is None:
            return '"null"'
        return f"{self._lark.literal(self._mark)} {self._lark.literal(value + self._mark)}"

    def _object(self, schema: dict[str, Any]) -> str:
        lark = self._lark
        members = _members(schema)
        if members is None:
            pair = f'{_FREE_KEY} ":" {self.value(schema.get("additionalProperties", True))}'
            return lark.rule(f'"{{" ({pair} ("," {pair})*)? "}}"')
        pairs = []
        # The template sorts keys, so the model expects to.
        for key, part, required in sorted(members, key=lambda x: x[0].lower()):
            spelt = key if _BARE_KEY.fullmatch(key) else to_json(key)
            pairs.append((f"{quote(spelt + ':')} {self.value(part)}", required))
        return lark.rule(f'"{{" {_joined(lark, pairs, ",")} "}}"')

    def _array(self, schema: dict[str, Any]) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or max(least, most or 0) > _MAX_REPEATS:
            return _json(self._lark, schema, self._root)
        item = self.value(schema.get("items", True))
        more = f"{{{max(int(least) - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return self._lark.rule(f'"[" ({items}){"" if least else "?"} "]"')


def _joined(lark: LarkBuilder, items: list[tuple[str, bool]], comma: str) -> str:
    """The items in order, with commas between. Each comes with whether it is required."""
    starts, rest = [""], ""
    for body, required in reversed(items):
        item = lark.rule(body)
        starts = [f"{item} {rest}", *([] if required else starts)]
        rest = lark.rule(f"({quote(comma)} {item}){'' if required else '?'} {rest}")
    return lark.either(starts)


def _referred(root: dict[str, Any]) -> Any:
    return resolve(root["$ref"], root) if _keywords(root) == {"type", "$ref"} else root


def _members(schema: Any) -> list[tuple[str, Any, bool]] | None:
    """An object's keys, with their schemas and whether each is required. `None` if any will do."""
    if not _is_object(schema) or schema.keys() - ANNOTATIONS - _OBJECT_KEYWORDS:
        raise _Inexpressible
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not properties.keys() >= set(required):
        raise _Inexpressible
    if not properties and schema.get("additionalProperties") is not False:
        return None
    return [(key, part, key in required) for key, part in properties.items()]


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _keywords(schema: Any) -> set[str] | None:
    """Those that restrict a value, or `None` for `false` and for what is no schema."""
    if isinstance(schema, dict):
        return schema.keys() - ANNOTATIONS
    return set() if schema is True else None


def _json(lark: LarkBuilder, part: Any, root: dict[str, Any]) -> str:
    """JSON for a part of a schema. Its references need the whole schema to go with it."""
    if part is not root and '"$ref"' in to_json(part):
        part = {"anyOf": [_moved(part)], "$defs": {"root": _moved(root)}}
    return lark.rule(json_rule(part))


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return [_moved(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: x if key in ("const", "enum") else _moved(x) for key, x in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
