"""JSON bodies: from bytes to typed fields, and the errors that name the field at fault."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import orjson

from tailrace.gateway.http.limits import MAX_CONTAINERS, MAX_DEPTH, MAX_TOOLS_DEPTH, MAX_VALUES
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed
from tailrace.protocol.json_text import replace_lone_surrogates

Json = dict[str, Any]
Kinds = dict[str | None, type]
"""What reads an object, by a pattern for its `type`. `None` stands for an object without one."""
T = TypeVar("T")

_BAD_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` reads one.
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_MAX_SEARCHED = 2**20  # Bytes of a broken body that are worth a second, slower parse.
_TOO_DEEP = (
    f"arrays and objects may be nested {MAX_DEPTH} deep at most, and {MAX_TOOLS_DEPTH} in 'tools'"
)

dump = msgspec.json.Encoder().encode
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def _finite(number: str) -> float:
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


# Schemas and arguments hold integers past 64 bits, which orjson would round or refuse.
decode = msgspec.json.Decoder(float_hook=_finite).decode


def described_as(name: str) -> msgspec.Meta:
    """Marks an object that is read later, by its `type`, with its name in the OpenAPI document."""
    return msgspec.Meta(extra_json_schema={"$ref": f"#/components/schemas/{name}"})


def invalid(param: str, reason: str, *, code: str = "invalid_value") -> RequestError:
    return RequestError(f"Invalid '{param}': {reason}", param=param, code=code)


def missing(param: str) -> RequestError:
    return RequestError(
        f"Missing required field '{param}'", param=param, code="missing_required_parameter"
    )


def unsupported(param: str, reason: str = "is not supported; leave it out") -> RequestError:
    return RequestError(f"'{param}' {reason}", param=param, code="unsupported_parameter")


def quote(text: str) -> str:
    """A client's text, fit to stand in a message: short, and with nothing unprintable."""
    return repr(_shorten(text))


def load(body: bytes) -> Json:
    """Parse a JSON object. A field that is null counts as left out."""
    body = replace_lone_surrogates(body.removeprefix(codecs.BOM_UTF8))
    containers = body.count(b"[") + body.count(b"{")
    if containers > MAX_CONTAINERS or body.count(b",") > MAX_VALUES:
        raise RequestError(
            f"The request body holds more than {MAX_VALUES} values, or more than "
            f"{MAX_CONTAINERS} arrays and objects; split it up",
            code="request_too_large",
            status=413,
        )
    try:
        fields = decode(body)
    except (ValueError, RecursionError) as error:
        raise _why_not_json(body, error) from None
    if not isinstance(fields, dict):
        raise RequestError("The request body must be a JSON object", code="invalid_json")
    if containers > MAX_DEPTH:
        for name, value in fields.items():
            if is_deeper(value, (MAX_TOOLS_DEPTH if name == "tools" else MAX_DEPTH) - 1):
                raise invalid(_shorten(name), _TOO_DEEP)
    return {name: _whole(value) for name, value in fields.items() if value is not None}


def parse_object(text: str) -> Json | None:
    """The JSON object inside a string, if it holds one."""
    try:
        value = decode(replace_lone_surrogates(text.encode()))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and not is_deeper(value, MAX_DEPTH) else None


def convert(fields: object, shape: type[T], at: str = "") -> T:
    """Check the fields at a path against a struct, ignoring those that it does not declare."""
    try:
        return msgspec.convert(fields, shape, str_keys=True)
    except msgspec.ValidationError as error:
        message = str(error)
    reason, found, place = message.rpartition(" - at `")
    if not found:
        reason, place = message, ""
    path = at + place.partition("$")[2].rstrip("`").replace("[...]", "")
    if absent := _MISSING.fullmatch(reason):
        raise missing(f"{path}.{absent[1]}".lstrip("."))
    subject = " as a key" if place.startswith("key") else ""
    raise invalid(path.lstrip("."), _shorten(reason[0].lower() + reason[1:]) + subject)


def _shorten(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."


def _whole(value: object) -> object:
    """JSON has one kind of number, so 100.0 is as good a count as 100."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def is_deeper(value: object, limit: int) -> bool:
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _why_not_json(body: bytes, error: Exception) -> RequestError:
    reason = str(error)
    try:
        orjson.loads(body)
    except orjson.JSONDecodeError as clearer:  # It gives the line and the column.
        reason = str(clearer)
    if "depth limit" in reason or "recursion" in reason:
        reason = _TOO_DEEP
    elif "surrogate" in reason or "UTF-8" in reason:
        reason = "text must be valid UTF-8"
        if path := _find_broken_text(body):
            return invalid(path, reason, code="invalid_json")
    return RequestError(f"The request body is not valid JSON: {reason}", code="invalid_json")


def _find_broken_text(body: bytes) -> str | None:
    """Read as surrogates, bad bytes pass the standard parser, which shows the field with them."""
    if len(body) > _MAX_SEARCHED:
        return None
    try:
        strings = _strings(json.loads(body.decode(errors="surrogateescape")), "")
        path = next(path for path, text in strings if _BAD_BYTE.search(text))
    except (ValueError, RecursionError, StopIteration):
        return None
    return path.lstrip(".").encode(errors="replace").decode()


def _strings(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _strings(item, _shorten(f"{path}[{index}]"))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield path, name
            yield from _strings(item, _shorten(f"{path}.{name}"))


def openai_error(failure: Failed) -> Json:
    """OpenAI's shape of an error, which routes with none of their own use too."""
    usual = "invalid_request_error" if failure.status < 500 else "server_error"
    return {
        "error": {
            "message": failure.message,
            "type": _TYPES.get(failure.status, usual),
            "param": failure.param,
            "code": failure.code,
        }
    }


def anthropic_error(failure: Failed) -> Json:
    """Anthropic's shape of an error, with `param` and `code` added."""
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(failure.status, usual)
    return {"type": "error", "error": openai_error(failure)["error"] | {"type": kind}}
