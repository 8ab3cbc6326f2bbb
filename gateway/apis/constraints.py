"""`response_format` and vLLM's `structured_outputs`, in chat and plain completions."""

from __future__ import annotations

import re
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from tailrace.gateway.apis.steering import OutputFormat
from tailrace.gateway.apis.unsupported import refuse_unsupported
from tailrace.gateway.bodies import Json, convert, invalid, missing, parse_object
from tailrace.protocol.jobs import Constraint

_UNSUPPORTED = {"structured_outputs.structural_tag": ("",)}

_SPACE = r"(?:[ \t\r\n]|\\[ stnr]|\\x(?:20|0[9aAdD]))"
# With any other character, an answer would no longer be JSON.
_ONLY_SPACE = re.compile(rf"(?:{_SPACE}|\[{_SPACE}+\]|\(\?:|[()|*+?]|\{{\d+,?\d*\}})*+")


class _JsonSchemaFormat(Struct):
    schema: dict[str, Any] = {}
    strict: bool | None = None


class _ResponseFormat(OutputFormat, frozen=True):
    json_schema: _JsonSchemaFormat | None = None


class _StructuredOutputs(Struct, frozen=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    whitespace_pattern: Annotated[str, Meta(max_length=256)] | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class ConstraintFields(Struct):
    response_format: _ResponseFormat = _ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()


def parse_constraint(fields: Json) -> Constraint | None:
    body = convert(fields, ConstraintFields)
    refuse_unsupported(fields, _UNSUPPORTED)
    found = [c for c in (_format(body.response_format), *_vllm(body.structured_outputs)) if c]
    if len(found) > 1:
        raise invalid(found[1].param, f"it cannot go with '{found[0].param}'")
    options = body.structured_outputs
    whitespace, closed = _whitespace(options), bool(options.disable_additional_properties)
    if found and found[0].kind == "json":
        return replace(found[0], whitespace=whitespace, closed=closed)
    if not found and (whitespace is not None or closed):
        raise invalid("structured_outputs", "its options need a JSON constraint to apply to")
    return found[0] if found else None


def _whitespace(wanted: _StructuredOutputs) -> str | None:
    pattern, param = wanted.whitespace_pattern, "structured_outputs.whitespace_pattern"
    if pattern and wanted.disable_any_whitespace:
        raise invalid(param, "it cannot go with 'disable_any_whitespace'")
    if pattern is None:
        return "" if wanted.disable_any_whitespace else None
    if not _ONLY_SPACE.fullmatch(pattern):
        raise invalid(param, "expected a pattern that matches only spaces, tabs and line breaks")
    return pattern.replace(r"\s", r"[ \t\r\n]")  # Unicode has more white space than JSON.


def _format(wanted: _ResponseFormat) -> Constraint | None:
    if wanted.type == "json_schema" and wanted.json_schema:
        strict = wanted.json_schema.strict or wanted.strict
        wanted = replace(wanted, schema=wanted.json_schema.schema, strict=strict)
    elif wanted.type == "json_schema" and wanted.schema is None:
        raise missing("response_format.json_schema")
    return wanted.constraint("response_format")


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
