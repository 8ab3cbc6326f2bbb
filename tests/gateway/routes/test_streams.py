import asyncio
import json
import re

import pytest

from tailrace.gateway.serving import relay
from tailrace.protocol.events import Failed, Text
from tailrace.protocol.queue import log_reader as feed
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, MODEL, also_on_a_cluster, until

RESUMABLE = {"X-Resumable": "true"}


def frames_of(data):
    return [frame + b"\n\n" for frame in data.split(b"\n\n")[:-1]]


def id_of(frame):
    return re.search(rb"\nid: (.*)\n\n", frame)[1].decode()


async def start(gateway, path=CHAT_PATH, headers=None, **fields):
    """An open stream, and its address."""
    body = BODIES[path] | {"stream": True} | fields
    response = await gateway.http.post(path, json=body, headers=RESUMABLE | (headers or {}))
    assert response.status == 200
    return response, f"/v1/streams/{response.headers['X-Request-Id']}"


async def resume(gateway, address, frame):
    return await gateway.http.get(address, headers={"Last-Event-ID": id_of(frame)})


async def problem(response):
    return response.status, (await response.json())["error"]["code"]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_stream_cut_after_any_event_resumes_to_the_same_bytes(
    gateway, start_gateway, worker, path, fails
):
    said = script.records if path == "/v1/completions" else script.AGENT_TURN
    failure = [Failed(500, "nan_logits", "The model gave NaN")]
    worker.script = (lambda job: [*said(job)[:-2], failure]) if fails else said
    fields = {"stream_options": {"include_usage": True}}
    if path == "/v1/completions":
        fields |= {"n": 2, "echo": True, "logprobs": 2}
    response, address = await start(gateway, path, **fields)
    frames, other = frames_of(await response.read()), await start_gateway()

    assert len({id_of(frame) for frame in frames}) == len(frames) > 8
    assert await (await other.http.get(address)).read() == b"".join(frames)
    for count, frame in enumerate(frames, 1):
        rest = await resume(other, address, frame)
        assert await rest.read() == b"".join(frames[count:])
    assert rest.status == 204


@also_on_a_cluster
async def test_job_goes_on_without_its_client_and_is_followed_live(gateway, start_gateway, worker):
    worker.hold_back = 3
    response, address = await start(gateway)
    first = await response.content.readuntil(b"\n\n")
    response.close()
    rest = await resume(await start_gateway(), address, first)
    worker.hold_back = 0
    assert first + await rest.read() == await (await gateway.http.get(address)).read()
    assert not worker.lost


@pytest.mark.parametrize("path", BODIES)
async def test_shutdown_error_has_no_id_and_spoils_no_resume(gateway, start_gateway, worker, path):
    worker.hold_back = 3
    response, address = await start(gateway, path)
    data = await response.content.readuntil(b"\n\n")
    gateway.relay.drain(0)
    frames = frames_of(data + await response.content.read())
    logged = [frame for frame in frames if b"\nid: " in frame]
    assert b"shutting_down" in frames[len(logged)]
    worker.hold_back, other = 0, await start_gateway()
    rest = await (await resume(other, address, logged[-1])).read()
    assert b"".join(logged) + rest == await (await other.http.get(address)).read()
    assert b"shutting_down" not in rest


async def test_official_sdk_reads_a_resumable_stream_through_its_pings(
    gateway, worker, monkeypatch
):
    monkeypatch.setattr(relay, "PING_INTERVAL", 0.005)
    worker.hold_back = 3
    chunks = await gateway.sdk.chat.completions.create(**CHAT, stream=True, extra_headers=RESUMABLE)
    asyncio.get_running_loop().call_later(0.15, setattr, worker, "hold_back", 0)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "Olé 0"


@pytest.mark.parametrize("path", BODIES)
async def test_whole_reply_comes_again_whole_or_as_a_stream(gateway, path):
    response = await gateway.http.post(path, json=BODIES[path], headers=RESUMABLE)
    address = f"/v1/streams/{response.headers['X-Request-Id']}"
    assert await (await gateway.http.get(address)).read() == await response.read()
    streamed = await gateway.http.get(address, headers={"Accept": "text/event-stream"})
    assert (await response.json())["id"].encode() in frames_of(await streamed.read())[0]


async def test_plain_stream_has_no_ids_and_cannot_be_resumed(gateway):
    response, address = await start(gateway, headers={"X-Resumable": "false"})
    assert b"\nid:" not in await response.read()
    assert await problem(await gateway.http.get(address)) == (404, "not_found")
    unclear = await gateway.http.post(CHAT_PATH, json=CHAT, headers={"X-Resumable": "maybe"})
    assert await problem(unclear) == (400, "invalid_value")


async def test_malformed_or_foreign_event_id_is_refused_in_the_apis_shape(gateway):
    (response, address), (foreign, _) = await start(gateway, "/v1/messages"), await start(gateway)
    tag, record, _, checksum = id_of(frames_of(await response.read())[0]).split("-")
    theirs = id_of(frames_of(await foreign.read())[0])
    for event_id in ("7", "é", theirs, f"{tag}-{record}-9-{checksum}", f"{tag}-{'9' * 5000}-0-0"):
        refusal = await gateway.http.get(address, headers={"Last-Event-ID": event_id})
        assert await problem(refusal) == (400, "invalid_value")
        assert (await refusal.json())["type"] == "error"


