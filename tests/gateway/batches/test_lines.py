import json

from hypothesis import given
from hypothesis import strategies as st

from tailrace.gateway.batches.lines import ENDPOINTS, decode_line, read_line
from tests.gateway.batches.support import line

TEXT = st.text(st.characters(), max_size=5)  # With lone surrogates.
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | TEXT | st.sampled_from([*ENDPOINTS, "POST"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["model", "messages", "store"]) | TEXT, inner, max_size=3)
    ),
    max_leaves=5,
)


def has_one_way_to_a_result(data):
    arrival = read_line(data, limit=len(data))
    assert arrival.model.encode().decode() == arrival.model
    assert not arrival.line or decode_line(arrival.line).path in ENDPOINTS
    return json.loads(arrival.refusal)["error"]["code"]


@given(st.dictionaries(st.sampled_from(["custom_id", "method", "url", "body"]), VALUES, max_size=2))
def test_any_field_may_hold_anything(fields):
    assert has_one_way_to_a_result(json.dumps(json.loads(line("a")) | fields).encode())


@given(st.integers(0, len(line("a"))), st.binary(max_size=3))
def test_any_bytes_may_be_wrong(at, noise):
    assert has_one_way_to_a_result(line("a")[:at] + noise + line("a")[at + 1 :])
