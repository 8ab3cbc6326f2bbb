"""The tools that OpenAI defines and the client runs.

OpenAI's models know these from training, so a request only names one. Any other model gets it as a
function, whose arguments are one field of the call's item.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace.gateway.bodies import Json, parse_object

_Timeout = Annotated[int, Meta(description="The time limit, in milliseconds.")]
_DIFF = (
    "For create_file, the whole content, with '+' before each line. For update_file, hunks that "
    "each begin with a line '@@', and have ' ' before a line of context, '-' before one to remove "
    "and '+' before one to add. No file headers and no line numbers."
)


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
    """One such tool. Its calls are items of the type `NAME_call`."""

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
