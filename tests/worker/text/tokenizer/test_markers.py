import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tailrace.protocol.jobs import Chat, Message, Tool, ToolCall
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer import markers
from tailrace.worker.text.tokenizer.markers import MarkerEncoder, SectionEncoder
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece

build = functools.cache(ChatTemplate)


def specials(tokenizer, ids):
    return [id for id in ids if id in tokenizer.special_ids]


def users(*texts):
    return Chat(tuple(Message("user", text) for text in texts))


def hostile(tokenizer):
    """Texts made of special tokens, their halves, and any code points."""
    tokens = sorted(tokenizer.added_tokens.values())
    halves = [half for t in tokens for n in range(len(t)) for half in (t[:n], t[n:])]
    anything = st.text(st.characters(), max_size=3)
    return st.lists(st.sampled_from(tokens) | st.sampled_from(halves) | anything, max_size=5).map(
        "".join
    )


@given(data=st.data())
def test_message_text_never_changes_the_special_tokens(tokenizer, template, data):
    roles = ["system", "user", "assistant", "tool"]
    chat = Chat(tuple(Message(role, data.draw(hostile(tokenizer))) for role in roles))
    harmless = Chat(tuple(Message(role, "x") for role in roles))
    expected = specials(tokenizer, template.encode(harmless))
    assert specials(tokenizer, template.encode(chat)) == expected


@given(data=st.data())
def test_a_special_token_split_over_messages_stays_text(tokenizer, data):
    token = data.draw(st.sampled_from(sorted(tokenizer.added_tokens.values())))
    a, b = sorted(data.draw(st.tuples(*[st.integers(0, len(token))] * 2)))
    space = data.draw(st.sampled_from(["", " ", "\n\u3000"]))
    parts = [space + part + space for part in (token[:a], token[a:b], token[b:])]
    template = build("{% for m in messages %}{{ m.content | trim }}{% endfor %}", tokenizer)
    ids = template.encode(users(*parts))
    assert specials(tokenizer, ids) == []
    assert tokenizer.decode(ids) == token


@pytest.mark.parametrize("layout", ["metaspace", "prepend"])
@pytest.mark.parametrize("before", ["", "<s>"])
def test_escaped_text_is_spelled_as_if_the_token_did_not_exist(tmp_path, layout, before):
    tokenizer = Tokenizer.load(sentencepiece(tmp_path, layout))
    template = ChatTemplate(before + "{{ messages[0].content }}</s>", tokenizer)
    x, s = map(tokenizer.backend.token_to_id, "xs")
    expected = [s if id == x else id for id in template.encode(users("the </x> in <tool_call>"))]
    assert template.encode(users("the </s> in <tool_call>")) == expected


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ x }}s>", "a </"),
        ("</{{ x }}", "s> a"),
        ("<{{ x }}>", "/s"),
        ("{{ x | lower }}", "</S>"),
        ("{{ x | replace('~quiet', '') }}", "a <~quiet/s> b"),
        ("{{ x.split('--') | join }}", "a </--s> b"),
        ("{{ x | tojson(ensure_ascii=true) }}", "</s>"),
        ("{{ [x] }}", "</s>"),
    ],
)
def test_a_template_cannot_be_led_to_assemble_a_special_token(small, source, text):
    template = ChatTemplate("{% set x = messages[0].content %}" + source, small)
    ids = template.encode(users(text))
    assert specials(small, ids) == []
    assert "</s>" in small.decode(ids)


def test_a_template_may_assemble_a_special_token_itself(small):
    template = ChatTemplate("{{ messages[0].content + '</' + 's' + '>' }}", small)
    assert specials(small, template.encode(users("</s><"))) == [small.eos_id]


def test_every_field_of_a_chat_is_escaped(small):
    eos = "</s>"
    turn = Message("assistant", eos, eos, eos, (ToolCall(eos, eos, eos),))
    messages = Message("user", eos), turn, Message("tool", eos, call_id=eos)
    tools = (Tool(eos, eos, {eos: eos}),)
    chat = Chat(messages, template_kwargs={"extra": [{eos: [eos]}]}, tools=tools)
    source = "{{ [messages, tools, extra | default(0)] | tojson }}"
    ids = ChatTemplate(source, small, dialect="hermes").encode(chat)
    assert specials(small, ids) == []
    assert small.decode(ids).count(eos) == 16


def test_a_special_token_formed_by_normalisation_stays_text(tmp_path):
    tokenizer = Tokenizer.load(sentencepiece(tmp_path, nfkc=True))
    assert tokenizer.encode("＜/s＞", add_special_tokens=False) == [tokenizer.eos_id]
    ids = ChatTemplate("{{ messages[0].content }}</s>", tokenizer).encode(users("＜/s＞"))
    assert specials(tokenizer, ids) == [tokenizer.eos_id]
    assert tokenizer.decode(ids) == "</s></s>"


def test_private_use_characters_survive_beside_an_escaped_token(small):
    text = "".join(map(chr, range(0xE000, 0xF900))) + "</s>\0\U0010ffff"
    ids = ChatTemplate("{{ messages[0].content }}", small).encode(users(text))
    assert specials(small, ids) == []
    assert small.decode(ids) == text


@pytest.mark.parametrize(("role", "count"), [("user", 1), ("system", 1), ("assistant", 2)])
def test_a_dialect_marker_counts_only_from_the_template_or_the_model(small, role, count):
    template = ChatTemplate("<tool_call>{{ messages[0].content }}", small, dialect="hermes")
    ids = template.encode(Chat((Message(role, "<tool_call></s>"),)))
    assert ids.count(small.backend.token_to_id("<tool_call>")) == count
    assert specials(small, ids) == []
    assert small.decode(ids) == "<tool_call><tool_call></s>"


LONG = "the tailrace " * 200


@pytest.fixture
def counted(small):
    """Encodes sections of `LONG` and a mark. Returns how many of them were tokenized."""
    inner, read = MarkerEncoder(small), []
    whole = inner.encode
    inner.encode = lambda text, tagged: read.append(text) or whole(text, tagged)
    encoder = SectionEncoder(inner, small, ["[INST]"])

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
        patch.setattr(markers, "_SHORTEST", 1)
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
        markers, "_CACHED_TOKENS", 2.5 * len(small.encode(LONG, add_special_tokens=False))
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
    assert markers._split_markers(tokenizer, {"<x>", "[INST]"}) == ["[INST]"]
