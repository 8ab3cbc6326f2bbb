"""Constraints on real weights, through real processes."""

import json
import re
from pathlib import Path
from typing import Literal
from urllib.request import Request, urlopen

import jsonschema
import openai
import pydantic
import pytest

from tests.support.deployment import MODEL, Deployment

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 16},
        "âge": {"type": "integer", "minimum": 1, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "âge", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "dog", "金魚"]}},
}
TOOL = {"type": "function", "function": {"name": "add", "parameters": PERSON, "strict": True}}
QUESTION = [{"role": "user", "content": "Describe Ada, who is 36 and has a cat, in short JSON."}]


@pytest.fixture(scope="module")
def client(tmp_path_factory, redis_server, smol):
    folder = tmp_path_factory.mktemp("constraints")
    with Deployment(folder, redis_server.url, "constraints") as deployment:
        worker = deployment.worker(smol, "--kv-cache-size", "128MiB", "--max-model-len", 1024)
        gateway = deployment.gateway("--expect-model", MODEL).wait_ready()
        worker.wait_ready()
        yield gateway.client


def ask(client, **fields):
    request = {"model": MODEL, "messages": QUESTION, "max_tokens": 120, "seed": 1, "temperature": 0}
    return client.chat.completions.create(**request | fields)


def schema_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema} | fields}


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_every_sampled_choice_is_valid_against_the_schema(client, top_p):
    reply = ask(client, response_format=schema_format(PERSON), n=3, temperature=1, top_p=top_p)
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), PERSON)


def test_json_object_streams_an_object(client):
    chunks = ask(client, response_format={"type": "json_object"}, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert isinstance(json.loads(text), dict)


def test_required_strict_call_is_valid_and_has_no_content(client):
    (choice,) = ask(client, tools=[TOOL], tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
    jsonschema.validate(json.loads(call.function.arguments), PERSON)


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK's view of /v1/completions.
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"^\d{2}/\d{2}$"}, r"[0-9]{2}/[0-9]{2}"),
        ({"choice": ['a "quoted" one', "一つ😀"]}, 'a "quoted" one|一つ😀'),
        ({"grammar": 'start: "(" start ")" | /[ab]/'}, r"\(*[ab]\)*"),
        ({"grammar": 'root ::= n "+" n\nn ::= [0-9]'}, r"[0-9]\+[0-9]"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
    ids=["regex", "choice", "lark", "gbnf", "json"],
)
def test_completion_matches_its_structured_output(client, constraint, pattern):
    body = {"structured_outputs": constraint}
    (choice,) = client.completions.create(
        model=MODEL, prompt="Answer:", max_tokens=30, temperature=0, extra_body=body
    ).choices
    assert (bool(re.fullmatch(pattern, choice.text)), choice.finish_reason) == (True, "stop")


def test_bad_schema_gets_a_400_before_its_stream_opens(client):
    schema = {"type": "array", "uniqueItems": True}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        ask(client, response_format=schema_format(schema, strict=True), stream=True)
    assert ask(client, max_tokens=1).choices[0].message.content


class Note(pydantic.BaseModel, extra="forbid"):
    tags: set[Literal[1, 2]]
    days: pydantic.conset(pydantic.conint(ge=1, le=7), max_length=2)
    folder: Path


NOTE = Note.model_json_schema()
CHAT = {"messages": QUESTION, "max_tokens": 1}
FUNCTION = {"name": "note", "parameters": NOTE}
BEST_EFFORT = {
    "chat/completions response_format": CHAT | {"response_format": schema_format(NOTE)},
    "completions response_format": {
        "prompt": "Note:",
        "max_tokens": 1,
        "response_format": schema_format(NOTE),
    },
    "responses text.format": {
        "input": "Note:",
        "max_output_tokens": 1,
        "text": {"format": {"type": "json_schema", "name": "note", "schema": NOTE}},
    },
    "messages tools/note": CHAT
    | {"tools": [{"name": "note", "input_schema": NOTE}], "tool_choice": {"type": "any"}},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", BEST_EFFORT)
def test_what_is_not_enforced_is_named_in_a_header(client, case, stream):
    path, field = case.split()
    body = {"model": MODEL, "stream": stream} | BEST_EFFORT[case]
    request = Request(f"{client.base_url}{path}", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urlopen(request, timeout=60) as reply:
        assert reply.read()
    assert reply.headers["X-Unenforced"] == f"{field}#/properties/days/uniqueItems"


def test_forced_tool_that_is_not_strict_is_held_to_the_rest_of_its_schema(client):
    tools = [{"type": "function", "function": FUNCTION}]
    (choice,) = ask(client, tools=tools, tool_choice="required", parallel_tool_calls=False).choices
    Note.model_validate_json(choice.message.tool_calls[0].function.arguments)


def test_empty_whitespace_pattern_gives_compact_json_and_no_header(client):
    body = {"structured_outputs": {"json": PERSON, "whitespace_pattern": ""}}
    reply = ask(client.with_raw_response, extra_body=body)
    text = reply.parse().choices[0].message.content
    assert text == json.dumps(json.loads(text), separators=(",", ":"), ensure_ascii=False)
    assert "X-Unenforced" not in reply.headers


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r'"[a-c]\\\d"\n'), ("lark", r'start: "\"" "a".."c" /\\[0-9]/ "\"\n"')],
)
def test_input_of_a_custom_tool_matches_its_grammar(client, syntax, definition):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "label"}
    (call,) = client.responses.create(
        model=MODEL, input="Label Ada.", tools=[tool | {"format": format}], tool_choice=tool
    ).output
    assert re.fullmatch(r'"[a-c]\\[0-9]"\n', call.input)


@pytest.mark.parametrize("name", ["shell", "local_shell", "apply_patch"])
def test_call_of_a_built_in_tool_fits_its_item(client, name):
    tool = {"type": name}
    (call,) = client.responses.create(
        model=MODEL,
        input="Delete the file a.txt.",
        tools=[tool],
        tool_choice=tool,
        temperature=0,
        max_output_tokens=200,
    ).output
    assert call.type == f"{name}_call", call
    type(call).model_validate(call.to_dict(), strict=True)
