"""Bodies and streams as bytes: encodings, odd characters, and HTTP that is not valid."""

import asyncio
import gzip
import json
import sys
import zlib

import brotli
import pytest

from tailrace.gateway.http.bodies import parse_object
from tailrace.protocol.events import Text
from tests.gateway import script
from tests.gateway.support import BODIES, CHAT, CHAT_PATH

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotli.compress,
    "zstd": zstd.compress,
}
LINE_BREAKS = "a\u2028b\u2029c\x85d"


@pytest.mark.parametrize("path", BODIES)
async def test_half_an_emoji_becomes_the_replacement_character(gateway, worker, path):
    body = json.dumps(BODIES[path]).replace("Hi", r"\ud83d\ude00 \\ud83d \ude00 \ud83d")
    assert (await gateway.http.post(path, data=body)).status == 200
    (prompt,) = worker.jobs[0].task.prompts
    assert "😀 \\ud83d \ufffd \ufffd" in bytes(script.encode(prompt)).decode()


def test_half_an_emoji_is_replaced_in_json_that_a_string_holds():
    assert parse_object(r'{"const": "a\ud83d"}') == {"const": "a\ufffd"}


@pytest.mark.parametrize("path", BODIES)
async def test_no_event_of_a_stream_is_cut_by_splitting_lines(gateway, worker, path):
    worker.script = script.saying(Text(0, LINE_BREAKS))
    text = await (await gateway.http.post(path, json=BODIES[path] | {"stream": True})).text()
    assert text.splitlines() == text.split("\n")[:-1]
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    assert json.dumps(LINE_BREAKS) in json.dumps(events)


async def test_bytes_that_are_not_utf_8_are_refused_with_their_field(gateway):
    response = await gateway.http.post("/v1/completions", data=b'{"prompt": ["\\ud83d", "\xff"]}')
    assert (response.status, (await response.json())["error"]["param"]) == (400, "prompt[1]")


async def post(gateway, data, encoding, path=CHAT_PATH):
    response = await gateway.http.post(path, data=data, headers={"Content-Encoding": encoding})
    return response.status, await response.json()


@pytest.mark.parametrize("encoding", COMPRESS)
async def test_encoded_body_is_decoded_up_to_the_size_limit(worker, start_gateway, encoding):
    gateway, compress = await start_gateway(max_body_size=1000), COMPRESS[encoding]
    body = json.dumps(CHAT).encode().ljust(1000)
    assert (await post(gateway, compress(body), encoding))[0] == 200
    for data, status in [
        (compress(body + b" "), 413),
        (compress(b" " * 10**6), 413),
        (compress(body)[:30], 400),
        (body, 400),
    ]:
        got, reply = await post(gateway, data, encoding, "/v1/messages")
        assert (got, reply["type"]) == (status, "error")


async def test_unknown_encoding_is_refused_with_the_known_ones(gateway):
    for encoding in ("lz4", "gzip, br"):
        status, reply = await post(gateway, json.dumps(CHAT), encoding)
        assert (status, reply["error"]["code"]) == (415, "unsupported_encoding")
        assert "zstd" in reply["error"]["message"]
    for encoding in ("identity", "UTF-8"):
        assert (await post(gateway, json.dumps(CHAT), encoding))[0] == 200


async def exchange(gateway, request):
    """The status and the JSON of a reply after which the gateway must hang up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(request)
    async with asyncio.timeout(30):
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert b"Content-Type: application/json" in head
    return int(head.split()[1]), json.loads(body)


@pytest.mark.parametrize(("key", "status"), [(b"right", 413), (b"wrong", 401)])
async def test_rest_of_a_refused_body_is_not_decoded(start_gateway, key, status):
    gateway = await start_gateway(max_body_size=2**20, api_keys=("right",))
    body = zstd.compress(bytes(2**24)) * 16
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: zstd\r\n"
    request = b"%bx-api-key: %b\r\nContent-Length: %d\r\n\r\n%b" % (head, key, len(body), body)
    assert (await exchange(gateway, request))[0] == status


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: many\r\n\r\n", 400),
        (b"x-api-key: sesame\0\r\n\r\n", 400),
        (b"Transfer-Encoding: chunked\r\n\r\nnot a size\r\n", 400),
        (b"x-api-key: %b\r\n\r\n" % (b"sesame" * 2000), 431),
        (b"Expect: sesame\r\nContent-Length: 0\r\n\r\n", 417),
    ],
    ids=["length", "header", "chunk", "long header", "expectation"],
)
async def test_bad_http_gets_an_error_that_either_sdk_can_read(start_gateway, rest, status):
    request = b"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\n" + rest
    got, reply = await exchange(await start_gateway(), request)
    assert (got, reply["type"], reply["error"]["type"]) == (
        status,
        "error",
        "invalid_request_error",
    )
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert "sesame" not in reply["error"]["message"]
