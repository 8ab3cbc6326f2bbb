import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.openai.completions import prompt_offsets
from tailrace.gateway.apis.responses.tools import CustomInputStream
from tailrace.gateway.apis.table import APIS
from tailrace.protocol.events import Candidate, Scored
from tests.gateway import script
from tests.gateway.apis.support import AGENT_BASES, CHAT, TEXT, parse

STAMP = ReplyMeta("id", 1, 'a "model" %b')


def frames(path, view, events):
    stream = APIS[path].stream(STAMP, view)
    return [frame for event in events for frame in stream.frames(event)]


def both_forms(path, **fields):
    call = parse(path, stream_options={"include_usage": True}, **fields)
    events = script.events(call.job("id"))
    *sent, end = frames(path, call.view, events)
    assert end == b"data: [DONE]\n\n"
    *chunks, last = [json.loads(frame.removeprefix(b"data: ")) for frame in sent]
    whole = APIS[path].whole(STAMP, call.view, events)
    assert (last["choices"], last["usage"], last["model"]) == ([], whole["usage"], STAMP.model)
    deltas = [choice for chunk in chunks for choice in chunk["choices"]]
    for choice in whole["choices"]:
        own = [delta for delta in deltas if delta["index"] == choice["index"]]
        assert [d["finish_reason"] for d in own if d is not own[-1]] == [None] * (len(own) - 1)
        assert own[-1]["finish_reason"] == choice["finish_reason"]
        yield choice, own


@given(n=st.integers(1, 3), limit=st.integers(1, 8), top=st.integers(0, 3))
def test_chat_stream_adds_up_to_the_whole_reply(n, limit, top):
    for choice, deltas in both_forms(CHAT, n=n, max_tokens=limit, logprobs=True, top_logprobs=top):
        assert deltas[0]["delta"]["role"] == "assistant"
        assert (
            "".join(d["delta"].get("content", "") for d in deltas) == choice["message"]["content"]
        )
        entries = [entry for d in deltas if d["logprobs"] for entry in d["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]


@given(n=st.integers(1, 2), limit=st.integers(0, 8), top=st.integers(0, 3), echo=st.booleans())
def test_completion_stream_adds_up_to_the_whole_reply(n, limit, top, echo):
    fields = {"prompt": ["né", "b"], "n": n, "max_tokens": limit, "logprobs": top, "echo": echo}
    for choice, deltas in both_forms(TEXT, **fields):
        assert "".join(d["text"] for d in deltas) == choice["text"]
        for name, values in choice["logprobs"].items():
            assert [value for d in deltas for value in d["logprobs"][name]] == values


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_stream_is_rebuilt_from_its_stored_view_and_events(path):
    call = parse(path, n=2, stream_options={"include_usage": True})
    events = script.events(call.job("id"))
    stored = msgspec.json.decode(msgspec.json.encode(call.view), type=type(call.view))
    assert frames(path, stored, events) == frames(path, call.view, events)


@pytest.mark.parametrize("path", [CHAT, *AGENT_BASES])
def test_agents_stream_is_rebuilt_frame_for_frame_whatever_pings_fell_between(path):
    custom = {"tools": [{"type": "custom", "name": "weather"}]} if "responses" in path else {}
    call = parse(path, **AGENT_BASES.get(path, {}), **custom)
    events = [event for record in script.AGENT_TURN(call.job("id")) for event in record]
    stream, pinged = APIS[path].stream(STAMP, call.view), []
    for event in events:
        pinged += stream.frames(event)
        stream.ping()
    stored = msgspec.json.decode(msgspec.json.encode(call.view), type=type(call.view))
    assert frames(path, stored, events) == pinged


def unwrap(arguments, size):
    unwrapper = CustomInputStream()
    pieces = [unwrapper.push(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    return "".join(pieces) + unwrapper.close()


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_custom_input_is_exact_under_any_chunking(text, escaped, size):
    assert unwrap(json.dumps({"input": text}, ensure_ascii=escaped), size) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', '{"patch": "a"}'),
        ('{"input": "a\nb"}', "a\nb"),
        ('{"input": "a\\qb"}', 'a\\qb"}'),
        ('{"input": "a", "b": 1}', 'a", "b": 1}'),
        ('{"input": "a\\ud83d', "a\\ud83d"),
    ],
)
def test_custom_input_of_another_shape_is_delivered_as_written(arguments, text):
    assert unwrap(arguments, 1) == unwrap(arguments, 99) == text


@pytest.mark.parametrize(
    ("pieces", "text", "offsets"),
    [
        ([b"<s>", b" Hi", b" you"], "Hi you", [0, 0, 2]),
        ([b"<s>", b"Hi"], "<s>Hi", [0, 3]),
        ([b" ", b"1", b"2"], "12", [0, 0, 1]),
        ([b"n\xc3", b"\xa9", b"e"], "née", [0, 1, 2]),
    ],
)
def test_offsets_point_into_the_echoed_prompt(pieces, text, offsets):
    assert prompt_offsets([Scored(Candidate(0, p, -1, 1)) for p in pieces], text) == offsets


def test_translations_load_without_http_or_redis():
    code = "import sys, tailrace.gateway.apis.table; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "redis", "torch"} & set(loaded)
