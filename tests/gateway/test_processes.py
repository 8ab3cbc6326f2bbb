"""`tailrace gateway --processes`, as real processes on one port."""

import asyncio
import json
import re
import signal
import socket
import ssl

import aiohttp
import psutil
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tailrace.cli.main import main
from tailrace.gateway.settings import GatewaySettings
from tests.gateway.support import CHAT, CHAT_PATH, until
from tests.support.certificates import self_signed
from tests.support.processes import TAILRACE, Process, clean_env, free_port

STREAM = CHAT | {"stream": True}


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def scrape(http):
    families = text_string_to_metric_families(await (await http.get("/metrics")).text())
    return [sample for family in families for sample in family.samples]


async def test_processes_serve_as_one_gateway_through_a_death_and_a_drain(
    worker, redis_server, cell, tmp_path
):
    def listening():
        lines = [line for line in gateway.output.splitlines() if "gateway listening" in line]
        return [psutil.Process(json.loads(line)["pid"]) for line in lines[-2:]]

    async def alone(process, request):
        """Only `process` accepts connections meanwhile."""
        (other,) = set(pair) - {process}
        other.suspend()
        try:
            return await request
        finally:
            other.resume()

    def versions(samples):
        return [x.value for x in samples if x.labels.get("route") == "/version"]

    port, keys = free_port(), tmp_path / "keys.toml"
    certificate, private_key = self_signed(tmp_path)
    keys.write_text('[ops]\nkey = "old"\nrole = "admin"\n')
    flags = ["gateway", f"--redis-url={redis_server.url}", f"--cell={cell}", f"--port={port}"]
    flags += ["--processes=2", f"--key-file={keys}"]
    flags += [f"--ssl-certfile={certificate}", f"--ssl-keyfile={private_key}"]
    tls = ssl.create_default_context(cafile=certificate)
    with Process([*TAILRACE, *flags], tmp_path / "log", env=clean_env()) as gateway:
        gateway.wait_until(lambda: gateway.output.count("gateway listening") == 2)
        pair = first, second = listening()
        keys.write_text('[ops]\nkey = "new"\nrole = "admin"\n')
        rival = CliRunner().invoke(main, flags, standalone_mode=False)
        assert "the port is in use" in str(rival.exception)

        async with aiohttp.ClientSession(
            f"https://127.0.0.1:{port}",
            headers={"x-api-key": "new"},
            connector=aiohttp.TCPConnector(ssl=tls, force_close=True),
        ) as http:
            await until(lambda: gateway.output.count("key file read") == 4)
            for process in (first, first, second):
                assert (await alone(process, http.get("/version"))).status == 200
            for process in pair:
                samples = await alone(process, scrape(http))
                assert versions(samples) == [3]
                used = [x.labels for x in samples if x.name == "process_cpu_seconds_total"]
                assert used == ([{"process": "0"}, {"process": "1"}] if psutil.LINUX else [])

            worker.hold_back = 3
            resumable = {"X-Resumable": "true"}
            cut = await alone(first, http.post(CHAT_PATH, json=STREAM, headers=resumable))
            begun = (await cut.content.readuntil(b"\n\n")).decode()
            first.kill()
            await until(lambda: not first.is_running())
            path = f"/v1/streams/{cut.headers['X-Request-Id']}"
            rest = await http.get(path, headers={"Last-Event-ID": re.findall("id: (.+)", begun)[0]})
            await until(lambda: gateway.output.count("gateway listening") == 3)
            pair = _, successor = listening()
            assert versions(await alone(successor, scrape(http))) == [3]
            whole = await alone(successor, http.get(path))

            await asyncio.sleep(0.1)  # For the supervisor to see that it is ready.
            gateway.popen.send_signal(signal.SIGTERM)
            await until(lambda: not accepts(port))
            worker.hold_back = 0
            text = await whole.text()
            assert '"finish_reason":"stop"' in text
            assert begun + await rest.text() == text
        assert gateway.popen.wait(30) == 0
    assert not any(process.is_running() for process in pair)
    assert "Traceback" not in gateway.output


@pytest.mark.parametrize(("processes", "share"), [(1, 256), (2, 128), (4, 64), (16, 64)])
def test_processes_divide_a_bound_on_memory_down_to_one_request(processes, share):
    assert GatewaySettings(processes=processes).share(256, 64) == share
