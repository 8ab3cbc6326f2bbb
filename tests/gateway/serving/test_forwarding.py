"""A delta is the same bytes whichever way it takes through a gateway."""

import asyncio
import json
import re

import pytest
from msgspec.structs import replace

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.openai.chat import ChatReply
from tailrace.gateway.apis.openai.choices import ChoicesView
from tailrace.gateway.apis.openai.completions import CompletionReply
from tailrace.protocol.events import Reasoning, Text
from tailrace.protocol.jobs import Reporting
from tests.gateway import script
from tests.gateway.support import CHAT, CHAT_PATH
from tests.protocol.support import ACCEPTED

TEXTS = ["first", "\0", '"%b\\u0000"', "é\n"]


@pytest.mark.parametrize("hides_reasoning", [False, True])
def test_chat_chunks_keep_their_own_choice_kind_and_text(hides_reasoning):
    reply = ChatReply(ReplyMeta("id", 1, "\0"), ChoicesView(hides_reasoning=hides_reasoning))
    reply.frames(replace(ACCEPTED, n=2))
    for text in TEXTS:
        for kind, field in ((Text, "content"), (Reasoning, "reasoning_content")):
            for index in range(2):
                frames = reply.frames(kind(index, text))
                if kind is Reasoning and hides_reasoning:
                    assert not frames
                    continue
                chunk = json.loads(frames[-1].removeprefix(b"data: "))
                choice = {"index": index, "delta": {field: text}}
                assert chunk["choices"] == [choice | {"logprobs": None, "finish_reason": None}]
                assert chunk["model"] == "\0"


def test_completion_echoes_its_prompt_in_its_first_chunk_only():
    reply = CompletionReply(ReplyMeta("id", 1, "m"), ChoicesView())
    reply.frames(replace(ACCEPTED, reporting=Reporting(echo=True), echoes=("Say ",)))
    chunks = [json.loads(frame[6:]) for text in TEXTS for frame in reply.frames(Text(0, text))]
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["Say first", *TEXTS[1:]]


async def test_client_of_http_1_0_gets_each_delta_as_it_comes_and_no_chunk_sizes(gateway, worker):
    deltas = [[Text(0, f"<{number}>")] for number in range(3)]
    worker.script = lambda job: [script.records(job)[0], *deltas, script.records(job)[-1]]
    worker.hold_back = 4
    body = json.dumps(CHAT | {"stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(f"POST {CHAT_PATH} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    async with asyncio.timeout(20):
        await reader.readuntil(b"\r\n\r\n")
        received = b""
        for number in range(3):
            worker.hold_back -= 1
            received += await reader.readuntil(b"<%d>" % number)
        worker.hold_back = 0
        received += await reader.read()
    writer.close()
    assert re.fullmatch(rb"(data: [^\n]+\n\n)+", received)
    assert received.endswith(b"data: [DONE]\n\n")
