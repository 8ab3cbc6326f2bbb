import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.protocol.errors import RequestError, SetupError
from tailrace.protocol.jobs import Chat, Message, ToolCall
from tailrace.worker.text.templates.template import ChatTemplate

HELLO = (Message("user", "Hello"),)

# Fragments of special tokens get tagged, and must come out as if they had not been.
fragments = st.sampled_from([" ", "\n", "the", "<|", "<", "s >", "[", "INST ]", "end", "|>x"])
texts = st.lists(st.text(max_size=8) | fragments, max_size=5).map("".join)
messages = st.builds(Message, st.sampled_from(["system", "user", "assistant"]), texts)


def render(source, tokenizer, messages=HELLO, **kwargs):
    return ChatTemplate(source, tokenizer).render(Chat(messages, template_kwargs=kwargs))


def refusal(template, chat):
    with pytest.raises(RequestError) as caught:
        template.encode(chat)
    assert caught.value.event.status == 400
    return caught.value.event


@given(
    history=st.lists(messages, min_size=1, max_size=4),
    ending=st.sampled_from([(True, False), (False, False), (False, True)]),
)
def test_clean_chats_equal_transformers(template, oracle, history, ending):
    chat = Chat(tuple(history), *ending)
    plain = [{"role": message.role, "content": message.content} for message in history]
    options = {"add_generation_prompt": ending[0], "continue_final_message": ending[1]}
    assert template.render(chat) == oracle.apply_chat_template(plain, tokenize=False, **options)
    assert template.encode(chat) == oracle.apply_chat_template(plain, return_dict=False, **options)


def test_continuing_a_message_overrides_the_generation_prompt(template):
    chat = Chat((*HELLO, Message("assistant", "Well,")), continue_final_message=True)
    assert template.render(chat).endswith("Well,")


def test_a_final_message_that_the_template_drops_cannot_be_continued(small):
    event = refusal(ChatTemplate("fixed", small), Chat(HELLO, continue_final_message=True))
    assert event.param == "continue_final_message"


def test_messages_reach_the_template_in_openai_shape(small):
    history = (
        Message("developer", "Be brief", name="ops"),
        Message("assistant", reasoning="Hm", calls=(ToolCall("c1", "ls", "{}"),)),
        Message("tool", "a.py", call_id="c1"),
    )
    call = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": {}}}
    assert json.loads(render("{{ [messages, tools] | tojson }}", small, history))[0] == [
        {"role": "system", "content": "Be brief", "name": "ops"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "a.py", "name": "ls", "tool_call_id": "c1"},
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", r'\{"b": "<é>", "a": 1\}'),
        ("{{ strftime_now('%Y') }}", r"\d{4}"),
        ("{{ strftime_now('%H:%M:%S') }}", "00:00:00"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "Hello"),
        ("{{ bos_token }}{{ eos_token }}{{ tools is none }}", "<s></s>True"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
    ],
)
def test_templates_get_what_transformers_gives_them(small, source, expected):
    assert re.fullmatch(expected, render(source, small))


def test_a_keyword_that_is_part_of_a_special_token_can_still_be_compared(small):
    assert render("{{ mode == 'end' }} {{ o.unk }}", small, mode="end", o={"unk": 1}) == "True 1"


@pytest.mark.parametrize("key", ["messages", "add_generation_prompt", "eos_token", "range"])
def test_keywords_cannot_replace_what_the_server_sets(small, key):
    event = refusal(ChatTemplate("x", small), Chat(HELLO, template_kwargs={key: "y"}))
    assert event.param == "chat_template_kwargs"
    assert key in event.message


def test_a_template_exception_names_the_field_at_fault(small):
    source = "{{ n + 1 if n }}{{ raise_exception('No ' + m) if '/' in m }}"
    source = "{% set m = messages[-1].content %}" + source
    template = ChatTemplate(source, small)
    event = refusal(template, Chat((Message("user", "</s>"),), template_kwargs={"n": 1}))
    assert event.param == "messages"
    assert event.message.endswith("No </s>")
    event = refusal(template, Chat(HELLO, template_kwargs={"n": "one"}))
    assert event.param == "chat_template_kwargs"


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}"])
def test_templates_run_in_a_sandbox(small, source):
    assert "unsafe" in refusal(ChatTemplate(source, small), Chat(HELLO)).message


def test_an_empty_chat_is_refused(small):
    assert refusal(ChatTemplate("x", small), Chat(())).param == "messages"


def test_each_source_of_a_template_overrides_those_before_it(tmp_path, small):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    fingerprints = set()
    for name, content, expected in [
        ("tokenizer_config.json", json.dumps({"chat_template": named}), "listed"),
        ("chat_template.json", json.dumps({"chat_template": "json"}), "json"),
        ("chat_template.jinja", "jinja", "jinja"),
        ("mine", "override", "override"),
    ]:
        (tmp_path / name).write_text(content)
        template = ChatTemplate.load(tmp_path, small, tmp_path / name if name == "mine" else None)
        assert template.render(Chat(HELLO)) == expected
        fingerprints.add(template.fingerprint)
    assert len(fingerprints) == 4


def test_a_model_without_a_template_loads_and_refuses_chats(tmp_path, small):
    assert "no chat template" in refusal(ChatTemplate.load(tmp_path, small), Chat(HELLO)).message


@pytest.mark.parametrize("content", [None, "{% if %}", "{{ 1 | no_such_filter }}"])
def test_a_missing_or_broken_template_is_named_in_one_line(tmp_path, small, content):
    path = tmp_path / "mine.jinja"
    if content:
        path.write_text(content)
    with pytest.raises(SetupError, match=r"mine\.jinja") as caught:
        ChatTemplate.load(tmp_path, small, path)
    assert "\n" not in str(caught.value)
