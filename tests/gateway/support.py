"""Requests for each API, and ways to read their replies."""

import asyncio
import json

import pytest

MODEL = "org/model"
CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
CHAT_PATH = "/v1/chat/completions"
BODIES = {
    CHAT_PATH: CHAT,
    "/v1/completions": {"model": MODEL, "prompt": "Hi"},
    "/v1/messages": CHAT | {"max_tokens": 50},
    "/v1/responses": {"model": MODEL, "input": "Hi"},
}
RESPONSES_PATH = "/v1/responses"
RESPONSE = BODIES[RESPONSES_PATH]

also_on_a_cluster = pytest.mark.parametrize("deployment", ["redis", "cluster"], indirect=True)


def read_frames(data):
    """The JSON of each server-sent event, whose name must be its type."""
    steps = []
    for frame in data.removesuffix(b"data: [DONE]\n\n").split(b"\n\n")[:-1]:
        fields = dict(line.split(b": ", 1) for line in frame.split(b"\n"))
        steps.append(json.loads(fields[b"data"]))
        assert fields.get(b"event", b"").decode() == steps[-1].get("type", "")
    return steps


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def steps_of(gateway, **fields):
    response = await gateway.http.post(RESPONSES_PATH, json=RESPONSE | fields | {"stream": True})
    assert response.status == 200
    steps = read_frames(await response.read())
    assert [step["sequence_number"] for step in steps] == list(range(len(steps)))
    return steps


async def ending(response):
    """The error with which a stream ended."""
    *_, failure, end, rest = (await response.text()).split("\n\n")
    assert (end, rest) == ("data: [DONE]", "")
    return json.loads(failure.removeprefix("data: "))["error"]
