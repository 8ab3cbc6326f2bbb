"""What agents need of Responses: built-in and loaded tools, counting and compaction."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tailrace.protocol.events import Reasoning, Text
from tailrace.protocol.jobs import InputGrammar, Message, ToolCall
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import MODEL, read_frames
from tests.support.openapi import check_reply

EVENT = TypeAdapter(ResponseStreamEvent)
HELLO = {"role": "user", "content": "Hi"}
SEARCH = {"type": "tool_search", "execution": "client"}
WEB = {"type": "web_search"}
SUMMARY = script.saying(Reasoning(0, "Hm"), Text(0, "They said "), Text(0, "hello."))


def function(name, **fields):
    return {"type": "function", "name": name} | fields


def more_tools(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": tools}


@pytest.fixture
def ask(gateway, worker):
    """Streams a response, holds it to both descriptions, and returns it with the job's chat."""

    async def ask(*items, **fields):
        body = {"model": MODEL, "input": items or [HELLO], "stream": True} | fields
        reply = await gateway.http.post("/v1/responses", json=body)
        data = await reply.read()
        assert reply.status == 200, data
        check_reply("POST /v1/responses", 200, reply.content_type, data)
        steps = read_frames(data)
        for step in steps:
            EVENT.validate_python(step, strict=True)
        response = steps[-1]["response"]
        for stage in ("added", "done"):
            sent = [s["item"] for s in steps if s["type"] == f"response.output_item.{stage}"]
            assert [item["id"] for item in sent] == [item["id"] for item in response["output"]]
        assert sent == response["output"]
        return response, worker.jobs[-1].task.prompts[0]

    return ask


def listed(chat):
    return {tool.name: "in place" if tool.deferred else "on top" for tool in chat.tools}


FAILED = {"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}}
LATE = {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}}


@pytest.mark.parametrize(
    ("tool", "field", "arguments", "result", "told"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            "action",
            {"commands": ["ls", "sleep 9"], "timeout_ms": 5},
            {"type": "shell_call_output", "output": [FAILED, LATE]},
            "Exit code: 2\nstdout:\na\nstderr:\nb\nTimed out.",
        ),
        (
            {"type": "local_shell"},
            "action",
            {"command": ["ls", "-l"]},
            {"type": "local_shell_call_output", "output": "a"},
            "a",
        ),
        (
            {"type": "apply_patch"},
            "operation",
            {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"},
            {"type": "apply_patch_call_output", "status": "failed", "output": "No a.py"},
            "The patch failed.\nNo a.py",
        ),
        (
            SEARCH,
            "arguments",
            {"query": "calendar"},
            {"type": "tool_search_output", "tools": []},
            "No tool was found.",
        ),
    ],
)
async def test_built_in_tool_is_a_function_to_the_model_and_its_own_item_to_the_client(
    ask, worker, tool, field, arguments, result, told
):
    name, written = tool["type"], json.dumps(arguments, separators=(",", ":"))
    worker.script = script.saying(*script.calling(0, name, *written), reason="tool_calls")
    response, chat = await ask(tools=[tool], tool_choice="required")
    assert arguments.keys() <= chat.tools[0].parameters["properties"].keys()
    (call,) = response["output"]
    assert (call["type"], call["status"]) == (f"{name}_call", "completed")
    assert arguments.items() <= call[field].items()

    answer = result | {"call_id": call["call_id"]}
    _, sent = await ask(HELLO, call, answer, tools=[tool])
    _, stored = await ask(answer, tools=[tool], previous_response_id=response["id"])
    assert sent == stored
    assert sent.messages[1:] == (
        Message("assistant", calls=(ToolCall(call["call_id"], name, written),)),
        Message("tool", told, call_id=call["call_id"]),
    )


@pytest.mark.parametrize(
    ("written", "ends", "status"),
    [('{"commands": ["rm', False, "incomplete"), ('{"commands": 1}', True, "completed")],
)
async def test_broken_call_of_a_built_in_tool_is_delivered_as_written(
    ask, worker, written, ends, status
):
    calling = script.calling(0, "shell", written, ends=ends)
    worker.script = script.saying(*calling, reason="tool_calls" if ends else "length")
    response, _ = await ask(tools=[{"type": "shell"}])
    (call,) = response["output"]
    assert (call["type"], call["arguments"], call["status"]) == ("function_call", written, status)


async def test_built_in_tool_can_be_forced_beside_a_function_of_its_name(ask, worker):
    _, chat = await ask(tools=[function("shell"), {"type": "shell"}], tool_choice={"type": "shell"})
    assert [(tool.name, tool.strict) for tool in chat.tools] == [("shell", False), ("shell_", True)]
    assert worker.jobs[-1].task.steering.allowed_tools == ("shell_",)


