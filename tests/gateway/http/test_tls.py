import asyncio
import json
import ssl
import subprocess
import sys

import aiohttp
import pytest

from tailrace.cli.doctor import host
from tailrace.gateway.http.tls import tls_context
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tests.gateway.support import CHAT, CHAT_PATH
from tests.support.certificates import self_signed
from tests.support.processes import Process, free_port

TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


async def test_a_gateway_streams_over_https_and_logs_who_called(
    worker, redis_server, cell, tmp_path
):
    (certificate, key), port = self_signed(tmp_path), free_port()
    (tmp_path / "keys.toml").write_text('[search]\nkey = "hush"')
    command = [sys.executable, "-m", "tailrace", "gateway", f"--port={port}", f"--cell={cell}"]
    command += [f"--redis-url={redis_server.url}", f"--key-file={tmp_path / 'keys.toml'}"]
    command += [f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}", "--log-level=debug"]
    headers = {"x-api-key": "hush", "X-Request-Id": "theirs", "traceparent": TRACEPARENT}
    with Process(command, tmp_path / "log") as process:
        process.wait_until(lambda: "gateway listening" in process.output)
        async with aiohttp.ClientSession(headers=headers) as http:
            url = f"://127.0.0.1:{port}{CHAT_PATH}"
            for scheme in ("http", "https"):  # Plain, and with no trust in the certificate.
                with pytest.raises(aiohttp.ClientError):
                    await http.post(scheme + url, json=CHAT)
            trust = ssl.create_default_context(cafile=certificate)
            response = await http.post(f"https{url}", json=CHAT | {"stream": True}, ssl=trust)
            assert (await response.text()).endswith("data: [DONE]\n\n")
        values = {"port": port, "ssl_certfile": certificate, "ssl_keyfile": key}
        (finding,) = await asyncio.to_thread(list, host.port(values))
        assert "already serving" in finding.message
        process.popen.terminate()
        assert process.popen.wait(30) == 0

    lines = [json.loads(line) for line in process.output.splitlines()]
    (line,) = (line for line in lines if line.get("route") == CHAT_PATH)
    assert line["request_id"] == response.headers["X-Request-Id"] != "theirs"
    assert (line["key"], line["client_request_id"]) == ("search", "theirs")
    assert line["traceparent"] == TRACEPARENT
    assert "hush" not in process.output
    assert "Traceback" not in process.output


def test_a_bad_certificate_or_key_is_named(tmp_path):
    certificate, key = self_signed(tmp_path)
    (tmp_path / "other").mkdir()
    _, other = self_signed(tmp_path / "other")
    locked, both, absent = (tmp_path / name for name in ("locked", "both", "absent"))
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:sesame"]
    subprocess.run([*encrypt, "-in", key, "-out", locked], check=True)
    both.write_text(key.read_text() + certificate.read_text(), newline="\r\n")
    assert tls_context(GatewaySettings(ssl_certfile=both))
    for certfile, keyfile, cause in [
        (None, key, "give --ssl-certfile too"),
        (absent, key, "Cannot read --ssl-certfile .*absent: No such file"),
        (certificate, absent, "Cannot read --ssl-keyfile .*absent: No such file"),
        (key, certificate, "holds no certificate"),
        (certificate, None, "holds no private key"),
        (certificate, other, "is not that of the first certificate"),
        (certificate, locked, "has a passphrase"),
    ]:
        with pytest.raises(SetupError, match=cause):
            tls_context(GatewaySettings(ssl_certfile=certfile, ssl_keyfile=keyfile))
