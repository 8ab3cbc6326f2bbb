import asyncio

import pytest

from tailrace.gateway.serving import relay
from tailrace.protocol.events import Failed, Text
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import CHAT, CHAT_PATH, MODEL, ending, until

# The SDK warns at each use of plain completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("running", [False, True])
async def test_disconnect_cancels_the_job(gateway, worker, redis_server, cell, running, stream):
    def outstanding():
        return redis_server.client.xlen(Keys(cell).queue(MODEL))

    async def ask():
        async with gateway.http.post(CHAT_PATH, json=CHAT | {"stream": stream}) as response:
            await response.read()

    worker.takes_jobs, worker.hold_back = running, 3
    client = asyncio.create_task(ask())
    await until(lambda: outstanding() == 1 and worker.is_running_a_job == running)
    client.cancel()
    await until(lambda: outstanding() == 0 and not worker.is_running_a_job)
    assert len(worker.lost) == len(worker.jobs) == running


async def test_silent_stream_is_pinged_and_then_goes_on(gateway, worker, monkeypatch):
    monkeypatch.setattr(relay, "PING_INTERVAL", 0.01)
    worker.hold_back = 3
    response = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True})
    assert response.content_type == "text/event-stream"
    assert response.headers["X-Request-Id"] == worker.jobs[0].id
    assert (await response.content.readuntil(b": ping\n\n")).endswith(b": ping\n\n")
    worker.hold_back = 0
    rest = await response.content.read()
    assert b'"finish_reason":"stop"' in rest
    assert rest.endswith(b"data: [DONE]\n\n")


async def test_failure_after_the_first_tokens_reaches_the_client(gateway, worker):
    failure = Failed(500, "nan_logits", "The model gave NaN")
    worker.script = lambda job: [*script.records(job)[:3], [failure]]
    streamed = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True})
    whole = await gateway.http.post(CHAT_PATH, json=CHAT)
    assert (streamed.status, whole.status) == (200, 500)
    error = await ending(streamed)
    assert (error["code"], error["type"]) == ("nan_logits", "server_error")
    assert await whole.json() == {"error": error}


async def test_fault_in_a_translation_ends_the_stream_and_cancels_the_job(gateway, worker):
    worker.script = lambda job: [script.records(job)[0], [Text(7, "no such choice")], []]
    worker.hold_back = 2  # Until the headers are out, a fault would be a plain 500.
    response = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True})
    worker.hold_back = 1
    assert (await ending(response))["code"] == "internal_error"
    await until(lambda: worker.lost)


async def test_stream_that_no_worker_takes_gets_a_503(start_gateway):
    gateway = await start_gateway(queue={"queue_timeout": 0.01, "expect_models": [MODEL]})
    response = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True})
    assert (response.status, (await response.json())["error"]["code"]) == (503, "queue_timeout")


async def test_full_queue_says_when_to_try_again(worker, start_gateway):
    gateway = await start_gateway(queue={"limits": AdmissionLimits(queue_jobs=1)})
    worker.hold_back = 1
    async with gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True}):
        response = await gateway.http.post(CHAT_PATH, json=CHAT)
    assert response.status == 429
    assert int(response.headers["Retry-After"]) >= 1


async def test_streams_side_by_side_keep_to_their_own_text(gateway):
    async def ask(prompt):
        stream = await gateway.sdk.completions.create(
            model=MODEL, prompt=prompt, echo=True, stream=True
        )
        return "".join([chunk.choices[0].text async for chunk in stream])

    prompts = [f"prompt {i}\n\ndata: [DONE]\n\n" for i in range(20)]
    assert await asyncio.gather(*map(ask, prompts)) == [f"{p}Olé 0" for p in prompts]


def test_reply_spec_keeps_the_form_in_which_it_is_stored():
    stored = (
        b'{"format":1,"path":"/v1/chat/completions","stamp":{"id":"a","created":7,"model":"m"},'
        b'"view":{"include_usage":true},"stream":true}'
    )
    spec = relay.decode_spec(stored)
    assert (spec.meta.created, spec.view.include_usage) == (7, True)
    assert relay.encode_spec(spec) == stored
