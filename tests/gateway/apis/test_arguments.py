import json

import jiter
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.gateway.apis.anthropic.arguments import INVALID, ToolInputStream, written

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
OBJECTS = st.builds(
    json.dumps,
    st.dictionaries(st.text(max_size=3), VALUES, max_size=3),
    ensure_ascii=st.booleans(),
    indent=st.sampled_from([None, 1]),
)
DAMAGE = st.sampled_from(["", *'"{}[],:\\\n0e-x', "\\ud83d", "\\udc00", "tru", "1e999", "NaN"])


def stream(text, size, complete):
    """What was sent and the input. No delta on the way may upset the parser of Anthropic's SDK."""
    arguments, sent = ToolInputStream(), ""
    deltas = [arguments.push(text[i : i + size]) for i in range(0, len(text), size)]
    rest, tool_input = arguments.close(complete)
    for delta in filter(None, [*deltas, rest]):
        sent += delta
        assert isinstance(jiter.from_json(sent.encode(), partial_mode=True), dict)
    return sent, tool_input


@given(OBJECTS, st.integers(1, 9))
def test_valid_arguments_pass_unchanged(text, size):
    assert stream(text, size, True) == (text, json.loads(text))


@given(OBJECTS)
def test_arguments_cut_off_anywhere_stay_open_and_come_back_as_written(text):
    for end in range(1, min(len(text), 80)):
        sent, tool_input = stream(text[:end], 7, False)
        assert sent == written(tool_input) == text[:end]


@settings(max_examples=300)
@given(OBJECTS, st.integers(0, 99), st.integers(0, 2), DAMAGE, st.booleans())
def test_damaged_arguments_lose_nothing_under_any_chunking(text, at, length, damage, complete):
    at %= len(text) + 1
    text = text[:at] + damage + text[at + length :]
    sent, tool_input = stream(text, 1, complete)
    assert stream(text, 1000, complete) == (sent, tool_input)
    if INVALID in tool_input:
        assert written(tool_input) == text
        assert sent == text or json.loads(sent)[INVALID] == text
    else:
        assert sent == (text if text.strip() else "{}")
        assert json.loads(sent).keys() == tool_input.keys()


def test_long_value_streams_as_it_is_written():
    arguments = ToolInputStream()
    assert [arguments.push(p) for p in ('{"a": "x', "y\\", "nz")] == ['{"a": "x', "y", "\\nz"]


@pytest.mark.parametrize("value", ['"say "hi" now"', '"a\nb"', "[" * 200 + "]" * 200])
def test_fragment_of_a_broken_value_is_withdrawn(value):
    text = f'{{"path": "a", "content": {value}}}'
    sent, tool_input = stream(text, 5, True)
    assert json.loads(sent) == tool_input == {"path": "a", "content": None, INVALID: text}
