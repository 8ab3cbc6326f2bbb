"""An answer's text, stop strings and log-probabilities, from given tokens to a client's reply."""

import json
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.http.bodies import dump
from tailrace.protocol.events import Candidate, Done, Scored
from tailrace.protocol.jobs import Reporting, Stopping, ToolCall
from tailrace.worker.jobs.choice import ChoiceState
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece
from tests.worker.text.dialects.support import EOS, TOOLS, TURN, encode, job_for, tokenizer_for

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "%s"}}\n</tool_call>'
BODY = {"max_tokens": 9, "messages": [{"role": "user", "content": "a"}]}


def events_of(ids, tokenizer, name="hermes", *, stop=(), tools=(), parses=True, **fields):
    """A token's log-probability is minus its position."""
    stopping = {key: fields.pop(key) for key in ("min_tokens", "ignore_eos") if key in fields}
    job = replace(
        job_for(tokenizer, tools=tools, parses=parses),
        n=1,
        is_chat=parses,
        stopping=Stopping(strings=tuple(stop), max_tokens=len(ids), **stopping),
        reporting=Reporting(logprobs=1, **fields),
        stop_specials=tokenizer.specials_in(stop),
    )
    template = SimpleNamespace(dialect=DIALECTS[name])
    model = SimpleNamespace(tokenizer=tokenizer, template=template, stop_ids={tokenizer.eos_id})
    events = [job]
    choice = ChoiceState(0, job, "job", model, events)
    for position, id in enumerate(ids):
        if not choice.finished:
            token = Candidate(id, tokenizer.piece(id), -position, 1)
            choice.push(id, (Scored(token, (token,)),))
    return [*events, Done(1, 0, len(choice.tokens))]


def reply(path, events):
    """The whole reply, and the choices of the stream's chunks."""
    api, stamp = APIS[path], ReplyMeta("id", 0, "m")
    view = api.parse(dump({"model": "m"} | ({"prompt": ""} if path == TEXT else BODY))).view
    stream = api.stream(stamp, view)
    frames = [frame for event in events for frame in stream.frames(event)]
    chunks = [json.loads(x[6:])["choices"][0] for x in frames if x.startswith(b"data: {")]
    return api.whole(stamp, view, events), chunks


def answer(events):
    """The choice of a chat, whose entries must spell its content, streamed or not."""
    whole, chunks = reply(CHAT, events)
    (choice,) = whole["choices"]
    content, entries = choice["message"]["content"] or "", choice["logprobs"]["content"]
    assert "".join(chunk["delta"].get("content", "") for chunk in chunks) == content
    assert [x for c in chunks if c["logprobs"] for x in c["logprobs"]["content"]] == entries
    assert b"".join(bytes(x["bytes"]) for x in entries).decode(errors="replace") == content
    positions = [-entry["logprob"] for entry in entries]
    assert positions == sorted(set(positions))
    return SimpleNamespace(content=content, entries=entries, positions=positions, **choice)


def say(text, kind="added", **options):
    tokenizer = tokenizer_for("hermes", kind)
    return events_of(encode(tokenizer, text), tokenizer, **options)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("request_", [{"parses": False}, {}, {"tools": TOOLS}], ids=str)
@pytest.mark.parametrize(
    ("before", "stop", "after"),
    [
        ("", TURN, "user"),
        ("Hi\n", TURN, TURN),
        ("\n", TURN, "\n"),
        ("a <tool", TURN, "b"),
        ("Hi", f"\n{TURN}", "user"),
        ("Hi", f"{TURN}user", "\n"),
        ("é", f"{TURN}a{TURN}", "b"),
        ("Hi", EOS, ""),
        ("Hi", f".{EOS}", ""),
    ],
)
def test_stop_string_may_spell_special_tokens(before, stop, after, request_, skip):
    for include in (False, True):
        options = {"include_stop_string": include, "skip_special_tokens": skip, **request_}
        events = say(before + stop + after, stop=[stop], **options)
        said = answer(events)
        assert said.content == before + stop * include
        assert (said.finish_reason, said.stop_reason, events[-2].malformed) == ("stop", stop, 0)
        if skip:
            tokens = encode(tokenizer_for("hermes", "added"), before + stop)
            assert events[-1].completion_tokens == len(tokens)


