import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from tailrace.worker.text.grammar import matcher as grammar
from tailrace.worker.text.grammar.matcher import GrammarCompiler, GrammarError
from tailrace.worker.text.grammar.schemas import json_rule
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import LAYOUTS, sentencepiece
from tests.worker.engine.support import draw, sequence

PADDING = 37
STOPS = {0, 2}
SCHEMA = {
    "type": "object",
    "properties": {
        "temperature": {"type": "integer", "minimum": 0, "maximum": 99},
        "город": {"type": "string", "maxLength": 6},
        "sky": {"enum": ["overcast", "overhead", "clear"]},
    },
    "required": ["temperature", "город", "sky"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.size + PADDING, STOPS)


def allowed(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def test_masks_computed_together_equal_those_computed_alone(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(grammar, "_FEWEST_SHARED", 2)
    source, chance = f"start: {json_rule(SCHEMA, 'schema', None)}", random.Random(0)
    pairs = [(grammars.matcher(source), grammars.matcher(source)) for _ in range(4)]
    for pooled, _ in pairs:
        pooled.pool = grammars.pool
    while pairs:
        assert all(pooled.forced_run() == alone.forced_run() for pooled, alone in pairs)
        assert all(pooled.mask() == alone.mask() for pooled, alone in pairs)
        pairs = [pair for pair in pairs if STOPS.isdisjoint(allowed(pair[1]))]
        for pooled, alone in pairs:
            token = chance.choice(allowed(alone))
            pooled.consume([token])
            alone.consume([token])


def matches(matcher, tokenizer, text):
    try:
        matcher.consume(tokenizer.encode(text, add_special_tokens=False))
    except GrammarError:
        return False
    return set(allowed(matcher)) >= STOPS


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_k": 3}, {"temperature": 1, "min_p": 0.5}],
    ids=str,
)
def test_draw_equals_that_under_the_full_mask(grammars, tokenizer, sampling):
    generator = torch.Generator().manual_seed(0)
    matcher = grammars.matcher(f"start: {json_rule(SCHEMA)}")
    guided = sequence([1], sampling=sampling, guide=matcher)
    plain = sequence([1], sampling=sampling)
    while guided.tokens[-1] not in STOPS:
        logits = torch.randn(1, tokenizer.size + PADDING, generator=generator)
        # Tempt the draw with every spelling that the shortcut's check would take.
        for token in range(400):
            logits[0, token] += 3 * matcher.allows(token)
        ((token, _),) = draw(logits.clone(), [guided])
        masked = torch.full_like(logits, -torch.inf)
        kept = torch.tensor(allowed(matcher))
        masked[0, kept] = logits[0, kept]
        assert draw(masked, [plain]) == [(token, None)]
        matcher.consume([token])
        guided.tokens.append(token)
        plain.tokens.append(token)


def test_no_mask_is_computed_for_a_token_that_is_allowed(grammars, tokenizer):
    matcher = grammars.matcher("start: /[a-z]+/")
    matcher.mask = None
    (word,) = tokenizer.encode("the", add_special_tokens=False)
    logits = torch.zeros(1, tokenizer.size + PADDING)
    logits[0, word] = 1
    assert draw(logits, [sequence([1], guide=matcher)]) == [(word, None)]


def test_ban_yields_only_to_a_grammar_that_leaves_nothing_else(grammars, tokenizer):
    (a,) = tokenizer.encode("a", add_special_tokens=False)
    matchers = [grammars.matcher(source) for source in ("start: /a{1,2}/", 'start: "a"')]
    for matcher in matchers:
        matcher.consume([a])
    logits = torch.zeros(2, tokenizer.size + PADDING)
    logits[:, 2] = 9
    drawn = draw(logits, [sequence([1], banned=STOPS, guide=m) for m in matchers])
    assert drawn[0][0] == a
    assert drawn[1][0] in STOPS


def test_padding_and_special_tokens_are_never_text(grammars, tokenizer):
    matcher = grammars.matcher("start: /(?s:.)+/")
    assert max(allowed(matcher)) < tokenizer.size
    assert tokenizer.special_ids.isdisjoint(allowed(matcher))
    assert not matcher.allows(tokenizer.size)


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ('{"a": "é 中 😀 \\u00e9 \\ud83d\\ude00"}', True),
        ('{\n  "a": [\n    1\n  ]\n}', True),
        ('{"a":  1}', False),
        ('{\n\n"a": 1}', False),
        ("{\n" + " " * 40 + "}", False),
    ],
)
def test_json_takes_all_of_unicode_and_little_white_space(grammars, tokenizer, text, is_valid):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}
    assert matches(grammars.matcher(f"start: {json_rule(schema)}"), tokenizer, text) == is_valid


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("text", ["the ﬁn", " in the é", "a</s><tool_call>"])
def test_forced_text_is_spelt_exactly_by_a_sentencepiece_vocabulary(tmp_path, layout, text):
    tokenizer = Tokenizer.load(sentencepiece(tmp_path, layout, nfkc=layout == "metaspace"))
    matcher = GrammarCompiler(tokenizer, tokenizer.size, {2}).matcher(f'start: "{text}"')
    tokens, choose = [], random.Random(0).choice
    while (token := next(iter(matcher.forced_run()), None) or choose(allowed(matcher))) != 2:
        matcher.consume([token])
        tokens.append(token)
    assert b"".join(map(tokenizer.piece, tokens)).decode() == text
    assert tokenizer.added_tokens.keys().isdisjoint(tokens)


def test_cache_keeps_only_the_latest_grammars(grammars, monkeypatch):
    compiled, compile = [], grammars._compile
    monkeypatch.setattr(grammar, "_CACHED_GRAMMARS", 2)
    monkeypatch.setattr(grammars, "_compile", lambda x: compiled.append(x[8]) or compile(x))
    for letter in "xyxzxy":
        grammars.matcher(f'start: "{letter}"')
    assert "".join(compiled) == "xyzy"


def test_model_without_an_end_token_cannot_be_constrained(tokenizer):
    with pytest.raises(GrammarError, match="no end token"):
        GrammarCompiler(tokenizer, tokenizer.size, ()).matcher('start: "a"')


def test_llguidance_is_not_loaded_until_a_grammar_is():
    modules = "tailrace.worker.jobs.prepare, tailrace.worker.jobs.choice"
    check = f"import sys, {modules}; assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