@pytest.mark.parametrize("instead", [["a", "X", "c"], ["a"]])
async def test_log_that_went_on_differently_is_an_error_and_never_a_gap(
    gateway, worker, redis_server, cell, instead
):
    logs = []
    for texts in (["a", "b", "c"], instead):
        worker.script = script.saying(*(Text(0, text) for text in texts))
        response, address = await start(gateway)
        logs.append((address, frames_of(await response.read()), Keys(cell).log(worker.jobs[-1].id)))
    (address, frames, key), (_, _, other_key) = logs
    redis_server.client.copy(other_key, key, replace=True)
    assert (await resume(gateway, address, frames[1])).status == 200  # They agree up to "a".
    for frame in frames[2:]:
        assert await problem(await resume(gateway, address, frame)) == (409, "stream_diverged")


@also_on_a_cluster
async def test_only_its_own_key_resumes_or_cancels_a_stream(worker, start_gateway):
    gateway, worker.hold_back = await start_gateway(api_keys=("own", "other")), 3
    own, other = {"x-api-key": "own"}, {"x-api-key": "other"}
    response, address = await start(gateway, headers=own)
    for action in (gateway.http.get, gateway.http.delete):
        assert await problem(await action(address, headers=other)) == (404, "not_found")
        assert await problem(await action("/v1/streams/*", headers=own)) == (404, "not_found")
    await until(lambda: worker.is_running_a_job)
    assert (await gateway.http.delete(address, headers=own)).status == 200
    assert b'"code":"cancelled"' in frames_of(await response.read())[-2]
    await until(lambda: worker.lost)


async def test_long_log_is_read_in_pieces_that_may_cut_its_records(gateway, worker, monkeypatch):
    texts = [str(i) * size for i, size in enumerate([5, 100_000, 3, 30_000, 30_000, 7])]
    worker.script = script.saying(*(Text(0, text) for text in texts))
    response, address = await start(gateway)
    whole, batches, drain = await response.read(), [], feed.LogReader._drain
    monkeypatch.setattr(
        feed.LogReader, "_drain", lambda f, size: batches.append(size) or drain(f, size)
    )
    for piece in (32_768, 1001):
        monkeypatch.setattr(feed, "_BUFFER", piece)
        assert await (await gateway.http.get(address)).read() == whole
    assert max(batches) < 100_100 + 32_768
    chunks = [json.loads(frame.split(b"\n")[0][6:]) for frame in frames_of(whole)[1:-2]]
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == texts


async def test_reply_spec_of_an_unknown_format_is_not_guessed_at(
    gateway, worker, redis_server, cell
):
    _, address = await start(gateway)
    redis_server.client.hset(f"{Keys(cell).prefix}job:{worker.jobs[0].id}", "view", '{"format":99}')
    assert await problem(await gateway.http.get(address)) == (503, "unknown_format")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_repeats_of_an_idempotency_key_share_one_job_and_one_reply(
    gateway, start_gateway, worker, redis_server, path, stream, monkeypatch
):
    async def post(gateway):
        body, headers = BODIES[path] | {"stream": stream}, {"Idempotency-Key": "my {key}"}
        response = await gateway.http.post(path, json=body, headers=headers)
        return response.status, response.headers["X-Request-Id"], await response.read()

    other = await start_gateway()
    first, concurrent = await asyncio.gather(post(gateway), post(other))
    monkeypatch.setattr(
        "tailrace.gateway.serving.submit.time", type("Later", (), {"time": lambda: 7})
    )
    assert first == concurrent == await post(other)
    assert (first[0], [job.id for job in worker.jobs]) == (200, [first[1]])
    assert not redis_server.client.keys("*my*")


async def test_idempotency_key_belongs_to_one_request_of_one_api_key(worker, start_gateway):
    async def post(api_key, body, key="k"):
        headers = {"x-api-key": api_key, "Idempotency-Key": key}
        return await http.post(CHAT_PATH, json=body, headers=headers)

    http = (await start_gateway(api_keys=("a", "b"))).http
    assert (await post("a", CHAT | {"n": 0})).status == 400  # Which does not use the key up.
    assert [(await post(api_key, CHAT)).status for api_key in "ab"] == [200, 200]
    assert len(worker.jobs) == 2
    assert await problem(await post("a", CHAT | {"n": 2})) == (422, "idempotency_key_reused")
    assert await problem(await post("a", CHAT, "k" * 256)) == (400, "invalid_value")


async def test_repeat_of_a_failed_job_gets_that_failure_and_is_told_not_to_retry(
    worker, start_gateway
):
    gateway = await start_gateway(queue={"queue_timeout": 0.01, "expect_models": [MODEL]})
    for takes_jobs in (False, True):
        worker.takes_jobs = takes_jobs
        response = await gateway.http.post(CHAT_PATH, json=CHAT, headers={"Idempotency-Key": "k"})
        assert await problem(response) == (503, "queue_timeout")
        assert response.headers["X-Should-Retry"] == "false"
