"""One turn of broken markup, through the parser of some dialect and into each API's reply."""

import json

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.http.bodies import dump
from tailrace.protocol.events import Done, Finish
from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.worker.text.dialects.dialect import TurnState
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.parsing.cursor import symbols_of
from tailrace.worker.text.parsing.reader import OutputReader
from tests.fuzz.mutations import cut, json_schema
from tests.support.openapi import check_reply
from tests.worker.text.dialects import support
from tests.worker.text.parsing.support import BITS, CALLS, REQUESTS, parse

_BITS = [*BITS, "\\ud800", "\\u00", "1e999", "NaN", "9" * 4400, "[" * 1100, '{"a":' * 400, "😀"]
_BITS += ["\0", "\r\n", "'", "True", "None", "analysis", "commentary", "assistant", "```json\n"]
_VALUES = ["1", "-1e999", "true", '"\\ud83d"', "[1,", "{}", "", "9" * 4400, "[" * 600 + "]" * 600]
_CHAT = {"max_tokens": 9, "messages": [{"role": "user", "content": "a"}]}
_VIEWS = [
    (path, APIS[path].parse(dump({"model": "m"} | fields)).view)
    for path, fields in [
        ("/v1/chat/completions", _CHAT),
        ("/v1/messages", _CHAT),
        ("/v1/responses", {"input": ""}),
        ("/v1/responses", {"input": "", "tools": [{"type": "custom", "name": "f"}]}),
    ]
]


def _output(dialect, rng):
    thinking = dialect.thinking
    call = ToolCall("abcdefghi", "f", json.dumps({rng.choice("snab"): "VALUE", "input": "x"}))
    text = ""
    for _ in range(rng.randint(1, 5)):
        calls = dialect.write_calls(rng.choice([CALLS, CALLS[:1], CALLS[1:], [call], [call]]))
        calls = calls.replace(rng.choice(['"VALUE"', "VALUE"]), rng.choice(_VALUES))
        others = [thinking.opener, thinking.closer + thinking.gap, rng.choice(dialect.markers)]
        text += rng.choice([calls, calls, calls, rng.choice(_BITS), *others])
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        at = rng.randrange(len(text) + 1)
        piece = rng.choice(["", rng.choice(_BITS), rng.choice(dialect.markers)])
        text = text[:at] + piece + text[at + rng.choice([0, 1, 4, 30]) :]
    return text


def check(rng):
    name, kind = rng.choice(list(DIALECTS)), rng.choice(support.KINDS)
    dialect, tokenizer = DIALECTS[name], support.tokenizer_for(name, kind)
    symbols, cut_off = symbols_of(dialect, tokenizer), rng.random() < 0.3
    options = rng.choice([*REQUESTS, {"tools": (Tool("f", parameters=json_schema(rng)),)}])
    job = support.job_for(tokenizer, prompt=rng.choice(["", dialect.thinking.opener]), **options)
    ids = support.encode(tokenizer, _output(dialect, rng))
    ids = [id for id in ids if id in symbols.by_id or id not in tokenizer.special_ids]

    spelt = (symbols.by_id.get(id, "").encode("utf-8", "surrogatepass") for id in ids)
    pieces = (symbol or tokenizer.piece(id) for id, symbol in zip(ids, spelt, strict=True))
    text = b"".join(pieces).decode("utf-8", "surrogatepass")
    turn = TurnState.of(dialect, tokenizer, job)
    whole, seen = parse(symbols, turn, [text], cut_off)
    # Newlines before a call in unclosed reasoning are accounted for after the call.
    assert len(seen) == len(written := tokenizer.decode(ids))
    assert seen.replace("\n", "") == written.replace("\n", "")
    assert parse(symbols, turn, cut(text, rng), cut_off) == (whole, seen)
    assert cut_off or not whole.open

    is_sound = rng.random() < 0.8
    if not is_sound:  # Halves of characters, and ids that are special or not in the vocabulary.
        for _ in range(3):
            ids.insert(rng.randrange(len(ids) + 1), rng.randrange(280))
    reader = OutputReader(dialect, tokenizer, job, choice=0, job_id="job")
    events = [event for id in ids for event in reader.push(id)] + reader.close(cut_off)
    assert support.gather(events, reader.sink) == whole or not is_sound
    ending = [Finish(0, "length" if cut_off else "stop"), Done(1, 0, len(ids))]
    _check_replies(*rng.choice(_VIEWS), [job, *events, *ending])


def _check_replies(path, view, events):
    api, stamp = APIS[path], ReplyMeta("0" * 32, 0, "m")
    stream = api.stream(stamp, view)
    frames = b"".join(frame for event in events for frame in stream.frames(event))
    check_reply(f"POST {path}", 200, "text/event-stream", frames)
    check_reply(f"POST {path}", 200, "application/json", dump(api.whole(stamp, view, events)))