@pytest.mark.parametrize(
    ("output", "options", "content", "reason", "stop"),
    [
        (f"a{TURN}b{EOS}", {"stop": ["turn", "|", "<"]}, "ab", "stop", None),
        (f"a{TURN}bc", {"stop": [f"{TURN}x", "turn"]}, "abc", "length", None),
        (f"a{TURN}b", {"stop": [f"{TURN}bc"], "include_stop_string": True}, "ab", "length", None),
        (f"xa{TURN}bc", {"stop": [f"{TURN}x", "ab"]}, "x", "stop", "ab"),
        (f"a{TURN}b{TURN}c", {"stop": [TURN], "min_tokens": 3}, "ab", "stop", TURN),
        (f"a{EOS}b", {"stop": [EOS], "ignore_eos": True}, "a", "stop", EOS),
        (f"<think>a{TURN}b</think>c{TURN}d", {"stop": [TURN]}, "c", "stop", TURN),
        (f"<think>a</think>\n\n{TURN}u\nb", {"stop": [f"{TURN}u"]}, "", "stop", f"{TURN}u"),
        (CALL % TURN + EOS, {"stop": [TURN], "tools": TOOLS}, "", "tool_calls", None),
        (CALL % "" + EOS, {"stop": [EOS], "tools": TOOLS}, "", "tool_calls", EOS),
        (
            CALL % "" + f"\n{TURN}a",
            {"stop": [f"\n{TURN}"], "tools": TOOLS},
            "",
            "tool_calls",
            f"\n{TURN}",
        ),
    ],
)
def test_special_token_stops_only_an_answer_whose_stop_string_spells_it(
    output, options, content, reason, stop
):
    said = answer(say(output, **options))
    assert (said.content, said.finish_reason, said.stop_reason) == (content, reason, stop)


def test_messages_names_a_special_token_as_the_stop_sequence():
    whole, _ = reply("/v1/messages", say(f"Hi{TURN}user", stop=[TURN]))
    assert whole["content"] == [{"type": "text", "text": "Hi"}]
    assert (whole["stop_reason"], whole["stop_sequence"]) == ("stop_sequence", TURN)


@pytest.mark.parametrize(
    ("output", "options", "positions"),
    [
        (f"<think>ab</think>\n\nab{EOS}", {}, [6, 7]),
        (f"<think>ab{EOS}", {}, []),
        (f"a{TURN}a{EOS}", {}, [0, 2]),
        ("aaab", {"stop": ["ab"]}, [0, 1]),
        ("aaab", {"stop": ["ab"], "include_stop_string": True}, [0, 1, 2, 3]),
        ("a\n" + CALL % "a" + "\na", {"tools": TOOLS}, [0, 44, 45]),
        ("<tool_call>a", {"tools": TOOLS}, [0, 1]),
    ],
)
def test_entries_are_those_of_the_very_tokens_in_the_content(output, options, positions):
    assert answer(say(output, **options)).positions == positions


def test_token_that_is_partly_content_is_listed_once_with_that_part(tmp_path):
    tokenizer = Tokenizer.load(sentencepiece(tmp_path))
    ids = [tokenizer.backend.token_to_id(token) for token in ["▁the", "▁in", "▁the"]]
    said = answer(events_of(ids, tokenizer, stop=["n?", "e in the!", "he\0"]))
    assert [entry["token"] for entry in said.entries] == ["the", " in", " the"]
    said = answer(events_of(ids, tokenizer, stop=["n t"]))
    assert [entry["token"] for entry in said.entries] == ["the", " i"]
    assert [entry["top_logprobs"][0]["token"] for entry in said.entries] == [" the", " in"]


def test_completion_lists_every_token_with_its_offset_in_the_text():
    whole, chunks = reply(TEXT, say(f"a{TURN}éb;;", parses=False, stop=[";;"]))
    (choice,) = whole["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("aéb", [0, 1, 1, 1, 2, 3, 3])
    for name, values in choice["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values


@pytest.mark.parametrize("name", DIALECTS)
def test_entries_spell_the_content_of_any_output(name):
    rng, dialect = random.Random(name), DIALECTS[name]
    call = dialect.write_calls([ToolCall("abcdefghi", "f", '{"s": "é"}')])
    bits = [call, call[:20], dialect.thinking.opener, dialect.thinking.closer, *dialect.markers]
    bits += [dialect.answer_header, *["a", "\n", " ", "😀", "\ufffd", TURN] * 2]
    for _ in range(40):
        tokenizer = tokenizer_for(name, rng.choice(["special", "text"]))
        ids = encode(tokenizer, "".join(rng.choices(bits, k=8)) + rng.choice(["", EOS]))
        ids.insert(rng.randrange(len(ids)), rng.randrange(256))  # It may break a character.
        options = {
            "stop": rng.sample(["a\n", "😀a", f"{TURN}a", f"\n{TURN}", EOS], 2),
            "tools": rng.choice([(), TOOLS]),
            "include_stop_string": rng.random() < 0.5,
            "skip_special_tokens": rng.random() < 0.8,
        }
        answer(events_of(ids, tokenizer, name, **options))
