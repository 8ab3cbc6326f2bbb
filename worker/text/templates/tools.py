"""Tools and past calls' arguments, in the forms that templates take."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

import jinja2

from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.protocol.json_text import replace_lone_surrogates
from tailrace.worker.text.dialects.dialect import Dialect, without_repeats
from tailrace.worker.text.templates import sandbox

_DEEPEST_SCHEMA = 12
_EXAMPLE = ToolCall("call00000", "tool_name", '{"parameter_name": "value"}')

_DEEPEST_ARGUMENTS = 32  # Templates walk values by recursion.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+(")?|[\[\]{}]', re.DOTALL)
_CLOSERS = {"{": "}", "[": "]"}


@cache
def _prompt(name: str) -> jinja2.Template:
    return sandbox.ENVIRONMENT.from_string(sandbox.bundled_template(name))


def declare(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def write_prompt(declared: list[dict[str, Any]], dialect: Dialect) -> str:
    """The part of a system prompt that lists the tools and shows how to call them."""
    prompt = _prompt(dialect.tool_prompt)
    return prompt.render(tools=declared, example=dialect.write_calls([_EXAMPLE]).strip())


def tag_parameters(schema: Any, names: Collection[str], tag: str) -> Any:
    """Tags the parameters that have these names, so that a template does not recognise them."""
    if not isinstance(schema, dict):
        return schema
    changed = {}
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            changed[key] = {
                name + tag * (name in names): tag_parameters(item, names, tag)
                for name, item in value.items()
            }
        else:
            changed[key] = tag_parameters(value, names, tag)
    return changed


def simplify(tool: Tool) -> Tool:
    """The tool with all that a template may take for granted, and nothing that may surprise it."""
    parameters = _simple({"type": "object", **(tool.parameters or {})}, _DEEPEST_SCHEMA)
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


def arguments_object(text: str, escape: Callable[[Any], Any]) -> dict[str, Any]:
    """A past call's arguments, which may be anything that a model wrote, as an object.

    They are escaped after decoding, as JSON can spell a marker in many ways. Broken arguments stay
    as they are in a template that writes JSON. One that writes each parameter gets those of a call
    that was cut short, or else the whole text as one.
    """
    if not text.strip():
        return {}
    ending = _ending(text)
    value = None if ending is None else _decode(text + ending)
    if value is not None and not ending:
        return dict(escape(value))
    return sandbox.RawArguments(escape(value or {"arguments": text}), escape(text))


def arguments_text(text: str, escape: Callable[[Any], Any]) -> str:
    """The model's own spelling, unless that hides something to be escaped."""
    value = arguments_object(text, escape)
    if isinstance(value, sandbox.RawArguments):
        return str(value)
    return text if value == _decode(text) else json.dumps(value, ensure_ascii=False)


def _ending(text: str) -> str | None:
    """What closes the open string and brackets, or `None` if they are nested too deeply."""
    closers: list[str] = []
    for match in _STRING_OR_BRACKET.finditer(text):
        token = text[match.start()]
        if token in _CLOSERS:
            closers.append(_CLOSERS[token])
            if len(closers) > _DEEPEST_ARGUMENTS:
                return None
        elif token != '"':
            del closers[-1:]
        elif not match[1]:
            closers.append('"')
    return "".join(reversed(closers))


def _decode(text: str) -> dict[str, Any] | None:
    try:
        whole = replace_lone_surrogates(text.encode())
        value = json.loads(whole.decode(), object_pairs_hook=without_repeats, strict=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
