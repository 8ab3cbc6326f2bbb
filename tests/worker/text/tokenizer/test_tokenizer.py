import json
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.worker.text.tokenizer.tokenizer import Detokenizer, Tokenizer
from tests.support.tokenizers import sentencepiece

texts = st.lists(st.text() | st.sampled_from([" the", "<s>", "<|im_end|>", "<tool_call>"])).map(
    "".join
)


@given(text=texts, add=st.booleans(), skip=st.booleans())
def test_encoding_and_decoding_equal_transformers(tokenizer, oracle, text, add, skip):
    ids = tokenizer.encode(text, add_special_tokens=add)
    assert ids == oracle.encode(text, add_special_tokens=add)
    expected = oracle.decode(ids, skip_special_tokens=skip)
    kept = [id for id in ids if not (skip and id in tokenizer.special_ids)]
    assert tokenizer.decode(kept) == expected


def test_facts_equal_transformers(tokenizer, oracle):
    assert tokenizer.size == len(oracle)
    assert tokenizer.eos_id == oracle.eos_token_id
    assert tokenizer.special_ids >= set(oracle.all_special_ids)


@pytest.mark.parametrize(
    ("asked", "is_framed", "opening"), [(True, False, (1,)), (True, True, (1,)), (False, False, ())]
)
def test_text_gets_one_bos_if_the_configuration_asks(tmp_path, asked, is_framed, opening):
    path = sentencepiece(tmp_path, add_bos_token=asked) / "tokenizer.json"
    if not is_framed:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    tokenizer = Tokenizer.load(tmp_path)
    bare = tokenizer.encode("the", add_special_tokens=False)
    assert 1 not in bare
    assert tokenizer.opening == opening
    assert tokenizer.encode("the", add_special_tokens=True) == [*opening, *bare]
    if not is_framed:  # A client that applies the template itself has already put it there.
        assert tokenizer.encode("<s>the", add_special_tokens=True).count(1) == 1


def test_pieces_hold_the_parts_of_a_character(tokenizer):
    pieces = [tokenizer.piece(id) for id in tokenizer.encode("🦩", add_special_tokens=False)]
    assert len(pieces) > 1
    assert b"".join(pieces).lstrip() == "🦩".encode()


@pytest.mark.parametrize(
    "unit",
    ["some words ", " ", "\n", "=", "1", "🦩", "e\u0301", "</s>", "<|end|>" + " " * 40_000],
    ids=lambda unit: ascii(unit[:8]),
)
def test_estimate_finds_a_text_too_long_only_if_it_is(tokenizer, unit):
    text = unit * (2**17 // len(unit))
    count = len(tokenizer.encode(text, add_special_tokens=False))
    assert tokenizer.estimate_past(text, count) is None
    if count > 1000:
        assert tokenizer.estimate_past(text, count // 2) == pytest.approx(count, rel=0.1)


def test_an_id_outside_the_vocabulary_has_no_piece(tokenizer):
    assert tokenizer.size - 1 in tokenizer
    for id in (-1, tokenizer.size, 2**70):
        assert id not in tokenizer
        assert tokenizer.piece(id) == b""


def test_a_lone_surrogate_is_read_as_the_replacement_character(small):
    assert small.decode(small.encode("a\ud800b", add_special_tokens=False)) == "a\ufffdb"


def test_saved_truncation_and_padding_are_switched_off(tmp_path, small):
    path = str(sentencepiece(tmp_path) / "tokenizer.json")
    saved = tokenizers.Tokenizer.from_file(path)
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    saved.save(path)
    loaded = Tokenizer.load(tmp_path)
    for text in ("a", "a much longer text"):
        assert loaded.encode(text, add_special_tokens=True) == small.encode(
            text, add_special_tokens=True
        )


def test_tokens_that_only_the_configuration_lists_are_added(tmp_path, small):
    listed = {str(small.size): {"content": "<|new|>", "special": True}}
    loaded = Tokenizer.load(sentencepiece(tmp_path, added_tokens_decoder=listed))
    assert loaded.encode("<|new|>", add_special_tokens=False) == [small.size]
    assert small.size in loaded.special_ids


def test_special_tokens_map_names_the_end_token(tmp_path):
    names = {"eos_token": {"content": "<tool_call>"}}
    (sentencepiece(tmp_path) / "special_tokens_map.json").write_text(json.dumps(names))
    loaded = Tokenizer.load(tmp_path)
    assert loaded.piece(loaded.eos_id) == b"<tool_call>"
    assert loaded.eos_id in loaded.special_ids


def test_fingerprint_follows_the_content_and_not_the_folder(tmp_path, small):
    def fingerprint(*args, **config):
        return Tokenizer.load(sentencepiece(tmp_path, *args, **config)).fingerprint

    assert fingerprint() == small.fingerprint
    assert fingerprint("prepend") != small.fingerprint
    assert fingerprint(eos_token="<|end|>") != small.fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"model": '),
        ("tokenizer_config.json", b"\xff"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"eos_token": {}}'),
        ("special_tokens_map.json", b"{"),
    ],
)
def test_a_missing_or_broken_file_is_named_in_one_line(tmp_path, name, content):
    path = sentencepiece(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SetupError, match=name) as caught:
        Tokenizer.load(tmp_path)
    assert "\n" not in str(caught.value)


def test_an_unsupported_decoder_is_refused_by_name(tmp_path):
    path = sentencepiece(tmp_path) / "tokenizer.json"
    decoder = {"type": "BPEDecoder", "suffix": "</w>"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"decoder": decoder}))
    with pytest.raises(SetupError, match="BPEDecoder"):
        Tokenizer.load(tmp_path)


def test_the_text_layer_imports_neither_torch_nor_transformers():
    code = "import sys, tailrace.worker.text.templates.template; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers"} & set(modules)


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
