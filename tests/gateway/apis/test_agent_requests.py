import json

import pytest

from tailrace.gateway.http import limits
from tailrace.protocol import jobs
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Constraint, Message, Steering
from tests.gateway.apis.support import AGENT_BASES, CHAT, HELLO, TEXT, assert_names, parse

MESSAGES, RESPONSES = AGENT_BASES
SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}
IMAGE = {"type": "image", "source": {"type": "file", "file_id": "f"}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


def task(path, **fields):
    """As a worker reads it."""
    call = parse(path, **AGENT_BASES.get(path, {}) | fields)
    return jobs.decode_job(jobs.encode_job(call.job("id"))).task


def chat(path, **fields):
    return task(path, **fields).prompts[0]


def refusal(path, **fields):
    with pytest.raises(RequestError) as caught:
        task(path, **fields)
    return caught.value.event


def tool(path, name, schema=SCHEMA, **fields):
    if path == MESSAGES:
        return {"name": name, "input_schema": schema} | fields
    function = {"name": name, "parameters": schema} | fields
    return {"type": "function"} | ({"function": function} if path == CHAT else function)


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_tool_keeps_its_order_of_keys_and_its_big_integers(path):
    schema = {"z": {"maximum": 10**30 + 1, "minimum": -(2**63) - 1}, "a": 1.0}
    (kept,) = chat(path, tools=[tool(path, "f", schema, description="d", strict=True)]).tools
    assert (kept.name, kept.description, kept.strict) == ("f", "d", True)
    assert json.dumps(kept.parameters) == json.dumps(schema)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("schema", [nested(400), ["a"], 7], ids=["deep", "list", "number"])
def test_odd_schema_reaches_the_model_as_text_unless_it_is_strict(path, schema):
    (kept,) = chat(path, tools=[tool(path, "f", schema)]).tools
    assert kept.description.endswith(json.dumps(schema, separators=(",", ":")))
    assert refusal(path, tools=[tool(path, "f", schema, strict=True)]).param.startswith("tools[0].")


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_empty_and_huge_schemas_are_taken(path):
    huge = {"properties": {f"p{i}": {"enum": [i]} for i in range(5000)}}
    schemas = [None, True, [], {}, huge, nested(limits.MAX_DEPTH - 1)]
    tools = chat(path, tools=[tool(path, f"f{i}", s) for i, s in enumerate(schemas)]).tools
    assert [kept.parameters for kept in tools] == [None, None, None, *schemas[3:]]


@pytest.mark.parametrize("path", ["/tokenize", "/apply-template"])
def test_tokenizer_routes_render_the_same_chat(path):
    fields = {"messages": HELLO, "tools": [tool(CHAT, "f")], "reasoning_effort": "low"}
    rendered = task(path, **fields)
    assert (rendered.prompt if path == "/tokenize" else rendered.chat) == chat(CHAT, **fields)


ONLY_G = Steering(tool_choice="required", allowed_tools=("g",), parallel_calls=False)
G = {"type": "function", "function": {"name": "g"}}


@pytest.mark.parametrize(
    ("path", "choice", "steering"),
    [
        (CHAT, "none", Steering(tool_choice="none")),
        (CHAT, "required", Steering(tool_choice="required")),
        (CHAT, G, ONLY_G),
        (
            CHAT,
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [G]}},
            Steering(allowed_tools=("g",)),
        ),
        (MESSAGES, {"type": "none"}, Steering(tool_choice="none")),
        (MESSAGES, {"type": "any"}, Steering(tool_choice="required")),
        (MESSAGES, {"type": "tool", "name": "g", "disable_parallel_tool_use": True}, ONLY_G),
        (RESPONSES, "required", Steering(tool_choice="required")),
        (RESPONSES, {"type": "function", "name": "g"}, ONLY_G),
        (
            RESPONSES,
            {"type": "allowed_tools", "mode": "required", "tools": [tool(RESPONSES, "g")]},
            Steering(tool_choice="required", allowed_tools=("g",)),
        ),
    ],
)
def test_tool_choice_steers(path, choice, steering):
    tools = [tool(path, "f"), tool(path, "g")]
    assert task(path, tools=tools, tool_choice=choice).steering == steering


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_parallel_calls_can_be_forbidden(path):
    steering = task(path, tools=[tool(path, "f")], parallel_tool_calls=False).steering
    assert steering == Steering(parallel_calls=False)


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {}, (None, None, None)),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 5}}, (True, None, 5)),
        (CHAT, {"thinking": {"type": "disabled"}}, (False, None, None)),
        (CHAT, {"thinking": {"enable": True}, "thinking_token_budget": 0}, (True, None, 0)),
        (CHAT, {"thinking": {"enable": False}, "reasoning_effort": "low"}, (False, "low", None)),
        (CHAT, {"reasoning_effort": "high"}, (True, "high", None)),
        (CHAT, {"reasoning_effort": "none"}, (False, None, None)),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, (False, None, None)),
        (CHAT, {"thinking_token_budget": -1}, (None, None, limits.MAX_INT)),
        (MESSAGES, {"output_config": {"effort": "max"}}, (None, "max", None)),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, (True, None, None)),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 8}}, (True, None, 8)),
        (MESSAGES, {"thinking": {"type": "disabled"}}, (False, None, None)),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}, (True, "low", None)),
        (RESPONSES, {"reasoning": {"effort": "none"}}, (False, None, None)),
    ],
)
def test_thinking_is_switched_and_budgeted(path, fields, expected):
    generate = task(path, **fields)
    (prompt,) = generate.prompts
    assert (prompt.thinking, prompt.reasoning_effort, generate.steering.thinking_budget) == expected


