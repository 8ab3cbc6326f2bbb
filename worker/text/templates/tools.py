"""Tools as a template takes them, or as text where it takes none."""

from __future__ import annotations

import json
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.templates import sandbox

_DEEPEST = 12
_EXAMPLE = ToolCall("call00000", "tool_name", '{"parameter_name": "value"}')


def own_template(name: str) -> str:
    return files(__package__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _prompt(name: str) -> jinja2.Template:
    return sandbox.ENVIRONMENT.from_string(own_template(name))


def declare(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def write(declared: list[dict[str, Any]], dialect: Dialect) -> str:
    """The part of a system prompt that lists the tools and shows how to call them."""
    prompt = _prompt(dialect.tool_prompt)
    return prompt.render(tools=declared, example=dialect.write_calls([_EXAMPLE]).strip())


def disguise(schema: Any, names: Collection[str], tag: str) -> Any:
    """Tags the parameters that have these names, so that a template does not recognise them."""
    if not isinstance(schema, dict):
        return schema
    changed = {}
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            changed[key] = {
                name + tag * (name in names): disguise(item, names, tag)
                for name, item in value.items()
            }
        else:
            changed[key] = disguise(value, names, tag)
    return changed


def simplify(tool: Tool) -> Tool:
    """The tool with all that a template may take for granted, and nothing that may surprise it."""
    parameters = _simple({"type": "object", **(tool.parameters or {})}, _DEEPEST)
    return Tool(tool.name, tool.description or "", {"properties": {}, "required": [], **parameters})


def _simple(schema: Any, depth: int) -> dict[str, Any]:
    """Keywords that do not fit move into the description, where the model still reads them."""
    simple: dict[str, Any] = {"type": "any", "description": ""}
    if not isinstance(schema, dict):
        schema = {} if schema is True else {"schema": schema}
    rest = {}
    for key, value in schema.items():
        match key, value:
            case "type" | "description", str():
                simple[key] = value
            case "properties", dict() if depth:
                simple[key] = {name: _simple(item, depth - 1) for name, item in value.items()}
            case "items", dict() if depth:
                simple[key] = _simple(value, depth - 1)
            case "required" | "enum", list() if all(isinstance(item, str) for item in value):
                simple[key] = value
            case _:
                rest[key] = value
    if simple["type"] == "object":
        simple.setdefault("properties", {})
    if rest:
        remark = json.dumps(rest, ensure_ascii=False)
        simple["description"] = f"{simple['description']} {remark}".lstrip()
    return simple
