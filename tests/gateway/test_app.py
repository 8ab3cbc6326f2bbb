import gzip
import json

import pytest

from tailrace.protocol.errors import SetupError
from tests.gateway.script import MAX_MODEL_LEN
from tests.gateway.support import CHAT, CHAT_PATH, MODEL
from tests.gateway.worker import ScriptedWorker
from tests.support.processes import RedisServer


async def post(gateway, path, **body):
    return await (await gateway.http.post(path, json=body)).json()


async def problem(response):
    error = (await response.json())["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert response.headers["X-Request-Id"]
    return response.status, error["code"]


async def test_tokenizer_routes_need_no_model_while_one_is_served(gateway):
    assert await post(gateway, "/tokenize", prompt="ab", return_token_strs=True) == {
        "count": 2,
        "max_model_len": MAX_MODEL_LEN,
        "tokens": [97, 98],
        "token_strs": ["a", "b"],
    }
    pieces = await post(gateway, "/tokenize", content="aé", with_pieces=True)
    assert pieces["tokens"][:2] == [{"id": 97, "piece": "a"}, {"id": 0xC3, "piece": [0xC3]}]

    rendered = await post(gateway, "/apply-template", messages=CHAT["messages"])
    assert rendered == {"prompt": "<user>Hi<assistant>"}
    tokens = (await post(gateway, "/tokenize", messages=CHAT["messages"]))["tokens"]
    assert (await post(gateway, "/detokenize", tokens=tokens))["prompt"] == rendered["prompt"]
    assert (await post(gateway, "/detokenize", tokens=[256]))["error"]["param"] == "tokens"


async def test_tokenizer_routes_need_a_model_while_two_are_served(gateway, redis_server, cell):
    with ScriptedWorker(redis_server.url, cell, "second") as second:
        assert (await post(gateway, "/tokenize", prompt="a"))["error"]["param"] == "model"
        assert (await post(gateway, "/tokenize", prompt="a", model="second"))["count"] == 1
    assert len(second.jobs) == 1


async def test_mistakes_in_http_get_openais_error_shape(gateway):
    http = gateway.http
    assert await problem(await http.get("/v1/nothing")) == (404, "unknown_route")
    assert await problem(await http.get("/v1/models/%ff%00")) == (404, "model_not_found")
    assert await problem(await http.post(CHAT_PATH, data=b"{")) == (400, "invalid_json")
    wrong_method = await http.get(CHAT_PATH)
    assert await problem(wrong_method) == (405, "method_not_allowed")
    assert wrong_method.headers["Allow"] == "POST"
    not_gzip = await http.post(CHAT_PATH, json=CHAT, headers={"Content-Encoding": "gzip"})
    assert await problem(not_gzip) == (400, "invalid_request")


async def test_oversized_body_is_refused_however_it_is_sent(start_gateway):
    gateway = await start_gateway(max_body_size=1000)
    body = json.dumps({"model": MODEL, "prompt": "a" * 2000}).encode()

    async def chunks():
        yield body

    for sent in (
        {"data": body},
        {"data": chunks()},
        {"data": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    ):
        response = await gateway.http.post("/v1/completions", **sent)
        assert await problem(response) == (413, "request_too_large")


async def test_keys_guard_all_but_the_probes(worker, start_gateway):
    http = (await start_gateway(api_keys=("secret",))).http
    for headers in ({}, {"Authorization": "Bearer sécret"}, {"Authorization": "Basic secret"}):
        for response in (
            await http.post(CHAT_PATH, json=CHAT, headers=headers),
            await http.get("/v1/models", headers=headers),
        ):
            assert await problem(response) == (401, "invalid_api_key")
    assert [(await http.get(path)).status for path in ("/health", "/ready")] == [200, 200]
    assert not worker.jobs


async def test_each_key_has_a_salt_of_its_own(worker, start_gateway):
    http = (await start_gateway(api_keys=("first", "second"))).http
    for headers in (
        {"Authorization": "Bearer first"},
        {"Authorization": "Bearer placeholder", "X-Api-Key": "first"},
        {"x-api-key": "second"},
    ):
        assert (await http.post(CHAT_PATH, json=CHAT, headers=headers)).status == 200
    first, again, second = (job.cache_salt for job in worker.jobs)
    assert first == again != second
    assert "first" not in first


async def test_empty_key_is_refused_because_it_would_admit_anyone(start_gateway):
    with pytest.raises(SetupError, match="empty"):
        await start_gateway(api_keys=(" ",))


async def test_without_redis_the_gateway_is_alive_but_not_ready(start_gateway, tmp_path):
    with RedisServer(tmp_path) as redis:
        http = (await start_gateway(redis.url, queue={"expect_models": [MODEL]})).http
        assert (await http.get("/ready")).status == 200
    assert (await http.get("/health")).status == 200
    assert await problem(await http.get("/ready")) == (503, "not_ready")
    assert await problem(await http.get("/v1/models")) == (503, "redis_unavailable")
