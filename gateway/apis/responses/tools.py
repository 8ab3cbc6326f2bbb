"""Function, custom and namespace tools, as the flat list of functions that a model knows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct

from tailrace.gateway.apis.responses.freeform import SCHEMA
from tailrace.gateway.apis.steering import Mode, ToolName, make_tool
from tailrace.gateway.bodies import Json, Kinds, convert, described_as, invalid, missing, quote
from tailrace.protocol.jobs import Tool

_KINDS = ("function", "custom")


class Origin(Struct, frozen=True, omit_defaults=True):
    """What the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class _Kind(Struct):
    type: str = "function"


class _Grammar(Struct, frozen=True):
    syntax: str = "lark"
    definition: str | None = None


class _Declaration(Struct):
    name: ToolName
    description: Any = None
    parameters: Any = None
    strict: bool | None = None
    format: _Grammar | None = None
    tools: list[Annotated[Json, described_as("ResponsesTool")]] = []


class _Named(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class _ToolChoice(_Named):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


TOOLS: Kinds = {None: _Declaration, "function|custom|namespace": _Declaration, ".*": _Kind}
CHOICES: Kinds = {"function|custom|allowed_tools": _ToolChoice}


class Toolbox:
    """Tools of other kinds are hosted by OpenAI or trained into its models, and are skipped."""

    def __init__(self, declared: Sequence[Json]) -> None:
        self.tools: list[Tool] = []
        self.origins: dict[str, Origin] = {}  # By the name that the model sees.
        self.kept: list[Json] = []
        for index, fields in enumerate(declared):
            path = f"tools[{index}]"
            kind = convert(fields, _Kind, path).type
            if kind == "namespace":
                self._add_namespace(convert(fields, _Declaration, path), path)
            elif kind in _KINDS:
                self._add(kind, convert(fields, _Declaration, path), path)
            else:
                continue
            self.kept.append({"type": kind} | fields)

    def choose(self, choice: Mode | Json) -> tuple[Mode, list[str]]:
        if isinstance(choice, str):
            return choice, []
        wanted = convert(choice, _ToolChoice, "tool_choice")
        if wanted.type in _KINDS:
            return "required", [self._chosen(wanted)]
        if wanted.type != "allowed_tools":
            raise invalid("tool_choice", f"tools of type {quote(wanted.type)} are not supported")
        names = [self._chosen(tool) for tool in wanted.tools if tool.type in _KINDS]
        return wanted.mode if names else "none", names

    def _chosen(self, tool: _Named) -> str:
        if tool.name is None:
            raise missing("tool_choice.name")
        return flat_name(self.origins, tool.name, tool.namespace)

    def _add_namespace(self, namespace: _Declaration, path: str) -> None:
        preface = namespace.description if isinstance(namespace.description, str) else ""
        for index, fields in enumerate(namespace.tools):
            at = f"{path}.tools[{index}]"
            if (kind := convert(fields, _Kind, at).type) in _KINDS:
                self._add(kind, convert(fields, _Declaration, at), at, namespace.name, preface)
                preface = ""  # The model needs to read it only once.

    def _add(
        self, kind: str, tool: _Declaration, path: str, space: str | None = None, preface: str = ""
    ) -> None:
        name = flat_name(self.origins, tool.name, space)
        self.origins[name] = Origin(tool.name, space, kind == "custom")
        grammar = None
        if tool.format and tool.format.definition:
            grammar = f"The input must match this {tool.format.syntax} grammar:\n"
            grammar += tool.format.definition
        description = tool.description
        if preface or grammar:
            description = "\n\n".join(str(p) for p in (preface, description, grammar) if p)
        schema = SCHEMA if kind == "custom" else tool.parameters
        self.tools.append(make_tool(name, description, schema, tool.strict, f"{path}.parameters"))


def flat_name(origins: Mapping[str, Origin], name: str, namespace: str | None) -> str:
    flat = f"{namespace.removesuffix('__')}__{name}" if namespace else name
    while (taken := origins.get(flat)) and (taken.name, taken.namespace) != (name, namespace):
        flat += "_"
    return flat
