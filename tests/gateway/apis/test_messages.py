import json

import anthropic
import pytest
from anthropic import types
from pydantic import TypeAdapter

from tailrace.gateway.serving import relay
from tailrace.protocol import jobs
from tailrace.protocol.events import Failed, Text
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import CHAT, MODEL, read_frames

PATH = "/v1/messages"
ASK = CHAT | {"max_tokens": 100}
TOOLS = [{"name": "weather", "input_schema": script.WEATHER}]
EVENT = TypeAdapter(types.RawMessageStreamEvent)


async def both_forms(gateway, **fields):
    whole = await gateway.claude.messages.create(**ASK | fields)
    types.Message.model_validate(whole.to_dict(), strict=True)
    assert whole.id == f"msg_{whole._request_id}"
    async with gateway.claude.messages.stream(**ASK | fields) as stream:
        return whole, await stream.get_final_message()


async def test_turn_is_the_same_streamed_and_whole_and_is_accepted_back(gateway, worker):
    worker.script = script.AGENT_TURN
    whole, streamed = await both_forms(gateway, tools=TOOLS)
    for message in (whole, streamed):
        thinking, text, *uses = message.content
        assert (thinking.thinking, text.text) == ("Two cities.", "Let me look.")
        assert thinking.signature == whole.content[0].signature != ""
        assert [use.input for use in uses] == list(map(json.loads, script.AGENT_ARGUMENTS))
        assert message.stop_reason == "tool_use"
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (
            4,
            16,
            9,
        )

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "sun"} for use in uses]
    past = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    await gateway.claude.messages.create(**ASK | {"messages": CHAT["messages"] + past})
    _, turn, *answers = worker.jobs[-1].task.prompts[0].messages
    assert (turn.reasoning, turn.content) == ("Two cities.", "Let me look.")
    assert [json.loads(call.arguments) for call in turn.calls] == [use.input for use in uses]
    assert answers == [jobs.Message("tool", "sun", call_id=call.id) for call in turn.calls]


async def test_blocks_never_overlap_and_every_event_has_the_sdks_type(gateway, worker):
    worker.script = script.AGENT_TURN
    response = await gateway.http.post(PATH, json=ASK | {"stream": True})
    start, *steps, delta, stop = map(EVENT.validate_python, read_frames(await response.read()))
    assert (start.message.usage.input_tokens, start.message.content) == (20, [])
    assert (delta.usage.input_tokens, stop.type) == (4, "message_stop")
    outline = " ".join(
        f"{s.index}{s.delta.type[:3] if s.type.endswith('delta') else s.type[14:]}" for s in steps
    )
    assert outline == (
        "0start 0thi 0thi 0sig 0stop 1start 1tex 1tex 1stop "
        "2start 2inp 2inp 2inp 2inp 2stop 3start 3inp 3inp 3stop"
    )


@pytest.mark.parametrize(
    ("arguments", "reason"), [('{"city": "Zü', "length"), ('{"city": Zü}', "tool_calls")]
)
async def test_cut_or_broken_call_comes_back_as_written(gateway, worker, arguments, reason):
    is_cut = reason == "length"
    call = script.calling(0, "weather", *arguments, ends=not is_cut)
    worker.script = script.saying(*call, reason=reason)
    whole, streamed = await both_forms(gateway, tools=TOOLS)
    assert whole.stop_reason == streamed.stop_reason == ("max_tokens" if is_cut else "tool_use")
    assert is_cut or streamed.content[0].input == whole.content[0].input
    past = [{"role": "assistant", "content": whole.content}, *CHAT["messages"]]
    await gateway.claude.messages.create(**ASK | {"messages": past})
    assert worker.jobs[-1].task.prompts[0].messages[0].calls[0].arguments == arguments


async def test_stop_sequence_is_named(gateway, worker):
    worker.script = script.saying(Text(0, "a"), stop="END")
    for message in await both_forms(gateway, stop_sequences=["END"]):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    assert worker.jobs[0].task.stopping.strings == ("END",)


