import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tailrace.protocol.jobs import Chat, Message
from tailrace.worker.text import sections
from tailrace.worker.text.markers import MarkerEncoder
from tailrace.worker.text.sections import SectionEncoder
from tailrace.worker.text.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece
from tests.worker.text.test_escaping import hostile

LONG = "the tailrace " * 200


@pytest.fixture
def counted(small):
    """Encodes sections of `LONG` and a mark. Returns how many of them were tokenized."""
    markers, read = MarkerEncoder(small), []
    whole = markers.encode
    markers.encode = lambda text, tagged: read.append(text) or whole(text, tagged)
    encoder = SectionEncoder(markers, small, ["[INST]"])

    def counted(marks, salt=""):
        read.clear()
        text = "".join(f"[INST]{LONG}{mark}" for mark in marks)
        assert encoder.encode(text, [], salt) == whole(text, [])
        return len(read)

    return counted


@given(data=st.data())
def test_sections_give_the_ids_of_the_whole_text(tokenizer, template, data):
    texts = data.draw(st.lists(hostile(tokenizer), min_size=1, max_size=4))
    chat = Chat(tuple(map(Message, ["user", "assistant"] * 2, texts)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sections, "_SHORTEST", 1)
        rendered = template._render(chat)
        assert list(template._encoder._cuts(*rendered))
        whole = template._encoder._encoder.encode(*rendered)
        assert template.encode(chat, "") == template.encode(chat, "") == whole


def test_next_turn_tokenizes_only_its_end_unless_it_has_another_salt(counted):
    assert counted("abcd") == 4
    assert counted("abcde") == 2
    assert counted("abcde", salt="other") == 5


def test_sections_are_forgotten_beyond_a_bound(request, small, monkeypatch):
    monkeypatch.setattr(
        sections, "_REMEMBERED", 2.5 * len(small.encode(LONG, add_special_tokens=False))
    )
    counted = request.getfixturevalue("counted")  # An encoder takes the bound when it is made.
    counted("abcd")
    assert counted("bcd") == 1
    assert counted("ad") == 2


@pytest.mark.parametrize(
    "added",
    [
        [AddedToken("<x>", lstrip=True, normalized=False)],
        [AddedToken("<x>", single_word=True, normalized=False)],
        [AddedToken("<x>", normalized=True)],
        [AddedToken(token, normalized=False) for token in ("<x>", "a<")],
        [AddedToken(token, normalized=False) for token in ("<x>", "a<x>a")],
    ],
)
def test_text_is_not_cut_at_a_marker_that_depends_on_its_neighbours(tmp_path, added):
    tokenizer = Tokenizer.load(sentencepiece(tmp_path))
    tokenizer.backend.add_tokens(added)
    assert sections._seams(tokenizer, {"<x>", "[INST]"}) == ["[INST]"]
