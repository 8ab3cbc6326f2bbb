"""The tools of a Responses request, as the flat list of functions that a model knows.

A custom tool's free-form input is a function's one string argument. A built-in tool, which OpenAI
defines and the client runs, is a function whose arguments are one field of the call's item. A
request only names it, since OpenAI's models know it by training.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, structs

from tailrace.gateway.apis.common.options import Mode
from tailrace.gateway.apis.common.prompt import ToolName, make_tool
from tailrace.gateway.http.bodies import (
    Json,
    Kinds,
    convert,
    described_as,
    invalid,
    missing,
    parse_object,
    quote,
    unsupported,
)
from tailrace.protocol.jobs import InputGrammar, Tool

_CUSTOM_SCHEMA: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's input, as plain text."}},
    "required": ["input"],
}

_OPENING = re.compile(r'\s*+\{\s*+"input"\s*+:\s*+"')
_CLOSING = re.compile(r'"\s*\}?\s*')
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_unescape = json.JSONDecoder(strict=False).decode

_Timeout = Annotated[int, Meta(description="The time limit, in milliseconds.")]
_DIFF = (
    "For create_file, the whole content, with '+' before each line. For update_file, hunks that "
    "each begin with a line '@@', and have ' ' before a line of context, '-' before one to remove "
    "and '+' before one to add. No file headers and no line numbers."
)
Declared = Annotated[Json, described_as("ResponsesTool")]
_KINDS = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"
_FUNCTION: Json = {"type": "function", "description": None, "parameters": None, "strict": False}


class CustomInputStream:
    """Reads the string out of `{"input": "..."}` as it grows. All else is delivered as written."""

    def __init__(self) -> None:
        self._held = ""
        self._is_inside = False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_inside:
            if (opening := _OPENING.match(self._held)) is None:
                return ""
            self._held, self._is_inside = self._held[opening.end() :], True
        characters = _CHARACTERS.match(self._held)
        assert characters is not None
        self._held = self._held[characters.end() :]
        return str(_unescape(f'"{characters[0]}"'))

    def close(self) -> str:
        return "" if self._is_inside and _CLOSING.fullmatch(self._held) else self._held


class _ShellArguments(Struct):
    commands: Annotated[list[str], Meta(description="Command lines, to be run in this order.")]
    timeout_ms: _Timeout | None = None
    max_output_length: Annotated[int, Meta(description="In characters.")] | None = None


class _LocalShellArguments(Struct):
    command: Annotated[list[str], Meta(description="The program, and then its arguments.")]
    env: dict[str, str] = {}
    timeout_ms: _Timeout | None = None
    working_directory: str | None = None


class _PatchArguments(Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: Annotated[str, Meta(description=_DIFF)] = ""


class _SearchArguments(Struct):
    query: Annotated[str, Meta(description="Words that describe the tools that you need.")]


class BuiltinTool(Struct, frozen=True):
    """A tool that OpenAI defines and the client runs. Its calls are items of type `NAME_call`."""

    description: str
    arguments: type[Struct]
    field: str  # Of the item, which holds the arguments.
    constants: Json = {}  # Among the arguments, which the model need not write.

    @property
    def schema(self) -> Json:
        (schema,) = msgspec.json.schema(self.arguments)["$defs"].values()
        kept = {name: schema[name] for name in ("type", "properties", "required")}
        return kept | {"additionalProperties": False}

    def read(self, written: str) -> Json | None:
        """The fields of the item for a call, unless its arguments do not fit in one."""
        if (arguments := parse_object(written or "{}")) is None:
            return None
        if self is SEARCH:  # The client may have given it a schema of its own.
            return {self.field: arguments, "execution": "client"}
        try:
            checked: Any = msgspec.to_builtins(msgspec.convert(arguments, self.arguments))
        except msgspec.ValidationError:
            return None
        return {self.field: self.constants | checked}

    def written(self, given: Json) -> Json:
        """The arguments of a past call, without what `read` filled in."""
        if self is SEARCH:
            return given
        return {
            k: v for k, v in given.items() if v not in (None, "", {}) and k not in self.constants
        }


SEARCH = BuiltinTool(
    "Finds more tools, and loads them so that you can call them.", _SearchArguments, "arguments"
)

BUILTINS = {
    "shell": BuiltinTool(
        "Runs shell commands, and returns their output.", _ShellArguments, "action"
    ),
    "local_shell": BuiltinTool(
        "Runs a program, and returns its output.", _LocalShellArguments, "action", {"type": "exec"}
    ),
    "apply_patch": BuiltinTool(
        "Creates, changes or deletes one file.", _PatchArguments, "operation"
    ),
    "tool_search": SEARCH,
}


class ToolOrigin(Struct, frozen=True, omit_defaults=True):
    """A tool as the client knows it, which may not be by the name that the model sees."""

    name: str
    namespace: str | None = None
    is_custom: bool = False
    is_builtin: bool = False

    @property
    def identity(self) -> tuple[str, str | None, bool]:
        namespace = None if self.namespace == _DEFAULT_NAMESPACE else self.namespace
        return self.name, namespace or None, self.is_builtin


class _AnyTool(Struct):
    type: str = "function"


class _CustomToolFormat(Struct, frozen=True):
    type: Literal["text", "grammar"] | None = None
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class _FunctionDeclaration(Struct):
    name: ToolName
    description: Any = None
    parameters: Any = None
    strict: bool | None = None
    format: _CustomToolFormat | None = None
    defer_loading: bool | None = None
    tools: list[Declared] = []


class _Skill(Struct):
    name: str
    description: str
    path: str


class _ShellEnvironment(Struct):
    type: str
    skills: list[_Skill] | None = None


class _BuiltinDeclaration(Struct):
    description: Any = None
    parameters: Any = None
    execution: Literal["server", "client"] | None = None
    environment: _ShellEnvironment | None = None


class _ChosenTool(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class _ResponsesToolChoice(_ChosenTool):
    mode: Mode = "auto"
    tools: list[_ChosenTool] = []


TOOLS: Kinds = {
    None: _FunctionDeclaration,
    "function|custom|namespace": _FunctionDeclaration,
    "|".join(BUILTINS): _BuiltinDeclaration,
    ".*": _AnyTool,
}
CHOICES: Kinds = {"|".join([*_KINDS, *BUILTINS, "allowed_tools"]): _ResponsesToolChoice}


class ResponsesToolSet:
    """The tools that a request and its items declare. Those that a server would run are left out.

    A tool is listed at the top of the prompt, or defined by the message that loads it, or hidden
    until the client's `tool_search` finds it.
    """

    def __init__(self, declared: Sequence[Json]) -> None:
        self.origins: dict[str, ToolOrigin] = {}  # By the name that the model sees.
        self.kept: list[Json] = []  # Of the request's own, as its response repeats them.
        self._shown: dict[str, Tool] = {}
        self._hidden: dict[str, Tool] = {}
        self._hosted: tuple[str, str] | None = None  # The path and type of the first.
        for index, fields in enumerate(declared):
            if self._declare(fields, f"tools[{index}]", deferred=False, found=False) is not None:
                is_function = fields.get("type", "function") == "function"
                self.kept.append(_FUNCTION | fields if is_function else fields)

    def add(
        self, declared: Sequence[Json], path: str, *, deferred: bool, found: bool = False
    ) -> list[Tool]:
        """Declare an item's tools, and return those shown. If a search `found` them, all are."""
        added = (self._declare(f, f"{path}[{i}]", deferred, found) for i, f in enumerate(declared))
        return [tool for tools in added for tool in tools or ()]

    def name_of(self, origin: ToolOrigin) -> str:
        name, namespace, _ = identity = origin.identity
        flat = f"{namespace.removesuffix('__')}__{name}" if namespace else name
        while (taken := self.origins.get(flat)) and taken.identity != identity:
            flat += "_"
        return flat

    def choose(self, choice: Mode | Json) -> tuple[Mode, list[str]]:
        """Refuses a request that counts on a hosted tool, as the model would invent its results."""
        if choice != "none" and self._hosted and not self.origins:
            path, kind = self._hosted
            raise unsupported(f"{path}.type", f"is {_cannot_run(kind)}, and there is no other")
        if isinstance(choice, str):
            return choice, []
        wanted = convert(choice, _ResponsesToolChoice, "tool_choice")
        is_list = wanted.type == "allowed_tools"
        listed = wanted.tools if is_list else [wanted]
        if wanted.mode == "none" or not listed:
            return "none", []
        if not (names := [name for tool in listed if (name := self._chosen(tool))]):
            raise invalid("tool_choice", f"it asks for {_cannot_run(listed[0].type)}")
        return wanted.mode if is_list else "required", names

    def tools(self, chosen: Collection[str]) -> tuple[Tool, ...]:
        """Without a search that could load them, hidden tools are listed like any other."""
        can_search = self.name_of(ToolOrigin("tool_search", is_builtin=True)) in self.origins
        wanted = set(chosen) - self._shown.keys() if can_search else self._hidden.keys()
        listed = {name: tool for name, tool in self._hidden.items() if name in wanted}
        return tuple((self._shown | listed).values())

    def _chosen(self, tool: _ChosenTool) -> str | None:
        if tool.type not in _KINDS:
            name = self.name_of(ToolOrigin(tool.type, is_builtin=True))
            return name if name in self.origins else None
        if tool.name is None:
            raise missing("tool_choice.name")
        return self.name_of(ToolOrigin(tool.name, tool.namespace))

    def _declare(self, fields: Json, path: str, deferred: bool, found: bool) -> list[Tool] | None:
        """Returns the tools that are shown, or `None` for a hosted one."""
        kind = convert(fields, _AnyTool, path).type
        if kind in BUILTINS and (tool := _builtin(kind, fields, path)):
            members = [(ToolOrigin(kind, is_builtin=True), tool, False)]
        elif kind == "namespace":
            members = list(_members(convert(fields, _FunctionDeclaration, path), path))
        elif kind in _KINDS:
            members = [_function(kind, convert(fields, _FunctionDeclaration, path), path)]
        else:
            self._hosted = self._hosted or (path, kind)
            return None
        shown = []
        for origin, tool, is_hidden in members:
            name = self.name_of(origin)
            self.origins[name] = origin
            if is_hidden and not found:
                self._hidden[name] = structs.replace(tool, name=name)
                continue
            # One that is declared again keeps its place.
            place = self._shown[name].deferred if name in self._shown else deferred
            self._shown[name] = structs.replace(tool, name=name, deferred=place)
            shown.append(self._shown[name])
        return shown


