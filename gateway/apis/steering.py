"""Tools, the choice among them, constraints and thinking, as all APIs have them in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.gateway.bodies import dump, invalid, is_deeper, missing, quote
from tailrace.gateway.limits import MAX_DEPTH, MAX_INT, MAX_NAME_LENGTH
from tailrace.protocol.jobs import Constraint, Steering, Tool

Mode = Literal["auto", "none", "required"]
ToolName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
Effort = Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")]  # A template writes it into the prompt.
Budget = Annotated[int, Meta(ge=-1)]

_BILLING_HEADER = "x-anthropic-billing-header:"


class ThinkingOptions(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] | None = None
    enable: bool | None = None
    budget_tokens: Budget | None = None

    @property
    def switch(self) -> bool | None:
        return self.enable if self.type is None else self.type != "disabled"


class OutputFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: dict[str, Any] | None = None  # llama.cpp takes one with `json_object` too.
    strict: bool | None = None

    def constraint(self, param: str, *, always_strict: bool = False) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_object" and not self.schema:
            return Constraint("json", {"type": "object"}, param)
        if self.schema is None:
            raise missing(f"{param}.schema")
        return Constraint("json", self.schema, param, strict=always_strict or bool(self.strict))


def make_tool(
    name: str, description: object, schema: object, strict: bool | None, path: str
) -> Tool:
    """A schema that a template could not walk reaches the model as text, unless it is strict."""
    text = description if isinstance(description, str | None) else dump(description).decode()
    if isinstance(schema, dict) and not is_deeper(schema, MAX_DEPTH):
        return Tool(name, text, schema, bool(strict))
    if not schema or schema is True:
        return Tool(name, text, None, bool(strict))
    if strict:
        raise invalid(path, f"a strict schema is an object, nested {MAX_DEPTH} deep at most")
    written = schema if isinstance(schema, str) else dump(schema).decode()
    text = f"{text or ''}\n\nThe schema of the arguments: {written}".lstrip()
    return Tool(name, text, {"type": "object"})


def steer(
    tools: Sequence[Tool],
    mode: Mode,
    allowed: Sequence[str] = (),
    *,
    parallel: bool = True,
    constraint: Constraint | None = None,
    budget: int | None = None,
) -> Steering:
    declared = {tool.name for tool in tools}
    for name in allowed:
        if name not in declared:
            raise invalid(
                "tool_choice", f"'tools' has no tool {quote(name)} that the model can call"
            )
    if mode == "required" and not tools:
        raise invalid("tool_choice", "it requires a call, but 'tools' has none that can be made")
    if budget is not None:
        budget = MAX_INT if budget < 0 else min(budget, MAX_INT)
    return Steering(
        tool_choice=mode if tools else "auto",
        allowed_tools=tuple(dict.fromkeys(allowed)),
        parallel_calls=parallel or not tools,
        constraint=constraint,
        thinking_budget=budget,
    )


def read_effort(effort: str | None) -> tuple[bool | None, str | None]:
    """OpenAI's effort, as a switch and as a level for the template."""
    if effort is None:
        return None, None
    return (False, None) if effort == "none" else (True, effort)


def drop_billing_header(system: str) -> str:
    """Claude Code's first line differs in each request, so no prefix would ever be reused."""
    return system.partition("\n")[2] if system.startswith(_BILLING_HEADER) else system
