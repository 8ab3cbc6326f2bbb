"""Requests in the shape of each client's, and what that client needs of the reply."""

import json

import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tailrace.protocol.events import Failed, Text
from tailrace.protocol.jobs import Message, ToolCall
from tests.gateway import script
from tests.gateway.support import CHAT, CHAT_PATH, MODEL, read_frames

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": script.WEATHER}}]


@pytest.fixture(autouse=True)
def agent_turn(worker):
    worker.script = script.AGENT_TURN


async def stream(gateway, path, body, headers=None):
    response = await gateway.http.post(path, json=body | {"stream": True}, headers=headers)
    assert response.status == 200
    return read_frames(await response.read())


def deltas(chunks):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"]]


def text(content, **fields):
    return {"type": "text", "text": content} | fields


async def test_openais_sdk_gets_the_same_turn_streamed_and_whole(gateway):
    whole = await gateway.sdk.chat.completions.create(**CHAT, tools=TOOLS)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    usage = {"stream_options": {"include_usage": True}}
    async with gateway.sdk.chat.completions.stream(**CHAT, tools=TOOLS, **usage) as helper:
        streamed = await helper.get_final_completion()
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
        assert [call.function.arguments for call in message.tool_calls] == script.AGENT_ARGUMENTS
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2


async def test_empty_and_cut_calls_are_delivered_and_accepted_back(gateway, worker):
    calls = [*script.calling(0, "now"), *script.calling(1, "weather", '{"ci', ends=False)]
    worker.script = script.saying(*calls, reason="length")
    (choice,) = (await gateway.sdk.chat.completions.create(**CHAT, tools=TOOLS)).choices
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    await gateway.sdk.chat.completions.create(model=MODEL, messages=[choice.message])
    past = worker.jobs[-1].task.prompts[0].messages[0].calls
    assert [call.arguments for call in past] == ["{}", '{"ci']


@pytest.mark.parametrize("header", [{"x-api-key": "key"}, {"Authorization": "Bearer key"}])
async def test_claude_code(worker, start_gateway, header):
    gateway = await start_gateway(api_keys=("key",), default_model=MODEL)
    cached = {"cache_control": {"type": "ephemeral"}}
    turn = [
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"z": 1, "a": "é"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}
    result["content"] = [text("No"), text("file")]
    body = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 32000,
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Rules", **cached)],
        "messages": [
            {"role": "user", "content": [text("Read it", **cached)]},
            {"role": "assistant", "content": turn},
            {"role": "user", "content": [text("Also"), result]},
            {"role": "system", "content": "Reminder"},
        ],
        "tools": [
            {"name": "Read", "description": "Reads", "input_schema": script.WEATHER} | cached,
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }
    headers = header | {"anthropic-version": "2023-06-01", "anthropic-beta": "anything"}
    steps = await stream(gateway, "/v1/messages?beta=true", body, headers)
    assert steps[0]["message"]["model"] == "claude-sonnet-4-5"
    assert (steps[-2]["delta"]["stop_reason"], steps[-1]["type"]) == ("tool_use", "message_stop")
    (chat,) = worker.jobs[0].task.prompts
    assert [tool.name for tool in chat.tools] == ["Read"]
    assert chat.messages == (
        Message("system", "Rules"),
        Message("user", "Read it"),
        Message(
            "assistant", reasoning="Hm", calls=(ToolCall("toolu_1", "Read", '{"z":1,"a":"é"}'),)
        ),
        Message("tool", "Error: No\nfile", call_id="toolu_1"),
        Message("user", "Also"),
        Message("system", "Reminder"),
    )