async def test_tokens_are_counted_for_the_prompt_that_would_run(gateway, worker):
    fields = CHAT | {"system": "Be brief", "tools": TOOLS}
    count = await gateway.claude.messages.count_tokens(**fields)
    usage = (await gateway.claude.messages.create(**ASK | fields)).usage
    assert count.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert worker.jobs[0].task.prompt == worker.jobs[1].task.prompts[0]


async def test_silent_stream_is_pinged_and_a_failure_ends_it(gateway, worker, monkeypatch):
    monkeypatch.setattr(relay, "PING_INTERVAL", 0.01)
    worker.script = lambda job: [*script.records(job)[:3], [Failed(500, "nan", "NaN")]]
    worker.hold_back = 1
    response = await gateway.http.post(PATH, json=ASK | {"stream": True})
    await response.content.readuntil(b'event: ping\ndata: {"type":"ping"}\n\n')
    worker.hold_back = 0
    assert read_frames(await response.content.read())[-1]["error"]["type"] == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="NaN"):
        [step async for step in await gateway.claude.messages.create(**ASK, stream=True)]


async def test_every_error_under_the_path_has_anthropics_shape(worker, start_gateway):
    http = (await start_gateway(api_keys=("key",), max_body_size=2000)).http
    key = {"x-api-key": "key"}
    long = ASK | {"system": "a" * 1000, "stream": True}
    for response, status, kind in [
        (await http.post(PATH, json=ASK), 401, "authentication_error"),
        (await http.post(PATH, json=CHAT, headers=key), 400, "invalid_request_error"),
        (await http.post(PATH, json=long, headers=key), 400, "invalid_request_error"),
        (await http.post(PATH, json=ASK | {"model": "a"}, headers=key), 404, "not_found_error"),
        (await http.post(f"{PATH}/batches", headers=key), 404, "not_found_error"),
        (await http.get(PATH, headers=key), 405, "invalid_request_error"),
        (await http.post(PATH, data=b" " * 3000, headers=key), 413, "request_too_large"),
    ]:
        body = await response.json()
        assert (response.status, body["type"], body["error"]["type"]) == (status, "error", kind)
        assert body["error"]["message"]


async def test_anthropics_sdk_lists_models(gateway):
    (model,) = [model async for model in gateway.claude.models.list()]
    types.ModelInfo.model_validate(model.to_dict())
    assert (model.id, model.max_input_tokens) == (MODEL, script.MAX_MODEL_LEN)
    assert await gateway.claude.models.retrieve(MODEL) == model


async def test_omitted_thinking_shows_no_text_and_still_reaches_the_next_turn(gateway, worker):
    worker.script = script.AGENT_TURN
    omitted = {"type": "adaptive", "display": "omitted"}
    headers = {"Idempotency-Key": "again"}  # A repeat is answered from the stored spec.
    await gateway.claude.messages.create(**ASK, thinking=omitted, extra_headers=headers)
    repeat = await gateway.claude.messages.create(**ASK, thinking=omitted, extra_headers=headers)
    for message in (repeat, *await both_forms(gateway, thinking=omitted)):
        assert message.content[0].thinking == ""
        past = [{"role": "assistant", "content": message.content}, *CHAT["messages"]]
        await gateway.claude.messages.create(**ASK | {"messages": past})
        assert worker.jobs[-1].task.prompts[0].messages[0].reasoning == "Two cities."


@pytest.mark.parametrize(("max_tokens", "version"), [(9, 1), (0, 2)])
async def test_reply_spec_that_an_older_gateway_cannot_read_says_so(
    gateway, worker, redis_server, cell, max_tokens, version
):
    ask = ASK | {"max_tokens": max_tokens, "extra_headers": {"Idempotency-Key": "again"}}
    first = await gateway.claude.messages.create(**ask)
    spec = redis_server.client.hget(Keys(cell).job(worker.jobs[-1].id), "view")
    assert json.loads(spec)["format"] == version
    assert await gateway.claude.messages.create(**ask) == first
