"""`response_format` and vLLM's `structured_outputs`, in chat and plain completions."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.gateway.apis.steering import Format
from tailrace.gateway.apis.unsupported import refuse_unsupported
from tailrace.gateway.bodies import Json, convert, invalid, missing, parse_object
from tailrace.protocol.jobs import Constraint

_UNSUPPORTED = {
    "structured_outputs.disable_additional_properties": (False,),
    "structured_outputs.disable_any_whitespace": (False,),
    "structured_outputs.structural_tag": (),
    "structured_outputs.whitespace_pattern": (),
}


class _Schema(Struct):
    schema: dict[str, Any] = {}


class _ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StructuredOutputs(Struct, frozen=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class Constrained(Struct):
    response_format: _ResponseFormat = _ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()


def parse_constraint(fields: Json) -> Constraint | None:
    body = convert(fields, Constrained)
    given = fields.get("structured_outputs", {}).items()
    refuse_unsupported({f"structured_outputs.{k}": v for k, v in given if v}, _UNSUPPORTED)
    found = [c for c in (_format(body.response_format), *_vllm(body.structured_outputs)) if c]
    if len(found) > 1:
        raise invalid(found[1].param, f"it cannot go with '{found[0].param}'")
    return found[0] if found else None


def _format(wanted: _ResponseFormat) -> Constraint | None:
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise missing("response_format.json_schema")
    schema = wanted.json_schema.schema if wanted.json_schema else None
    return Format(wanted.type, schema).constraint("response_format")


def _vllm(wanted: _StructuredOutputs) -> list[Constraint]:
    schema = wanted.json
    if isinstance(schema, str) and (schema := parse_object(schema)) is None:
        raise invalid("structured_outputs.json", "the string does not hold a JSON object")
    any_object = {"type": "object"} if wanted.json_object else None
    constraints = (
        Constraint("json", schema, "structured_outputs.json"),
        Constraint("json", any_object, "structured_outputs.json_object"),
        Constraint("regex", wanted.regex, "structured_outputs.regex"),
        Constraint("choice", wanted.choice, "structured_outputs.choice"),
        Constraint("grammar", wanted.grammar, "structured_outputs.grammar"),
    )
    return [constraint for constraint in constraints if constraint.value is not None]
