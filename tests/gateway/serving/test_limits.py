import asyncio
import json
import socket

import pytest

from tailrace.protocol.events import Text
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, until

ORIGIN = "https://app.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}


@pytest.mark.parametrize(
    ("setting", "code", "for_another_key"),
    [
        ("max_queued_jobs", "queue_full", 200),  # A full queue has a place for a key with few jobs.
        ("max_queued_size", "queue_full", 429),
        ("key_concurrency", "concurrency", 200),
        ("key_rate", "rate", 200),
    ],
)
async def test_limits_hold_across_gateways_in_each_apis_shape(
    worker, start_gateway, setting, code, for_another_key
):
    async def post(gateway, path, key):
        body = BODIES[path] | {"stream": True}
        return await gateway.http.post(path, json=body, headers={"x-api-key": key})

    first, second = [await start_gateway(api_keys=("a", "b"), **{setting: 1}) for _ in range(2)]
    worker.hold_back = 1
    async with await post(first, CHAT_PATH, "a"):
        for path in BODIES:
            refusal = await post(second, path, "a")
            body = await refusal.json()
            assert (refusal.status, body["error"]["code"]) == (429, code)
            assert int(refusal.headers["Retry-After"]) >= 1
            assert ("type" in body) == (path == "/v1/messages")
        assert (await post(second, CHAT_PATH, "b")).status == for_another_key


async def test_ended_jobs_expire_by_their_own_settings(worker, start_gateway, redis_server, cell):
    gateway = await start_gateway(job_retention=100, stream_retention=1000)
    for resumable, seconds in [("false", 100), ("true", 1000)]:
        await gateway.http.post(CHAT_PATH, json=CHAT, headers={"X-Resumable": resumable})
        keys = redis_server.client.keys(f"{Keys(cell).prefix}*{worker.jobs[-1].id}")
        assert [seconds - 50 < redis_server.client.ttl(key) <= seconds for key in keys] == [
            True
        ] * 2


async def test_client_that_never_reads_is_dropped_and_its_job_cancelled(worker, start_gateway):
    gateway, worker.hold_back = await start_gateway(send_timeout=0.3), 1
    worker.script = lambda job: [script.records(job)[0], *[[Text(0, "a" * 2**20)]] * 12]
    body = json.dumps(CHAT | {"stream": True})
    with socket.create_connection(("127.0.0.1", gateway.port)) as unread:
        head = (
            f"POST {CHAT_PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        unread.sendall((head + body).encode())
        await until(lambda: worker.lost)


async def test_idle_stream_is_not_taken_for_a_stalled_one(worker, start_gateway):
    gateway, worker.hold_back = await start_gateway(send_timeout=0.02), 1
    response = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True})
    await asyncio.sleep(0.2)
    worker.hold_back = 0
    assert (await response.read()).endswith(b"[DONE]\n\n")


async def test_cors_is_off_until_configured(gateway):
    response = await gateway.http.options(CHAT_PATH, headers=PREFLIGHT | {"Origin": ORIGIN})
    assert (response.status, response.headers.get("Access-Control-Allow-Origin")) == (403, None)


@pytest.mark.parametrize("allowed", [ORIGIN, "*"])
async def test_allowed_origin_passes_preflight_without_a_key(worker, start_gateway, allowed):
    http = (await start_gateway(api_keys=("a",), cors_origins=(allowed,))).http
    preflight = await http.options(CHAT_PATH, headers=PREFLIGHT | {"Origin": ORIGIN})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (
        204,
        "x-api-key",
    )
    for key, status in [("a", 200), ("wrong", 401)]:
        headers = {"Origin": ORIGIN, "x-api-key": key}
        response = await http.post(CHAT_PATH, json=CHAT | {"stream": True}, headers=headers)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
            status,
            allowed,
        )
        assert "X-Request-Id" in response.headers["Access-Control-Expose-Headers"]
    stranger = await http.options(CHAT_PATH, headers=PREFLIGHT | {"Origin": f"{ORIGIN}.example"})
    assert ("Access-Control-Allow-Origin" in stranger.headers) == (allowed == "*")
