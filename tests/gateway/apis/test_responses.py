import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tailrace.gateway.serving import relay
from tailrace.protocol import jobs
from tailrace.protocol.events import Failed, Text
from tests.gateway import script
from tests.gateway.support import MODEL, RESPONSE, steps_of

TOOLS = [{"type": "function", "name": "weather", "parameters": script.WEATHER}]
EVENT = TypeAdapter(ResponseStreamEvent)


async def test_turn_is_the_same_streamed_and_whole_and_is_accepted_back(gateway, worker):
    worker.script = script.AGENT_TURN
    whole = await gateway.sdk.responses.create(**RESPONSE, tools=TOOLS)
    Response.model_validate(whole.to_dict(), strict=True)
    async with gateway.sdk.responses.stream(**RESPONSE, tools=TOOLS) as stream:
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "Let me look.")
        assert [call.arguments for call in calls] == script.AGENT_ARGUMENTS
        usage = response.usage
        assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (20, 9, 29)
        assert usage.input_tokens_details.cached_tokens == 16
        assert usage.output_tokens_details.reasoning_tokens == 2

        results = [
            {"type": "function_call_output", "call_id": c.call_id, "output": "sun"} for c in calls
        ]
        await gateway.sdk.responses.create(model=MODEL, input=[*response.output, *results])
        past = tuple(jobs.ToolCall(c.call_id, c.name, c.arguments) for c in calls)
        assert worker.jobs[-1].task.prompts[0].messages == (
            jobs.Message("assistant", "Let me look.", reasoning="Two cities.", calls=past),
            *(jobs.Message("tool", "sun", call_id=call.id) for call in past),
        )


async def test_every_event_has_the_sdks_type_and_items_are_done_as_in_the_end(gateway, worker):
    worker.script = script.AGENT_TURN
    steps = await steps_of(gateway, tools=TOOLS)
    for step in steps:
        EVENT.validate_python(step, strict=True)
    assert [step["type"].removeprefix("response.") for step in steps[:9]] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "reasoning_text.delta",
        "reasoning_text.delta",
        "reasoning_text.done",
        "content_part.done",
        "output_item.done",
    ]
    done = [step["item"] for step in steps if step["type"] == "response.output_item.done"]
    assert (steps[-1]["type"], steps[-1]["response"]["output"]) == ("response.completed", done)


async def test_custom_input_streams_unescaped_and_namespaces_come_back(gateway, worker):
    patch = '*** Begin Patch\n+  "é" 🙂 \\\n'
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "Air", "tools": TOOLS},
    ]
    worker.script = script.saying(
        *script.calling(0, "patch", *json.dumps({"input": patch})),
        *script.calling(1, "sky__weather"),
        *script.calling(2, "undeclared", "{}"),
        reason="tool_calls",
    )
    steps = [EVENT.validate_python(step) for step in await steps_of(gateway, tools=tools)]
    deltas = [s.delta for s in steps if s.type == "response.custom_tool_call_input.delta"]
    assert deltas == list(patch)
    custom, spaced, undeclared = output = steps[-1].response.output
    assert (custom.type, custom.input) == ("custom_tool_call", patch)
    assert (spaced.namespace, spaced.name, spaced.arguments) == ("sky", "weather", "{}")
    assert (undeclared.type, undeclared.name) == ("function_call", "undeclared")

    worker.script = script.records
    await gateway.sdk.responses.create(model=MODEL, input=output, tools=tools)
    calls = worker.jobs[-1].task.prompts[0].messages[0].calls
    assert [call.name for call in calls] == ["patch", "sky__weather", "undeclared"]
    assert json.loads(calls[0].arguments) == {"input": patch}


async def test_reasoning_comes_back_through_encrypted_content_alone(gateway, worker):
    worker.script = script.AGENT_TURN
    include = ["reasoning.encrypted_content"]
    first = await gateway.sdk.responses.create(**RESPONSE, store=False, include=include)
    sealed = first.output[0].encrypted_content
    item = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": sealed}
    await gateway.sdk.responses.create(model=MODEL, input=[item])
    assert worker.jobs[-1].task.prompts[0].messages[0].reasoning == "Two cities."


async def test_call_cut_by_the_limit_is_incomplete_and_stays_open(gateway, worker):
    worker.script = script.saying(
        *script.calling(0, "weather", '{"ci', ends=False), reason="length"
    )
    last = EVENT.validate_python((await steps_of(gateway, max_output_tokens=9))[-1])
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    (call,) = last.response.output
    assert (call.status, call.arguments) == ("incomplete", '{"ci')
    assert worker.jobs[0].task.stopping.max_tokens == 9


async def test_long_prompt_is_a_400_whole_and_a_failed_event_streamed(gateway):
    long = {"input": "a" * script.MAX_MODEL_LEN}
    with pytest.raises(openai.BadRequestError) as caught:
        await gateway.sdk.responses.create(**RESPONSE | long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    created, failed = await steps_of(gateway, **long)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"] == {
        "code": "context_length_exceeded",
        "message": "prompt is too long",
    }


async def test_failure_in_a_call_never_marks_it_done(gateway, worker):
    cut = script.saying(*script.calling(0, "weather", "{", ends=False))
    worker.script = lambda job: [*cut(job)[:-1], [Failed(500, "nan", "NaN")]]
    steps = [EVENT.validate_python(step) for step in await steps_of(gateway)]
    assert "response.output_item.done" not in [step.type for step in steps]
    response = steps[-1].response
    assert (response.error.code, response.output[0].status) == ("server_error", "incomplete")


async def test_ping_is_an_in_progress_event_that_the_sdk_takes(gateway, worker, monkeypatch):
    monkeypatch.setattr(relay, "PING_INTERVAL", 0.01)
    worker.script, worker.hold_back = script.saying(Text(0, "a"), Text(0, "b")), 2
    last = None
    async with gateway.sdk.responses.stream(**RESPONSE) as stream:
        async for step in stream:
            if step.type == "response.in_progress" and last.type == "response.output_text.delta":
                assert step.sequence_number == last.sequence_number
                worker.hold_back = 0
            last = step
    assert last.response.output_text == "ab"
