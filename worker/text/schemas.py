"""JSON Schemas as expressions of llguidance's Lark."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from tailrace.protocol.errors import RequestError
from tailrace.worker.text.trial import TOO_COMPLEX, fault_of

# These replace any options of the schema's own, which could lift the bounds or loosen the check.
_OPTIONS = {
    # Room for pretty-printing. Given endless white space, a small model gets lost in it.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
    "json_allow_general_unicode_escapes": True,
}
_NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_SCHEMAS = frozenset({"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"})
_SEARCH_TIME = 2.0  # Seconds spent on finding the keyword at fault.


def json_rule(schema: Any, param: str = "tools") -> str:
    """A `%json` expression. Raises `RequestError` for a schema that cannot be enforced."""
    if not isinstance(schema, dict | bool):
        raise RequestError(f"The JSON Schema in `{param}` must be an object.", param=param)
    if cause := _fault(schema):
        keyword = None if cause == TOO_COMPLEX else _culprit(schema, cause)
        subject = f"The keyword `{keyword}` of the" if keyword else "The"
        hint = ". One large `multipleOf` can be enough." if cause == TOO_COMPLEX else ""
        raise RequestError(
            f"{subject} JSON Schema in `{param}` cannot be enforced: {cause}{hint}",
            param=param,
            code="invalid_schema",
        )
    return _expression(schema)


def _expression(schema: dict[str, Any] | bool) -> str:
    if schema is False:
        return "%json false"
    keywords = {} if schema is True else json.loads(json.dumps(schema))
    for part in _parts(keywords):  # Prose is most of a tool's schema, and a small one is cheaper.
        part.pop("description", None)
        part.pop("title", None)
    return "%json " + json.dumps({**keywords, "x-guidance": _OPTIONS})


def _fault(schema: dict[str, Any] | bool) -> str:
    try:
        return fault_of(f"start: {_expression(schema)}")
    except RecursionError:
        return TOO_COMPLEX


def _culprit(schema: dict[str, Any] | bool, cause: str) -> str | None:
    """llguidance names only some keywords, so find the one without which its complaint changes."""
    deadline = time.monotonic() + _SEARCH_TIME
    try:
        trial = json.loads(json.dumps(schema))
        suspects = [(part, keyword) for part in _parts(trial) for keyword in part]
    except RecursionError:
        return None
    if match := re.match(r'Unimplemented keys: \["(.*?)"|(oneOf) constraints', cause):
        return match[1] or match[2]
    if cause.startswith("Invalid type"):
        return "type"
    # Removing `type`, or what leads to the culprit, would also silence it: try those last.
    vague = {"type", "required", "$ref", *_NAMED_SCHEMAS, *_SCHEMAS}
    for part, keyword in sorted(suspects, key=lambda suspect: suspect[1] in vague):
        if time.monotonic() > deadline:
            break
        if keyword in ("description", "title"):
            continue
        del part[keyword]  # For good, as the same fault may stand in two places.
        if _fault(trial) != cause:
            return keyword
    return None


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema's objects that are schemas, each after those inside it."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif keyword in _SCHEMAS:
                yield from _parts(value)
        yield schema
