import json
import subprocess
import sys
from pathlib import Path

import aiohttp
import jsonschema_rs
import pytest
import schemathesis

from tailrace.gateway.app import create_app
from tailrace.gateway.server import create_producer
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol import events as ev
from tests.gateway import script
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, MODEL
from tests.support.openapi import check_reply, document, operations

CUSTOM_CALL = script.saying(*script.calling(0, "patch", '{"input": "a', 'b"}'), reason="tool_calls")


async def call(gateway, route, id="", **options):
    method, path = route.split()
    path = path.replace("{id}", id).replace("{name}", id)
    async with gateway.http.request(method, path, **options) as response:
        body = await response.read()
    return response.status, check_reply(route, response.status, response.content_type, body)


def accepts(path, body):
    schema = operations()[f"POST {path}"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema_rs.is_valid(schema | {"components": document()["components"]}, body)


def test_the_document_is_valid_openapi():
    schemathesis.openapi.from_dict(document()).validate()
    for schema in document()["components"]["schemas"].values():
        jsonschema_rs.meta.validate(schema)
    names = [operation["operationId"] for operation in operations().values()]
    assert len(set(names)) == len(names)


async def test_the_document_has_every_route_and_no_other():
    settings = GatewaySettings()
    routes = create_app(settings, create_producer(settings)).router.routes()
    served = {f"{r.method} {r.resource.canonical}" for r in routes if r.method != "HEAD"}
    assert {route for route in served if not route.startswith("GET /console/")} == set(operations())


async def test_it_needs_no_key_tells_nothing_and_says_which_routes_need_one(worker, start_gateway):
    gateway = await start_gateway(api_keys=("sesame",))
    text = await (await gateway.http.get("/openapi.json")).text()
    assert json.loads(text) == document()
    assert not any(secret in text for secret in ("sesame", MODEL, "127.0.0.1"))
    for route, operation in operations().items():
        status, _ = await call(gateway, route, "x")
        assert status == (200 if operation.get("security") == [] else 401), route


def test_the_shipped_document_is_what_the_script_writes(tmp_path):
    fresh = tmp_path / "openapi.json"
    root = Path(__file__).parents[3]
    subprocess.run([sys.executable, "-m", "scripts.openapi", fresh], cwd=root, check=True)
    assert json.loads(fresh.read_text()) == document(), "run `python -m scripts.openapi`"


def test_request_schemas_have_the_bounds_and_blocks_that_the_gateway_reads():
    assert all(accepts(path, body) for path, body in BODIES.items())
    assert accepts(CHAT_PATH, CHAT | {"reasoning_effort": "low", "logit_bias": {"7": 1}})
    for wrong in ({"top_p": 2}, {"messages": []}, {"logit_bias": {"a": 1}}, {"response_format": 1}):
        assert not accepts(CHAT_PATH, CHAT | wrong)
    for block, is_right in (({"type": "text", "text": ""}, True), ({"type": "text"}, False)):
        messages = [{"role": "user", "content": [block]}]
        assert accepts("/v1/messages", BODIES["/v1/messages"] | {"messages": messages}) == is_right


@pytest.mark.parametrize("stream", [False, True])
async def test_replies_with_reasoning_calls_and_failures_are_as_documented(gateway, worker, stream):
    def failing(job):
        return [*script.AGENT_TURN(job)[:3], [ev.Failed(500, "internal_error", "It broke")]]

    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "x"}]}]
    extra = {"/v1/responses": {"tools": [*tools, {"type": "custom", "name": "patch"}]}}
    for worker.script in (script.records, script.AGENT_TURN, CUSTOM_CALL, failing):
        for path, body in BODIES.items():
            body = body | extra.get(path, {}) | {"stream": stream}
            status, values = await call(gateway, f"POST {path}", json=body)
            assert values
            assert status == (500 if worker.script is failing and not stream else 200)


async def test_a_failed_batch_is_as_documented(gateway):
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", b"a,b\n1,2\n", filename="table.csv")
    _, [file] = await call(gateway, "POST /v1/files", data=form)
    terms = {"input_file_id": file["id"], "endpoint": CHAT_PATH}
    _, [batch] = await call(gateway, "POST /v1/batches", json=terms)
    while batch["status"] == "validating":
        _, [batch] = await call(gateway, "GET /v1/batches/{id}", batch["id"])
    assert batch["errors"]["data"]


def test_a_field_that_the_document_lacks_is_noticed():
    with pytest.raises(AssertionError, match="does not document"):
        check_reply("GET /health", 200, "application/json", b'{"status": "ok", "more": 1}')
