"""Calls in Python's syntax, as LFM2 and OLMo 3 make them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.protocol.events import Arguments
from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.worker.text.dialects.table import DIALECTS
from tests.worker.text.dialects.support import Result, encode, read, start, tokenizer_for

TEXTS = st.text(st.sampled_from("ab'\"\\,)(]=<\n é😀") | st.characters(codec="utf-8"), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["s", "n", "-i", "from", "a b"]), VALUES, max_size=3)


def block(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


@pytest.mark.parametrize("spell", [repr, ascii, json.dumps])
@settings(max_examples=60)
@given(arguments=ARGUMENTS)
def test_any_literal_of_python_or_json_is_read_back(spell, arguments):
    call = f"f({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"
    result = read("lfm2", block(f"{call}, {call}"))
    assert (result.decoded, result.content, result.malformed) == ([("f", arguments)] * 2, "", 0)


@pytest.mark.parametrize("name", ["lfm2", "olmo3"])
@settings(max_examples=60)
@given(arguments=ARGUMENTS)
def test_what_the_dialect_writes_is_read_back(name, arguments):
    written = DIALECTS[name].write_calls([ToolCall("id", "f.g", json.dumps(arguments))] * 2)
    assert read(name, written).decoded == [("f.g", arguments)] * 2


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ("s='it's'", "it's"),
        ("s='say 'a', 'b' or 'c''", "say 'a', 'b' or 'c'"),
        ("s='print('hi')\nexit()'", "print('hi')\nexit()"),
        ("s='''a 'b'\n'''", "a 'b'\n"),
        (r"s='\d+\/\x4\Uffffffff'", r"\d+\/\x4\Uffffffff"),
        (r's="a\/b"', "a/b"),
        ("\n  s = (1, [2,], {3: None},),\n", [1, [2], {"3": None}]),
        ("s=Paris", "Paris"),
        ('{"s": ")"}', ")"),
    ],
)
def test_the_variants_that_models_write_are_read(arguments, value):
    result = read("lfm2", block(f"f({arguments})"))
    assert (result.decoded, result.content, result.malformed) == ([("f", {"s": value})], "", 0)


@pytest.mark.parametrize("arguments", ["'Paris'", "n=1, 2", "s=", "s=[1", "s='a", "n=g(1)"])
def test_arguments_that_are_no_keywords_do_not_look_whole(arguments):
    result = read("lfm2", block(f"f({arguments})"))
    ((_, text),) = result.calls
    assert result.malformed
    with pytest.raises(json.JSONDecodeError):
        json.loads(text)


def test_text_around_calls_is_content_and_an_empty_list_is_no_call():
    assert read("lfm2", f"So.{block('f()')}Done.") == Result("", "So.Done.", [["f", "{}"]])
    assert read("lfm2", block("")) == Result()


def test_a_call_may_lack_its_list_or_be_json():
    for call in ("f(n=1)", '[{"name": "f", "arguments": {"n": 1}}]'):
        output = f"<|tool_call_start|>{call}<|tool_call_end|>"
        assert read("lfm2", output) == Result(calls=[["f", '{"n": 1}']])


def test_a_declared_name_may_hold_parentheses():
    assert read("lfm2", block("a (b)(n=1)"), tools=(Tool("a (b)"),)).decoded == [
        ("a (b)", {"n": 1})
    ]


def test_a_string_streams():
    reader, ids = start("olmo3"), encode(tokenizer_for("olmo3"), '<function_calls>f(s="a\\nb')
    events = [event for id in ids for event in reader.push(id)]
    assert "".join(x.text for x in events if isinstance(x, Arguments)) == '{"s": "a\\nb'
