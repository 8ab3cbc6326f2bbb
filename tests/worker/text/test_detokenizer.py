import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from tailrace.worker.text.detokenizer import Detokenizer


def stream(tokenizer, ids, *, starts_text=True, skip=True):
    detokenizer = Detokenizer(tokenizer, starts_text=starts_text, skip_special_tokens=skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def byte_ids(tokenizer, data):
    return [tokenizer.backend.token_to_id(f"<0x{byte:02X}>") for byte in data]


def test_a_character_split_over_tokens_arrives_whole(tokenizer):
    ids = tokenizer.encode("🦩𓀀", add_special_tokens=False)
    assert len(ids) > 2
    assert list(filter(None, stream(tokenizer, ids))) == ["🦩", "𓀀"]


@given(text=st.text())
def test_streamed_text_equals_what_transformers_decodes(tokenizer, oracle, text):
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert "".join(stream(tokenizer, ids)) == oracle.decode(ids, skip_special_tokens=True)


@given(ids=st.lists(st.integers(0, 350)), skip=st.booleans())
def test_any_ids_stream_to_what_they_decode_to(tokenizer, ids, skip):
    expected = tokenizer.decode([id for id in ids if not (skip and id in tokenizer.special_ids)])
    assert "".join(stream(tokenizer, ids, skip=skip)) == expected


@pytest.mark.parametrize(("starts_text", "expected"), [(True, "the in"), (False, " the in")])
def test_only_a_new_text_loses_its_leading_space(small, starts_text, expected):
    ids = small.encode("the in", add_special_tokens=True)
    assert "".join(stream(small, ids, starts_text=starts_text)) == expected


def test_invalid_and_unfinished_bytes_become_replacement_characters(small):
    ids = byte_ids(small, b"\xff\xe2a\xf0\x9f")
    assert stream(small, ids) == ["\ufffd", "", "\ufffda", "", "", "\ufffd"]


def test_an_unknown_id_is_logged_and_harms_no_character(small):
    first, second = byte_ids(small, "é".encode())
    with capture_logs() as logs:
        assert stream(small, [first, small.size, second]) == ["", "", "é", ""]
    assert [entry["token_id"] for entry in logs] == [small.size]
