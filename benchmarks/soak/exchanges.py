"""The kinds of traffic. Each asserts what must hold of its answers, whatever the weights."""

import asyncio
import json
from collections.abc import Awaitable, Callable

import aiohttp
import jsonschema

from benchmarks.soak.caller import CHAT, Caller, events
from tests.support.deployment import MODEL

Exchange = Callable[[Caller], Awaitable[object]]

RESUMABLE = {"X-Resumable": "true"}
LONG = {"max_tokens": 1500, "ignore_eos": True, "stream": True}
LINES = 20  # In a batch.
MOST_METRIC_LINES = 1000  # A label that took a name from a request would soon pass this.


async def chat(caller: Caller) -> None:
    n = caller.rng.choice([1, 1, 2])
    body = caller.chat(n=n, ignore_eos=True, logprobs=True, stream_options={"include_usage": True})
    *chunks, last = await caller.stream(CHAT, body)
    ends = [end for chunk in chunks if (end := chunk["choices"][0]["finish_reason"])]
    assert ends == ["length"] * n, ends
    assert last["usage"]["completion_tokens"] == n * body["max_tokens"], last


async def messages(caller: Caller) -> None:
    body = caller.chat()
    first, *_, end, last = await caller.stream("/v1/messages", body)
    assert (first["type"], last["type"]) == ("message_start", "message_stop"), last
    assert 0 < end["usage"]["output_tokens"] <= body["max_tokens"], end


async def responses(caller: Caller) -> None:
    """Two stored turns. The second is deleted, and the first is left to expire."""
    body = {"model": MODEL, "max_output_tokens": 16}
    *found, last = await caller.stream("/v1/responses", body | {"input": caller.text()})
    first = last["response"]
    text = "".join(e["delta"] for e in found if e["type"] == "response.output_text.delta")
    assert text == "".join(part["text"] for item in first["output"] for part in item["content"])
    assert (await caller.ask("GET", f"/v1/responses/{first['id']}"))["output"] == first["output"]
    body |= {"input": caller.text(), "previous_response_id": first["id"]}
    second = await caller.ask("POST", "/v1/responses", json=body)
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"], second
    await caller.ask("DELETE", f"/v1/responses/{second['id']}")


async def tool_call(caller: Caller) -> None:
    function = {"name": caller.name(), "parameters": caller.schema(), "strict": True}
    tools = [{"type": "function", "function": function}]
    body = caller.chat(tools=tools, tool_choice="required", parallel_tool_calls=False)
    choices = [c["choices"][0] for c in await caller.stream(CHAT, body | {"max_tokens": 500})]
    pieces = [p["function"] for choice in choices for p in choice["delta"].get("tool_calls", ())]
    assert (pieces[0]["name"], choices[-1]["finish_reason"]) == (function["name"], "tool_calls")
    arguments = "".join(piece.get("arguments", "") for piece in pieces)
    jsonschema.Draft202012Validator(function["parameters"]).validate(json.loads(arguments))


async def structured(caller: Caller) -> None:
    schema = caller.schema()
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = await caller.ask("POST", CHAT, json=caller.chat(response_format=form, max_tokens=500))
    answer = json.loads(reply["choices"][0]["message"]["content"])
    jsonschema.Draft202012Validator(schema).validate(answer)


async def resumed(caller: Caller) -> None:
    """A stream that is cut and continued equals its replay under the same idempotency key."""
    headers = RESUMABLE | {"Idempotency-Key": caller.name()}
    request = {"json": caller.chat(ignore_eos=True, stream=True), "headers": headers}
    async with await caller.open("POST", CHAT, **request) as reply:
        found = [await anext(events(reply))]
        reply.close()
    path = f"/v1/streams/{reply.headers['X-Request-Id']}"
    async with await caller.open("GET", path, headers={"Last-Event-ID": found[0][0]}) as reply:
        found += [event async for event in events(reply)]
    async with await caller.open("POST", CHAT, **request) as reply:
        assert found == [event async for event in events(reply)]
    assert found[-1][1]["choices"][0]["finish_reason"] == "length", found[-1]


async def disconnected(caller: Caller) -> None:
    async with await caller.open("POST", CHAT, json=caller.chat(**LONG)) as reply:
        _, first = await anext(events(reply))
        reply.close()
    assert first["choices"][0]["delta"]["role"] == "assistant", first


