import asyncio
import json
import signal
import socket
import sys

import aiohttp
import pytest

from tailrace.gateway.server import run
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Text
from tests.gateway import script
from tests.gateway.support import CHAT, CHAT_PATH, MODEL, ending, until
from tests.support.processes import Process, free_port

MAIN = """
import json, sys
from tailrace.gateway.server import run
from tailrace.gateway.settings import GatewaySettings
from tailrace.logs import configure_logging

configure_logging("debug")
run(GatewaySettings(**json.loads(sys.argv[1])))
"""
KEY = "key-never-logged"


@pytest.fixture
async def served(worker, redis_server, cell, tmp_path, request):
    """A gateway process, its port and a client. The fixture's parameter is the grace period."""
    port = free_port()
    settings = {"redis_url": redis_server.url, "cell": cell, "port": port, "api_keys": [KEY]}
    settings["grace_period"] = getattr(request, "param", 60)
    with Process([sys.executable, "-c", MAIN, json.dumps(settings)], tmp_path / "log") as process:
        process.wait_until(lambda: "gateway listening" in process.output)
        headers = {"x-api-key": KEY}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as http:
            yield process, port, http


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_sigterm_stops_accepting_and_lets_a_stream_finish(served, worker):
    process, port, http = served
    worker.hold_back = 3
    response = await http.post(CHAT_PATH, json=CHAT | {"stream": True})
    process.popen.send_signal(signal.SIGTERM)
    await until(lambda: not accepts(port))
    worker.hold_back = 0
    assert '"finish_reason":"stop"' in await response.text()
    assert process.popen.wait(30) == 0


@pytest.mark.parametrize("served", [0.05], indirect=True)
async def test_requests_that_outlast_the_grace_period_end_with_an_error(served, worker):
    process, _, http = served
    worker.hold_back = 3
    streamed = await http.post(CHAT_PATH, json=CHAT | {"stream": True})
    whole = asyncio.ensure_future(http.post(CHAT_PATH, json=CHAT))
    await until(lambda: len(worker.jobs) == 2)
    process.popen.send_signal(signal.SIGTERM)
    assert (await ending(streamed))["code"] == "shutting_down"
    assert (await whole).status == 503
    assert process.popen.wait(30) == 0


@pytest.mark.parametrize("served", [0.05], indirect=True)
async def test_client_that_never_reads_holds_up_neither_others_nor_the_exit(served, worker):
    process, _, http = served
    worker.script = lambda job: [script.records(job)[0], *[[Text(0, "a" * 2**20)]] * 16]
    async with http.post(CHAT_PATH, json=CHAT | {"stream": True}) as unread:
        await unread.content.read(1000)
        worker.script = script.records
        assert (await http.post(CHAT_PATH, json=CHAT)).status == 200
        process.popen.send_signal(signal.SIGTERM)
        assert process.popen.wait(30) == 0
    assert "Traceback" not in process.output


async def test_log_has_the_request_id_and_neither_prompt_nor_key(served):
    process, port, http = served
    response = await http.post("/v1/completions", json={"model": MODEL, "prompt": "private"})
    await http.post("/v1/completions", json={"model": "private", "prompt": "a"})
    await http.get(f"/private?key={KEY}")
    with socket.create_connection(("127.0.0.1", port)) as raw:
        raw.sendall(f"GET / HTTP/1.1\r\nx-api-key: {KEY}\0\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    process.popen.send_signal(signal.SIGTERM)
    process.popen.wait(30)

    lines = {line.get("request_id"): line for line in map(json.loads, process.output.splitlines())}
    line = lines[response.headers["X-Request-Id"]]
    assert (line["route"], line["status"], line["prompt_tokens"]) == ("/v1/completions", 200, 7)
    assert "private" not in process.output
    assert KEY not in process.output


def test_busy_port_is_one_clear_line(redis_server, cell):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        settings = GatewaySettings(redis_url=redis_server.url, cell=cell, port=port)
        with pytest.raises(SetupError, match=f"^Cannot listen on 127.0.0.1:{port}: .* in use.*$"):
            run(settings)
