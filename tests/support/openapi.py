"""Holds replies to the OpenAPI document, more strictly than it reads: no field may be unlisted."""

import functools
import json
from importlib import resources

import jsonschema_rs

_EVENTS = "text/event-stream"


@functools.cache
def document():
    return json.loads((resources.files("tailrace.gateway.routes") / "openapi.json").read_bytes())


def operations():
    """By method and path, as in `GET /health`."""
    paths = document()["paths"].items()
    return {f"{method.upper()} {path}": o for path, item in paths for method, o in item.items()}


def _closed(schema):
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {name: _closed(value) for name, value in schema.items()}
    return closed | {"additionalProperties": False} if "properties" in schema else closed


@functools.cache
def _validator(route, status, media_type):
    replies, components = operations()[route]["responses"], document()["components"]
    reply = replies.get(str(status)) or replies[f"{status // 100}XX"]
    if "$ref" in reply:
        reply = components["responses"][reply["$ref"].rpartition("/")[2]]
    schema = reply["content"][media_type].get("schema")
    if media_type == _EVENTS:
        data = schema["properties"]["data"]
        schema = data.get("anyOf", [data])[0]["contentSchema"]
    return schema and jsonschema_rs.Draft202012Validator(
        _closed(schema | {"components": components})
    )


def check_reply(route, status, content_type, body):
    """Returns the JSON values in a reply: one, or a stream's."""
    if status == 204:
        assert "204" in operations()[route]["responses"]
        return []
    media_type = content_type.partition(";")[0]
    if not (validator := _validator(route, status, media_type)):
        return []
    texts = [body]
    if media_type == _EVENTS:
        assert body.endswith(b"\n\n")
        lines = (line for line in body.split(b"\n") if line.startswith(b"data: "))
        texts = [line.removeprefix(b"data: ") for line in lines if line != b"data: [DONE]"]
    values = [json.loads(text) for text in texts]
    for value in values:
        assert validator.is_valid(value), f"{route} does not document the reply {value}"
    return values