async def test_background_call_of_a_built_in_tool_is_kept_from_older_gateways(
    gateway, worker, ask, redis_server, cell
):
    worker.script = script.saying(*script.calling(0, "shell", '{"commands": []}'))
    for tool, version in ((function("shell"), 1), ({"type": "shell"}, 2)):
        response, _ = await ask(tools=[tool], background=True)
        spec = redis_server.client.hget(Keys(cell).job(worker.jobs[-1].id), "view")
        assert json.loads(spec)["format"] == version
        again = await gateway.http.get(f"/v1/responses/{response['id']}?stream=true")
        assert read_frames(await again.read())[-1]["response"] == response


async def test_additional_tools_are_listed_if_they_lead_and_defined_in_place_if_not(ask, worker):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+"}
    run = {"type": "custom", "name": "exec", "format": grammar}
    leading = more_tools({"type": "namespace", "name": "functions", "tools": [run]})
    worker.script = script.saying(*script.calling(0, "exec", '{"input": "aa"}'))
    first, chat = await ask(leading, HELLO)
    assert (chat.messages, listed(chat)) == ((Message("user", "Hi"),), {"exec": "on top"})
    assert chat.tools[0].grammar == InputGrammar("regex", "a+")
    (call,) = first["output"]
    assert (call["namespace"], call["name"], call["input"]) == ("functions", "exec", "aa")

    _, chat = await ask(more_tools(function("late")), previous_response_id=first["id"])
    assert listed(chat) == {"exec": "on top", "late": "in place"}
    assert chat.messages[-1].role == "developer"
    assert '{"name":"late"}' in chat.messages[-1].content


async def test_deferred_tool_is_hidden_until_a_search_finds_it(ask, worker):
    rain = function("rain", defer_loading=True)
    rare = {"type": "namespace", "name": "sky", "description": "", "tools": [rain]}
    _, before = await ask(tools=[SEARCH, rare])
    assert listed(before) == {"tool_search": "on top"}

    worker.script = script.saying(*script.calling(0, "sky__rain", "{}"))
    call = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "rain"}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [rare]}
    response, after = await ask(HELLO, call, found, tools=[SEARCH, rare])
    assert listed(after) == {"tool_search": "on top", "sky__rain": "in place"}
    assert after.messages[-1].call_id == "c"
    assert '"name":"sky__rain"' in after.messages[-1].content
    assert [(c["namespace"], c["name"]) for c in response["output"]] == [("sky", "rain")]


async def test_deferred_tool_is_listed_if_it_is_forced_or_nothing_could_find_it(ask):
    rare = function("rain", defer_loading=True)
    _, forced = await ask(tools=[SEARCH, rare], tool_choice=function("rain"))
    _, unfindable = await ask(tools=[{"type": "tool_search"}, rare])
    assert listed(forced) == {"tool_search": "on top", "rain": "on top"}
    assert listed(unfindable) == {"rain": "on top"}


async def test_hosted_tool_is_left_out_among_others_or_if_no_call_is_wanted(ask):
    response, chat = await ask(tools=[WEB, function("f")])
    assert [tool["name"] for tool in response["tools"]] == list(listed(chat)) == ["f"]
    _, chat = await ask(tools=[WEB], tool_choice="none")
    assert not chat.tools


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [WEB]}, "tools[0].type"),
        ({"tools": [WEB, {"type": "file_search"}]}, "tools[0].type"),
        (
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]},
            "tools[0].type",
        ),
        ({"input": [more_tools(WEB), HELLO]}, "input[0].tools[0].type"),
        ({"tools": [WEB, function("f")], "tool_choice": WEB}, "tool_choice"),
        (
            {
                "tools": [WEB, function("f")],
                "tool_choice": {"type": "allowed_tools", "tools": [WEB]},
            },
            "tool_choice",
        ),
    ],
)
async def test_hosted_tool_is_refused_if_the_answer_would_rest_on_it(gateway, fields, param):
    with pytest.raises(openai.BadRequestError, match="Tailrace cannot run") as caught:
        await gateway.sdk.responses.create(**{"model": MODEL, "input": "Hi"} | fields)
    assert caught.value.param == param


