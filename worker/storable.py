"""Schemas as a job's log can hold them. MessagePack takes less than JSON does."""

from __future__ import annotations

import sys
from typing import Any

import msgspec

from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Constraint, Tool

_DEEPEST = 120  # llguidance reads little more.
_LARGEST = int(sys.float_info.max)


def storable_tool(tool: Tool) -> Tool:
    """Without its description, which only the prompt needed. Fails only for a strict tool."""
    parameters = _storable(tool.parameters, "tools" if tool.strict else None)
    return Tool(tool.name, parameters=parameters, strict=tool.strict, grammar=tool.grammar)


def storable_constraint(constraint: Constraint) -> Constraint:
    value = _storable(constraint.value, constraint.param)
    return msgspec.structs.replace(constraint, value=value)


def _storable(value: Any, enforced_as: str | None, depth: int = 0) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(max(-_LARGEST, min(value, _LARGEST)))  # As llguidance would read it.
    if not isinstance(value, dict | list):
        return value
    if depth == _DEEPEST:
        if enforced_as is None:
            return type(value)()
        raise RequestError(
            f"The JSON Schema in `{enforced_as}` is nested more than {_DEEPEST} levels deep.",
            param=enforced_as,
            code="invalid_schema",
        )
    if isinstance(value, list):
        return [_storable(item, enforced_as, depth + 1) for item in value]
    return {key: _storable(item, enforced_as, depth + 1) for key, item in value.items()}