_Member = tuple[ToolOrigin, Tool, bool]  # The last says that it is hidden until it is found.


def _cannot_run(kind: str) -> str:
    return f"{quote(kind)}, a tool that Tailrace cannot run"


def _members(namespace: _FunctionDeclaration, path: str) -> Iterator[_Member]:
    preface = namespace.description if isinstance(namespace.description, str) else ""
    for index, fields in enumerate(namespace.tools):
        at = f"{path}.tools[{index}]"
        if (kind := convert(fields, _AnyTool, at).type) in _KINDS:
            yield _function(
                kind, convert(fields, _FunctionDeclaration, at), at, namespace.name, preface
            )
            preface = ""  # The model needs to read it only once.


def _function(
    kind: str,
    given: _FunctionDeclaration,
    path: str,
    namespace: str | None = None,
    preface: str = "",
) -> _Member:
    grammar, rule, is_custom = None, None, kind == "custom"
    if is_custom and (form := given.format):
        if form.definition:
            grammar = InputGrammar(form.syntax, form.definition)
            rule = f"The input must match this {form.syntax} grammar:\n{form.definition}"
        elif form.type == "grammar":
            raise missing(f"{path}.format.definition")
    description = given.description
    if preface or rule:
        description = "\n\n".join(str(part) for part in (preface, description, rule) if part)
    schema = _CUSTOM_SCHEMA if is_custom else given.parameters
    tool = make_tool(given.name, description, schema, given.strict, f"{path}.parameters")
    origin = ToolOrigin(given.name, namespace, is_custom)
    return origin, structs.replace(tool, grammar=grammar), bool(given.defer_loading)


def _builtin(kind: str, fields: Json, path: str) -> Tool | None:
    """`None` if the request wants a server to run it."""
    given, builtin = convert(fields, _BuiltinDeclaration, path), BUILTINS[kind]
    if builtin is SEARCH:
        if given.execution != "client":
            return None
        description = given.description or builtin.description
        schema = given.parameters or builtin.schema
        return make_tool(kind, description, schema, False, f"{path}.parameters")
    environment = given.environment or _ShellEnvironment("local")
    if environment.type != "local":
        return None
    skills = (
        f"\nThe skill '{skill.name}' is explained in {skill.path}/SKILL.md: {skill.description}"
        for skill in environment.skills or ()
    )
    return Tool(kind, builtin.description + "".join(skills), builtin.schema, strict=True)