async def test_codex(gateway, worker):
    def said(role, content):
        return {"type": "message", "role": role, "content": [text(content, type="input_text")]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    function = {
        "type": "function",
        "name": "weather",
        "strict": False,
        "parameters": script.WEATHER,
    }
    summary = [text("Plan", type="summary_text")]
    body = {
        "model": MODEL,
        "instructions": "Rules",
        "input": [
            said("developer", "Sandbox"),
            said("user", "Fix it"),
            {"type": "reasoning", "summary": summary, "content": None, "encrypted_content": "gAAA"},
            {"type": "web_search_call", "status": "completed"},
            {"type": "custom_tool_call", "call_id": "c1", "name": "apply_patch", "input": "a\n"},
            {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done"},
        ],
        "tools": [
            function,
            {"type": "custom", "name": "apply_patch", "description": "Edits", "format": grammar},
            {"type": "namespace", "name": "mcp__sky__", "description": "Sky", "tools": [function]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    steps = await stream(gateway, "/v1/responses", body)
    items = [step["item"] for step in steps if step["type"] == "response.output_item.done"]
    assert [item["arguments"] for item in items[2:]] == script.AGENT_ARGUMENTS
    assert steps[-1]["type"] == "response.completed"
    response = steps[-1]["response"]
    assert response["id"] == f"resp_{worker.jobs[0].id}"
    assert {"input_tokens", "output_tokens", "total_tokens"} <= response["usage"].keys()

    (chat,) = worker.jobs[0].task.prompts
    assert [tool.name for tool in chat.tools] == ["weather", "apply_patch", "mcp__sky__weather"]
    assert grammar["definition"] in chat.tools[1].description
    assert chat.tools[2].description == "Sky"
    patch = ToolCall("c1", "apply_patch", '{"input":"a\\n"}')
    assert chat.messages == (
        Message("system", "Rules"),
        Message("developer", "Sandbox"),
        Message("system", "Keep your answers brief, and leave out what was not asked for."),
        Message("user", "Fix it"),
        Message("assistant", reasoning="Plan", calls=(patch,)),
        Message("tool", "Done", call_id="c1"),
    )


async def test_opencode_and_kilo(gateway, worker):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    past = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "sun"},
    ]
    body = {"model": MODEL, "messages": CHAT["messages"] + past, "max_tokens": 32000}
    body |= {"tools": TOOLS, "tool_choice": "auto", "stream_options": {"include_usage": True}}
    chunks = await stream(gateway, CHAT_PATH, body)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["total_tokens"]) == ([], 29)
    assert chunks[-2]["choices"][0]["finish_reason"] == "tool_calls"
    opening = next(delta for delta in deltas(chunks) if "tool_calls" in delta)
    assert opening["tool_calls"][0]["function"] == {"name": "weather", "arguments": ""}
    assert worker.jobs[0].task.prompts[0].messages[1].reasoning == "Hm"


async def test_aichat(gateway):
    sent = deltas(await stream(gateway, CHAT_PATH, CHAT | {"tools": TOOLS}))
    reasoning = [delta for delta in sent if "reasoning_content" in delta]
    assert reasoning == [{"reasoning_content": "Two "}, {"reasoning_content": "cities."}]
    calls = [delta["tool_calls"] for delta in sent if "tool_calls" in delta]
    assert ["id" in call for (call,) in calls] == [True, False, False, False, True, False]


async def test_open_webui(gateway, worker):
    worker.script = lambda job: [*script.AGENT_TURN(job)[:-1], [Failed(500, "nan", "NaN")]]
    body = CHAT | {"tools": TOOLS, "metadata": {"chat_id": "1"}}
    *chunks, failure = await stream(gateway, CHAT_PATH, body)
    calls = [call for delta in deltas(chunks) for call in delta.get("tool_calls", ())]
    assert [call["index"] for call in calls] == [0, 0, 0, 0, 1, 1]
    assert list(failure) == ["error"]


async def test_langchain(gateway, worker):
    class City(pydantic.BaseModel):
        name: str

    worker.script = script.saying(Text(0, json.dumps({"name": "Bern"})))
    options = {"response_format": City, "max_completion_tokens": 50}
    reply = await gateway.sdk.chat.completions.parse(**CHAT, **options)
    assert reply.choices[0].message.parsed == City(name="Bern")
    task = worker.jobs[0].task
    assert (task.steering.constraint.value["required"], task.stopping.max_tokens) == (["name"], 50)


async def test_default_model_that_is_not_served_is_named(start_gateway):
    gateway = await start_gateway(default_model="absent")
    assert (await gateway.sdk.chat.completions.create(**CHAT)).model == MODEL
    response = await gateway.http.post(CHAT_PATH, json=CHAT | {"model": "gpt"})
    assert response.status == 404
    assert "default model 'absent'" in (await response.json())["error"]["message"]
