"""Bodies and streams as bytes: encodings, odd characters, and HTTP that is not valid."""

import json

import pytest

from tailrace.gateway.bodies import parse_object
from tailrace.protocol.events import Text
from tests.gateway import script
from tests.gateway.conftest import BODIES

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