FORMAT = {"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": True}


@pytest.mark.parametrize(
    ("path", "param", "given", "kind", "value"),
    [
        (CHAT, "response_format", {"type": "json_object"}, "json", {"type": "object"}),
        (TEXT, "response_format", {"type": "json_schema", "json_schema": FORMAT}, "json", SCHEMA),
        (CHAT, "structured_outputs.json", SCHEMA, "json", SCHEMA),
        (CHAT, "structured_outputs.json", json.dumps(SCHEMA), "json", SCHEMA),
        (TEXT, "structured_outputs.regex", "a+", "regex", "a+"),
        (CHAT, "structured_outputs.choice", ["a", "b"], "choice", ["a", "b"]),
        (TEXT, "structured_outputs.grammar", 'start: "a"', "grammar", 'start: "a"'),
        (MESSAGES, "output_config.format", FORMAT, "json", SCHEMA),
        (MESSAGES, "output_format", FORMAT, "json", SCHEMA),
        (RESPONSES, "text.format", FORMAT, "json", SCHEMA),
    ],
)
def test_constraint_reaches_the_job_with_the_name_of_its_field(path, param, given, kind, value):
    outer, _, inner = param.partition(".")
    steering = task(path, **{outer: {inner: given} if inner else given}).steering
    assert steering.constraint == Constraint(kind, value, param)


def test_billing_header_never_reaches_the_prompt():
    header = "x-anthropic-billing-header: cc_version=2; cch=1;"
    blocks = [{"type": "text", "text": text} for text in (header, "Rules")]
    for prompt in (
        chat(MESSAGES, system=blocks),
        chat(MESSAGES, system=f"{header}\nRules"),
        chat(CHAT, messages=[{"role": "system", "content": blocks}, *HELLO]),
    ):
        assert prompt.messages == (Message("system", "Rules"), Message("user", "Hi"))
    assert chat(MESSAGES, system=blocks[:1]).messages == (Message("user", "Hi"),)


def test_final_assistant_turn_is_a_prefill_unless_it_is_empty():
    prefill, empty = (
        chat(MESSAGES, messages=[*HELLO, {"role": "assistant", "content": text}])
        for text in ("{", "")
    )
    assert (prefill.continue_final_message, prefill.add_generation_prompt) == (True, False)
    assert prefill.messages[-1] == Message("assistant", "{")
    assert empty == chat(MESSAGES)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_text_document_is_taken_as_text():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}
    assert chat(MESSAGES, messages=user(document)).messages == (Message("user", "T\nBody"),)


def test_namespaced_name_never_takes_another_tools():
    space = {"type": "namespace", "name": "a", "tools": [tool(RESPONSES, "b")]}
    tools = chat(RESPONSES, tools=[tool(RESPONSES, "a__b"), space]).tools
    assert len({kept.name for kept in tools}) == 2


LINK = {"type": "image", "source": {"type": "url"}}
SEALED = {"type": "reasoning", "encrypted_content": "tailrace.1.?"}


@pytest.mark.parametrize(
    ("path", "fields", "param", "cause"),
    [
        (MESSAGES, {"messages": user(IMAGE)}, "messages[0].content[0].source.type", "'url'"),
        (MESSAGES, {"messages": user(LINK)}, "messages[0].content[0].source.url", "Missing"),
        (MESSAGES, {"messages": user(PDF)}, "messages[0].content[0]", "'document'"),
        (MESSAGES, {"messages": user({"type": "text"})}, "messages[0].content[0].text", "Missing"),
        (MESSAGES, {"messages": user({"type": "thinking"})}, "messages[0].content[0]", "belongs"),
        (MESSAGES, {"tools": [{}]}, "tools[0].name", "Missing"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice", "'f'"),
        (RESPONSES, {"input": user({"type": "input_file"})}, "input[0].content[0]", "input_file"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "input[0]", "'computer_call'"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0].encrypted_content", "Missing"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0].call_id", "Missing"),
        (RESPONSES, {"input": [SEALED]}, "input[0].encrypted_content", "altered"),
        (RESPONSES, {"input": []}, "input", "nothing"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        (RESPONSES, {"background": True, "store": False}, "background", "needs 'store'"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "stored"),
    ],
)
def test_what_cannot_be_served_is_named(path, fields, param, cause):
    failure = refusal(path, **fields)
    assert_names(failure, param)
    assert cause in failure.message
