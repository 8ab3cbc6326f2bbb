"""Kimi's tokenizer from its published files, against tiktoken."""

import base64
import json
import random
from codecs import BOM_UTF8

import pytest
import tiktoken

from tailrace.protocol.errors import SetupError
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s"
CASED += r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = rf"[\p{{Han}}]+|{CASED % ('*', '+')}|{CASED % ('+', '*')}|"
PATTERN += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BITS = [*"aBǅʰ中々、あé\u0301ß1٣ \n\r\t\x85\xa0/🦩", "'S", "'ll"]
# Each pair of bytes is a token, so wherever the pattern cuts a text, the ids show it.
BYTES = sorted(set("".join(BITS).encode()))
TOKENS = [*(bytes([x]) for x in range(256)), *(bytes([x, y]) for x in BYTES for y in BYTES)]
TOKENS += [b"111", "中".encode(), "中中".encode(), b" aB"]
# As published, the ids have gaps, and the markers of calls and reasoning are not special.
FIRST = len(TOKENS)
NAMED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|im_middle|>": 17, "<think>": 22, "[PAD]": 255}


def write(folder, tokens=TOKENS):
    lines = [b"%s %d\n" % (base64.b64encode(x), rank) for rank, x in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('It was run')")
    settings = {
        "added_tokens_decoder": {
            FIRST + id: {"content": x, "special": x != "<think>"} for x, id in NAMED.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return Tokenizer.load(write(tmp_path_factory.mktemp("kimi")))


def test_ids_are_those_of_tiktoken(kimi):
    ranks = {token: rank for rank, token in enumerate(TOKENS)}
    named = {token: FIRST + id for token, id in NAMED.items()}
    oracle = tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=named)
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices([*BITS * 3, *NAMED], k=rng.randrange(12)))
        ids = kimi.encode(text, add_special_tokens=True)
        assert ids == oracle.encode(text, allowed_special="all"), text
        assert kimi.decode(ids) == text


def test_reserved_ids_are_special_and_the_marker_of_reasoning_is_not(kimi):
    assert kimi.special_ids == set(range(FIRST, FIRST + 256)) - {FIRST + NAMED["<think>"]}
    assert (kimi.eos_id, kimi.size) == (FIRST + 1, FIRST + 256)


def test_files_that_were_saved_on_windows_give_the_same_tokenizer(kimi, tmp_path):
    for path in write(tmp_path).iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.load(tmp_path).fingerprint == kimi.fingerprint


def test_vocabulary_that_is_cut_short_or_missing_is_refused(tmp_path):
    with pytest.raises(SetupError, match=rf"tiktoken\.model .*has 300 tokens.*begin at {FIRST}"):
        Tokenizer.load(write(tmp_path, TOKENS[:300]))
    (tmp_path / "tiktoken.model").unlink()
    with pytest.raises(SetupError, match=r"tiktoken\.model"):
        Tokenizer.load(tmp_path)
