import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.worker.text.parsing.reader import StopMatcher
from tailrace.worker.text.tokenizer.tokenizer import TextSpan

stop_strings = st.lists(st.text("ab🦩", min_size=1, max_size=5), max_size=4)
chunks = st.lists(st.text("ab🦩", max_size=5), max_size=8)


class Matcher(StopMatcher):
    """Takes and gives plain text."""

    offset = 0

    def push(self, text, may_stop=True, hidden=False):
        spans = super().push(TextSpan(self.offset, text, hidden), may_stop)
        self.offset += len(text)
        return "".join(span.text for span in spans)

    def flush(self):
        return "".join(span.text for span in super().flush())


def search(text, strings, include, unarmed):
    for end in range(unarmed + 1, len(text) + 1):
        if found := [string for string in strings if text[:end].endswith(string)]:
            longest = max(found, key=len)
            return text[: end if include else end - len(longest)], longest
    return text, None


@settings(max_examples=400)
@given(stop_strings, chunks, chunks, st.booleans())
def test_any_chunking_equals_a_search_of_the_whole_text(strings, unarmed, may_stop, include):
    matcher = Matcher(strings, include=include)
    released = [matcher.push(chunk, may_stop=False) for chunk in unarmed]
    released += [*map(matcher.push, may_stop), matcher.flush()]
    expected = search("".join(unarmed + may_stop), strings, include, len("".join(unarmed)))
    assert ("".join(released), matcher.matched) == expected


@given(stop_strings, chunks)
def test_only_what_may_become_a_stop_string_is_held_back(strings, pieces):
    matcher = Matcher(strings, include=False)
    for piece in pieces:
        matcher.push(piece)
    held = matcher.flush()
    assert not held or any(string.startswith(held) for string in strings)


def test_a_false_start_is_released_as_soon_as_it_fails():
    matcher = Matcher(["END", ""], include=False)
    assert [matcher.push(text) for text in ("a E", "N", "EN", "D b", "c")] == [
        "a ",
        "",
        "EN",
        "",
        "",
    ]
    assert matcher.matched == "END"


def test_long_strings_that_nearly_match_hold_back_no_more_than_their_length():
    matcher = Matcher([f"{'a' * 998}{n:02}" for n in range(64)], include=False)
    assert "".join(matcher.push("aaaa") for _ in range(1000)) == "a" * (4000 - 998)
    assert matcher.push("63") == ""
    assert matcher.matched.endswith("a63")


@settings(max_examples=400)
@given(
    st.lists(st.lists(st.sampled_from(["a", "b", "<a>"]), min_size=1, max_size=3).map("".join)),
    st.lists(st.sampled_from(["a", "b", "ab", "<a>"]), max_size=8),
    st.booleans(),
)
def test_hidden_token_counts_only_for_the_strings_that_spell_it(strings, pieces, include):
    matcher = Matcher(strings, include=include, specials=["<a>"])
    released = "".join(matcher.push(x, hidden=x == "<a>") for x in pieces) + matcher.flush()

    text = "".join(pieces).replace("<a>", "#")
    patterns = {x: x.replace("<a>", "#") if "<a>" in x else "#*".join(x) for x in strings}
    matches = [
        (end, match.start(), string)
        for end in range(len(text) + 1)
        for string, pattern in patterns.items()
        if (match := re.search(pattern + "$", text[:end]))
    ]
    _, start, string = min(matches, default=(0, len(text), None))
    assert matcher.matched == string
    assert released == text[:start].replace("#", "") + (string or "") * include
