"""Tools as TypeScript declarations, the form in which Kimi K2.5 and later were trained on them."""

from __future__ import annotations

import json
from typing import Any

from tailrace.worker.utils.budget import checkpoint

_INDENT = "  "
_ROOT = "parameters"  # The name of a schema that refers to itself.
_IN_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare(tools: list[dict[str, Any]]) -> str | None:
    """`None` if a schema has no such form. The template then lists all the tools as JSON."""
    try:
        functions = "".join(_Function().write(tool["function"]) + "\n" for tool in tools)
    except (AttributeError, KeyError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Function:
    """Writes one tool, after an interface for each schema that it may refer to."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def write(self, function: dict[str, Any]) -> str:
        schema = function.get("parameters") or {}
        self._definitions = schema.get("$defs", {})
        if schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            raise TypeError("only an object's fields can be a function's parameters")
        parameters = self._object(schema, "")
        text = "".join(
            f"{_comment(part.get('description'), '')}interface {name} {self._type(part, '')}\n"
            for name, part in self._definitions.items()
        )
        if self._is_recursive:
            required, keys = set(schema.get("required", ())), schema.get("properties", {})
            fields = [self._field(schema, key, _INDENT, required) for key in keys]
            text, parameters = f"interface {_ROOT} {_braces(fields, '')}\n{text}", _ROOT
        text += _comment(function.get("description"), "")
        return f"{text}type {function['name']} = (_: {parameters}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        checkpoint()
        match schema:
            case {"$ref": "#"}:
                self._is_recursive = True
                return _ROOT
            case {"$ref": reference}:
                name: str = reference.removeprefix("#/$defs/")
                if name not in self._definitions:
                    raise KeyError(reference)
                return name
            case {"anyOf": parts}:
                return " | ".join(self._type(part, indent) for part in parts)
            case {"enum": values}:
                return " | ".join(f'"{x}"' if isinstance(x, str) else str(x) for x in values)
            case {"type": list(kinds)}:
                return " | ".join(_IN_UNION.get(kind, kind) for kind in map(str, kinds))
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or True, indent)
            case {"type": str(kind)}:
                return "number" if kind == "integer" else kind
        if schema not in (True, False, {}):
            raise TypeError("the schema states no type")
        return "null" if schema is False else "any"

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        inner, required = indent + _INDENT, set(schema.get("required", ()))
        keys = sorted(schema.get("properties", {}), key=lambda key: (key not in required, key))
        fields = [self._field(schema, key, inner, required) for key in keys]
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return _braces(fields, indent)

    def _field(self, schema: dict[str, Any], key: str, indent: str, required: set[str]) -> str:
        part = schema["properties"][key]
        remarks = _remarks(part, indent)
        if isinstance(part, dict) and (default := part.get("default")) is not None:
            spelt = default if type(default) is bool else json.dumps(default, ensure_ascii=False)
            remarks += f"{indent}// Default: {spelt}\n"
        return f"{remarks}{indent}{key}{'?' * (key not in required)}: {self._type(part, indent)}"

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        if remarks := _remarks(items, inner):
            return f"Array<\n{remarks}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"


def _braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _remarks(schema: Any, indent: str) -> str:
    """The comments before a value: its description, and the limits that its type cannot state."""
    if not isinstance(schema, dict):
        return ""
    is_plain = not schema.keys() & {"$ref", "anyOf", "enum"}
    names = _LIMITS.get(str(schema.get("type")), ()) if is_plain else ()
    limits = ", ".join(f"{name}: {schema[name]}" for name in names if name in schema)
    return _comment(schema.get("description"), indent) + _comment(limits, indent)


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