async def deleted(caller: Caller) -> None:
    async with await caller.open(
        "POST", CHAT, json=caller.chat(**LONG), headers=RESUMABLE
    ) as reply:
        await caller.ask("DELETE", f"/v1/streams/{reply.headers['X-Request-Id']}")
        *_, (_, last) = [event async for event in events(reply)]
    assert last["error"]["code"] == "cancelled", last


async def refused(caller: Caller) -> None:
    """Each has a new name in it, which nothing may keep as a key or a label."""
    name = caller.name()
    unclosed = {"structured_outputs": {"regex": f"({name}"}}
    too_long = [{"role": "user", "content": f"{name} " + "1 " * 2048}]
    path, body, status, code = caller.rng.choice(
        [
            (CHAT, f'{{"{name}": ', 400, "invalid_json"),
            (CHAT, json.dumps(caller.chat(top_p=name)), 400, "invalid_value"),
            (CHAT, json.dumps(caller.chat(model=name)), 404, "model_not_found"),
            (CHAT, json.dumps(caller.chat(**unclosed)), 400, "invalid_constraint"),
            (CHAT, json.dumps(caller.chat(messages=too_long)), 400, "context_length_exceeded"),
            (f"/v1/{name}", "{}", 404, "unknown_route"),
        ]
    )
    reply = await caller.ask("POST", path, status, data=body)
    assert reply["error"]["code"] == code, reply


async def long_chat(caller: Caller, turns: int = 1) -> int:
    """Has a chat of new sections tokenized, and returns the number of its tokens."""
    history = [
        {"role": role, "content": " ".join(caller.text() for _ in range(60))}
        for role in ["user", "assistant"] * turns
    ]
    body = {"messages": [*history, {"role": "user", "content": "Go on."}]}
    reply = await caller.ask("POST", "/tokenize", json=body)
    assert reply["count"] == len(reply["tokens"]) > 0, reply["count"]
    return reply["count"]


async def redis_batch(caller: Caller) -> None:
    name, lines = caller.name(), _lines(caller)
    await caller.inbox.submit(name, lines)
    results = [result async for result in caller.inbox.results(name, LINES, delete=True)]
    _check_results(lines, [(result.custom_id, result.response) for result in results])


async def http_batch(caller: Caller) -> None:
    lines = _lines(caller)
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", "\n".join(map(json.dumps, lines)).encode(), filename="in.jsonl")
    file = await caller.ask("POST", "/v1/files", data=form)
    body = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
    batch = await caller.ask("POST", "/v1/batches", json=body)
    await caller.ask("DELETE", f"/v1/files/{file['id']}")
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        await asyncio.sleep(1)
        batch = await caller.ask("GET", f"/v1/batches/{batch['id']}")
    assert batch["status"] == "completed", batch
    output = f"/v1/files/{batch['output_file_id']}"
    async with await caller.open("GET", f"{output}/content") as reply:
        results = [json.loads(line) async for line in reply.content]
    await caller.ask("DELETE", output)
    _check_results(lines, [(result["custom_id"], result["response"]) for result in results])


def _lines(caller: Caller) -> list[dict]:
    caller.requests += LINES
    return [
        {"custom_id": caller.name(), "url": CHAT, "body": caller.chat(ignore_eos=True)}
        for _ in range(LINES)
    ]


def _check_results(lines: list[dict], results: list[tuple[str, dict]]) -> None:
    lengths = [(id, response["body"]["usage"]["completion_tokens"]) for id, response in results]
    assert sorted(lengths) == sorted((x["custom_id"], x["body"]["max_tokens"]) for x in lines)


async def watched(caller: Caller) -> None:
    """What the console and Prometheus read."""
    fleet = await caller.ask("GET", "/v1/fleet")
    assert (len(fleet["workers"]), fleet["dead_letter_count"]) == (1, 0), fleet
    async with await caller.open("GET", "/metrics") as reply:
        lines = (await reply.text()).splitlines()
    assert any(line.startswith("tailrace_gateway_redis_up{") for line in lines), lines[:20]
    assert len(lines) < MOST_METRIC_LINES, len(lines)


# Of every hundred exchanges.
MIX: dict[Exchange, int] = {
    chat: 18,
    messages: 12,
    responses: 10,
    tool_call: 10,
    structured: 8,
    resumed: 8,
    disconnected: 6,
    deleted: 6,
    refused: 12,
    long_chat: 3,
    watched: 5,
    redis_batch: 1,
    http_batch: 1,
}
