"""Any text, split in any way, is read alike, and every character of it is accounted for."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.worker.text.dialects.dialect import TurnState
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.parsing.cursor import symbols_of
from tests.worker.text.dialects.support import (
    KINDS,
    TOOLS,
    TURN,
    encode,
    job_for,
    read,
    start,
    tokenizer_for,
)
from tests.worker.text.parsing.support import BITS, CALLS, REQUESTS, parse


def outputs(dialect):
    thinking = dialect.thinking
    whole = [dialect.write_calls(calls) for calls in (CALLS, CALLS[:1], CALLS[1:])]
    whole += [thinking.opener, thinking.closer + thinking.gap, '{"name": "f", "arguments": {}}']
    whole += [dialect.answer_header] if dialect.headers else []
    marked = st.sampled_from([*whole * 3, *dialect.markers])
    cut = st.builds(lambda x, at, head: x[:at] if head else x[at:], marked, *_CUTS)
    return st.lists(marked | cut | st.sampled_from(BITS) | st.text(max_size=3), max_size=8)


_CUTS = st.integers(0, 120), st.booleans()


@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("name", DIALECTS)
def test_any_chunking_gives_the_same_result_and_loses_nothing(name, kind):
    dialect, tokenizer = DIALECTS[name], tokenizer_for(name, kind)
    symbols = symbols_of(dialect, tokenizer)

    @settings(max_examples=50)
    @given(
        outputs(dialect).map("".join),
        st.sampled_from(["", "", dialect.thinking.opener]),
        st.sampled_from(REQUESTS),
        st.booleans(),
        st.integers(2, 12),
    )
    def check(output, prompt, request, cut_off, size):
        ids = [id for id in encode(tokenizer, output) if id in symbols.by_id or id < 256]
        spelt = [symbols.by_id.get(id, "").encode("utf-8", "surrogatepass") for id in ids]
        pieces = (symbol or tokenizer.piece(id) for id, symbol in zip(ids, spelt, strict=True))
        text = b"".join(pieces).decode("utf-8", "surrogatepass")
        turn = TurnState.of(dialect, tokenizer, job_for(tokenizer, prompt=prompt, **request))

        whole, seen = parse(symbols, turn, [text], cut_off)
        assert seen == tokenizer.decode(ids)
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        assert parse(symbols, turn, chunks, cut_off) == (whole, seen)
        assert read(name, ids, kind, cut_off=cut_off, prompt=prompt, **request) == whole
        assert cut_off or not whole.open

    check()


@pytest.mark.parametrize("name", DIALECTS)
def test_words_that_pass_the_parser_by_give_the_same_events(name, monkeypatch):
    @settings(max_examples=20)
    @given(
        st.lists(outputs(DIALECTS[name]).map("".join), max_size=3).map("an é, or ".join),
        st.sampled_from(KINDS),
        st.sampled_from([*REQUESTS, {"parses": False}]),
        st.sampled_from([(), ("r x", "null"), (f"or {TURN}",)]),
    )
    def check(output, kind, request, stop):
        tokenizer = tokenizer_for(name, kind)
        ids, quick = encode(tokenizer, output), start(name, kind, stop=stop, **request)
        with monkeypatch.context() as patch:
            patch.setattr(tokenizer, "words", defaultdict(str))
            slow = start(name, kind, stop=stop, **request)
        assert list(map(quick.push, ids)) == list(map(slow.push, ids))
        assert quick.close(True) == slow.close(True)
        assert quick.reasoning_tokens == slow.reasoning_tokens

    check()


@pytest.mark.parametrize("name", [name for name, x in DIALECTS.items() if not x.answer_header])
def test_text_that_only_resembles_markup_is_delivered_whole(name):
    markers = DIALECTS[name].markers
    stumps = [marker[:length] for marker in markers for length in range(1, len(marker))]
    text = "So" + "~".join(stumps) + " \n"
    result = read(name, text, tools=TOOLS)
    assert (result.content, result.reasoning, result.calls) == (text, "", [])


@pytest.mark.parametrize("name", DIALECTS)
def test_arguments_of_a_call_cut_anywhere_are_a_start_of_the_whole(name):
    ids = encode(tokenizer_for(name, "special"), DIALECTS[name].write_calls(CALLS[:1]))
    [(_, arguments)] = read(name, ids, "special").calls
    begun = False
    for length in range(len(ids)):
        result = read(name, ids[:length], "special", cut_off=True)
        assert result.calls or not begun
        for _, part in result.calls:
            begun = True
            assert result.content == ""
            assert arguments.startswith(part.rstrip("\ufffd"))
            assert result.open == (part != arguments)
    assert begun
