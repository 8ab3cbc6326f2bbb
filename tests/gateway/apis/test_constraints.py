"""Which requests are strict, and the options of JSON."""

import json

import pytest

from tailrace.gateway.apis.table import APIS
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import to_stored

CHAT, TEXT, MESSAGES, RESPONSES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "messages", "responses")
)
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
BASES = {CHAT: HELLO, MESSAGES: HELLO, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
SCHEMA = {"type": "array"}
FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA}
STRICT = FORMAT | {"strict": True}


def job(path, **fields):
    return APIS[path].parse(json.dumps({"model": "m"} | BASES[path] | fields).encode()).job("id")


@pytest.mark.parametrize(
    ("path", "fields", "is_strict"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": FORMAT}}, False),
        (TEXT, {"response_format": {"type": "json_schema", "json_schema": STRICT}}, True),
        (CHAT, {"response_format": {"type": "json_object", "schema": SCHEMA}}, False),
        (CHAT, {"response_format": STRICT}, True),
        (RESPONSES, {"text": {"format": FORMAT | {"strict": None}}}, False),
        (RESPONSES, {"text": {"format": STRICT}}, True),
        (MESSAGES, {"output_config": {"format": FORMAT}}, True),
        (MESSAGES, {"output_format": FORMAT}, True),
        (CHAT, {"structured_outputs": {"json": SCHEMA}}, True),
    ],
)
def test_schema_is_strict_where_its_api_promises_so(path, fields, is_strict):
    made = job(path, **fields)
    constraint = made.task.steering.constraint
    assert (constraint.value, constraint.strict, to_stored(made, {}).format) == (
        SCHEMA,
        is_strict,
        1,
    )


@pytest.mark.parametrize(
    ("options", "whitespace", "closed", "format"),
    [
        ({"whitespace_pattern": ""}, "", False, 3),
        ({"whitespace_pattern": r"[\n\t ]{0,2}|(?:\s)?"}, r"[\n\t ]{0,2}|(?:[ \t\r\n])?", False, 3),
        ({"disable_any_whitespace": True}, "", False, 3),
        ({"disable_additional_properties": True}, None, True, 3),
        ({"disable_any_whitespace": False, "whitespace_pattern": None}, None, False, 1),
    ],
)
def test_options_of_json_reach_only_workers_that_know_them(options, whitespace, closed, format):
    for made in (
        job(CHAT, structured_outputs={"json": SCHEMA} | options),
        job(TEXT, structured_outputs=options, response_format={"type": "json_object"}),
    ):
        constraint = made.task.steering.constraint
        assert (constraint.whitespace, constraint.closed) == (whitespace, closed)
        assert to_stored(made, {}).format == format


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json": SCHEMA, "whitespace_pattern": "[ *]"}, "only spaces"),
        ({"json": SCHEMA, "whitespace_pattern": "."}, "only spaces"),
        ({"json": SCHEMA, "whitespace_pattern": " ", "disable_any_whitespace": True}, "cannot go"),
        ({"whitespace_pattern": ""}, "need a JSON constraint"),
    ],
)
def test_option_that_cannot_be_honoured_is_refused(options, cause):
    with pytest.raises(RequestError, match=cause):
        job(CHAT, structured_outputs=options)