async def test_codexs_other_items_reach_the_model(ask):
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count"},
    ]
    response, chat = await ask(
        {"type": "compaction", "encrypted_content": "gAAAA"},
        {"type": "agent_message", "author": "/root", "recipient": "/root/kid", "content": parts},
        {"type": "function_call_output", "name": "notify", "output": "Built"},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        reasoning={"effort": "low"},
    )
    foreign, *others = chat.messages
    assert "another server encrypted it" in foreign.content
    assert others == [Message("user", "Task:\nCount"), Message("tool", "Built", name="notify")]
    assert chat.reasoning_effort == response["reasoning"]["effort"] == "high"


async def test_input_tokens_are_those_of_the_prompt_that_a_response_would_have(
    gateway, worker, ask
):
    first, _ = await ask()
    fields = {"instructions": "Rules", "tools": [function("f")], "text": {"verbosity": "low"}}
    fields["previous_response_id"] = first["id"]
    response, chat = await ask(**fields)
    count = await gateway.sdk.responses.input_tokens.count(input="Hi", **fields)
    assert worker.jobs[-1].task.prompt == chat
    assert count.to_dict() == {
        "object": "response.input_tokens",
        "input_tokens": response["usage"]["input_tokens"],
    }


LONG = [
    more_tools(function("read")),
    {"role": "developer", "content": "Rules"},
    {"role": "user", "content": "A long paste. " * 400},
    {"role": "user", "content": "Fix it"},
    {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "A file"},
]


def assert_compacted(chat):
    rules, wish, summary, question = (message.content for message in chat.messages)
    assert (rules, wish, question, listed(chat)) == ("Rules", "Fix it", "Hi", {"read": "on top"})
    assert summary.endswith("\nThey said hello.")


async def test_compaction_replaces_the_history_with_the_models_summary(gateway, worker, ask):
    worker.script = SUMMARY
    first, _ = await ask(*LONG[:4])
    reply = await gateway.sdk.responses.with_raw_response.compact(
        model=MODEL, previous_response_id=first["id"], input=LONG[4:]
    )
    (body,) = check_reply("POST /v1/responses/compact", 200, "application/json", reply.content)
    task = worker.jobs[-1].task
    *_, result, request = task.prompts[0].messages
    assert (result.content, task.steering.tool_choice) == ("A file", "none")
    assert "summary" in request.content
    assert body["output"][-1]["type"] == "compaction"
    assert_compacted((await ask(*body["output"], HELLO))[1])


async def test_trigger_compacts_a_chain_of_responses(ask, worker):
    worker.script = SUMMARY
    response, _ = await ask(*LONG, {"type": "compaction_trigger"})
    assert [item["type"] for item in response["output"]] == ["reasoning", "compaction"]
    _, chat = await ask(previous_response_id=response["id"])
    messages = tuple(message for message in chat.messages if not message.reasoning)
    assert_compacted(type(chat)(messages, tools=chat.tools))


@pytest.mark.parametrize(
    ("saying", "code"),
    [
        (script.saying(Text(0, "They"), reason="length"), "context_length_exceeded"),
        (script.saying(), "empty_summary"),
    ],
)
async def test_history_is_never_replaced_by_half_a_summary_or_none(
    gateway, worker, ask, saying, code
):
    worker.script = saying
    with pytest.raises(openai.APIStatusError) as caught:
        await gateway.sdk.responses.compact(model=MODEL, input=LONG)
    assert caught.value.code == code
    response, _ = await ask(*LONG, {"type": "compaction_trigger"})
    _, chat = await ask(previous_response_id=response["id"])
    assert "A file" in [message.content for message in chat.messages]


# Of `ResponseResource`, in the Open Responses specification of 2026-10-23.
NULLABLE = """completed_at error incomplete_details instructions max_output_tokens max_tool_calls
previous_response_id prompt_cache_key reasoning safety_identifier usage"""
NEVER_NULL = """background created_at frequency_penalty id metadata model object output
parallel_tool_calls presence_penalty service_tier status store temperature text tool_choice tools
top_logprobs top_p truncation"""


async def test_response_has_the_fields_that_open_responses_requires(gateway, ask):
    form = {"type": "json_schema", "name": "n", "schema": {}}
    done, _ = await ask(tools=[function("f")], text={"format": form}, presence_penalty=0.5)
    queued = await gateway.sdk.responses.create(model=MODEL, input="Hi", background=True)
    for response in (done, queued.to_dict()):
        assert set(NULLABLE.split()) <= response.keys()
        assert [name for name in NEVER_NULL.split() if response[name] is None] == []
    assert done["presence_penalty"] == 0.5
    assert done["tools"] == [function("f", description=None, parameters=None, strict=False)]
    assert done["text"]["format"] == form | {"description": None, "strict": False}
