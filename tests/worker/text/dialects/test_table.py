"""The table against the chat templates that models ship."""

import functools
import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Chat, Message, Tool, ToolCall
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.templates.template import ChatTemplate
from tests.worker.text.dialects.support import KINDS, TOOLS, read, tokenizer_for
from tests.worker.text.templates.support import NAMES, real, source

WITH_CALLS = {
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_(instruct|thinking)_2507.*)?",
    "qwen-xml": r"qwen3_(\d|coder).*|nemotron.*",
    "harmony": r"gptoss",
    "deepseek-v3": r"deepseekv3(_v[234])?|deepseek_r1.*",
    "deepseek-v3.1": r"deepseekv3_v[56]",
    "deepseek-v4.1": r"deepseekv4_1.*",
    "glm": r"glm4_7|glm5.*|laguna_v[34]",
    "glm-4.5": r"glm4moe|laguna(_v2)?",
    "llama3": r"llama3_[12]",
    "mistral": r"mistral_(large|medium).*",
    "gemma4": r"gemma4.*|diffusion_gemma",
    "lfm2": r"lfm2_(v2|2_5.*)",
    "olmo3": r"olmo3_instruct.*",
    "muse": r"muse.*",
    "inkling": r"inkling",
}
WITHOUT_CALLS = {
    "hermes": r"cohere2?|gemma3?|idefics.|llama3(_1_v2)?|llava_next|mistral(_v.)?|phi.*"
    r"|qwen2(_base|_5_vl)?|smolvlm.*",
    "smollm2": r"smollm2",
    "lfm2": r"lfm2(_v3)?",
    "olmo3": r"olmo3_think.*",
}
UNESCAPED = r"lfm2_2_5(_v2|_vl_v2)?"  # These put a string between quotes as it is.
TEMPLATES = {
    template: name
    for template in NAMES
    for name, pattern in WITH_CALLS.items()
    if "training" not in template and re.fullmatch(pattern, template)
}
ARGUMENTS = {
    "code": "\n    if a < b:\n\t\tprint(\"é\\n\", '😀')  \n\n",
    "zip": "10115",
    "word": "true",
    "empty": "",
    "json": '{"a": 1}',
    "count": 3,
    "ratio": -0.5,
    "flag": False,
    "items": ["1", 2, {"deep": ["日本", None, True]}],
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
SCHEMA = {
    "type": "object",
    "properties": {k: {"type": TYPES[type(x)], "description": k} for k, x in ARGUMENTS.items()},
}
TOOL = {"name": "edit_file", "description": "Edits.", "parameters": SCHEMA}
STOPS = r"<\|im_end\|>|<\|eot_id\|>|<｜end▁of▁sentence｜>|<\|tool_response>|<turn\|>|</s>"
STOPS += "|\n?</assistant>|<\\|eot\\|>|<\\|content_model_end_sampling"


def detect(text, tokenizer):
    return ChatTemplate(text, tokenizer).dialect


@functools.cache
def rendered_call(template):
    """The assistant's turn, from the call's opener to the token that stops the model."""
    syntax = DIALECTS[TEMPLATES[template]].calls
    as_text = re.match("deepseek(v3|_r1)", template) and "tojson" not in source(template)
    arguments = json.dumps(ARGUMENTS) if as_text else ARGUMENTS
    function = {"name": "edit_file", "arguments": arguments}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    content = None if re.match("deepseekv3_v3|deepseek_r1", template) else ""
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
    ]
    [text], _ = render_jinja_template(
        [messages],
        tools=[{"type": "function", "function": TOOL}],
        chat_template=source(template),
        bos_token="<s>",
        eos_token="</s>",
    )
    turn = text.partition("QUESTION")[2]
    openers = {"llama3": "{", "harmony": " to=", "muse": " to=", "inkling": "edit_file"}
    opener = openers.get(TEMPLATES[template], syntax.opener)
    return re.split(STOPS, turn[turn.index(opener) :])[0]


def test_every_family_has_a_template():
    assert set(TEMPLATES.values()) == set(WITH_CALLS)


@pytest.mark.parametrize("template", NAMES)
def test_every_real_template_gets_its_own_dialect(template, small):
    rows = [*WITH_CALLS.items(), *WITHOUT_CALLS.items()]
    original = template.removesuffix("_training")
    expected = [name for name, pattern in rows if re.fullmatch(pattern, original)]
    assert [real(template, small).dialect.name] == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_that_the_template_renders_is_read_back(template):
    name, expected = TEMPLATES[template], dict(ARGUMENTS)
    if re.fullmatch(UNESCAPED, template):
        expected["code"] = expected["code"].replace("\\n", "\n")
    for kind in KINDS:
        tools = (Tool("edit_file", parameters=SCHEMA),)
        result = read(name, rendered_call(template), kind, tools=tools)
        assert result.decoded == [("edit_file", expected)]
        assert (result.content, result.malformed) == ("", 0)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (None, "hermes"),
        ("<zyphra_tool_call>\n<function=f>\n<parameter=k>", "zaya"),
        ("<｜DSML｜tool_calls>", "deepseek-v4"),
        ("[TOOL_CALLS]{{ name }}[CALL_ID]{{ id }}[ARGS]", "mistral-call-id"),
        ("[TOOL_CALLS][{{ call | tojson }}]", "mistral-list"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_other_templates_are_detected(text, name):
    assert detect(text, tokenizer_for("hermes")).name == name


def calling(markup):
    """A template that writes a call so, with F for its name and A for its arguments."""
    call = markup.replace("F", "{{ c.function.name }}")
    call = call.replace("A", "{{ c.function.arguments | tojson }}")
    return (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("markup", "name"),
    [
        ('<tool{{ "_call" }}>{"name": "F", "arguments": A}</tool_call>', "hermes"),
        ('<tool{{ "_call" }}>[{"name": "F", "arguments": A}]</tool_call>', "smollm2"),
        ('{# <|channel|> #}<tool_call>{"name": "F", "arguments": A}</tool_call>', "hermes"),
        ('{"name": "F", "parameters": A}', "llama3"),
        ("<tool_call>F\n```json\nA\n```</tool_call>", "unknown"),
        ('<tool_call>{"tool": "F", "input": A}</tool_call>', "unknown"),
        ('<function_calls><invoke name="F">A</invoke></function_calls>', "unknown"),
        ("action: F, with A", "unknown"),
    ],
)
def test_the_call_that_a_template_renders_decides_over_its_markers(markup, name):
    assert detect(calling(markup), tokenizer_for("hermes")).name == name


@pytest.mark.parametrize("name", ["hermes", "lfm2"])
def test_the_vocabulary_decides_for_a_template_that_lists_tools_and_drops_calls(name):
    assert detect(calling(""), tokenizer_for(name, "added")).name == name
    assert detect(calling(""), tokenizer_for(name, "text")).name == "unknown"


def test_hermes_is_taught_where_a_template_prints_calls_but_lists_no_tools(small):
    printing = calling("action: F, with A").replace("{{ tools | tojson }}", "")
    call = ToolCall("call_1", "f.g", '{"a": 1}')
    turns = (
        Message("user", "Hi"),
        Message("assistant", "", calls=(call,)),
        Message("tool", "4", call_id=call.id),
    )
    prompt = ChatTemplate(printing, small).render(Chat(turns, tools=TOOLS))
    assert DIALECTS["hermes"].write_calls([call]) in prompt
    assert "action:" not in prompt


def test_an_unknown_syntax_refuses_tools_alone_unless_a_dialect_is_named(small):
    text, messages = calling("action: F, with A"), (Message("user", "Hi"),)
    template, named = ChatTemplate(text, small), ChatTemplate(text, small, dialect="hermes")
    assert "Hi" in template.render(Chat(messages))
    with pytest.raises(RequestError, match="--dialect") as refusal:
        template.encode(Chat(messages, tools=TOOLS))
    assert refusal.value.event.param == "tools"
    assert "f.g" in named.render(Chat(messages, tools=TOOLS))
    assert template.fingerprint == named.fingerprint  # So it continues what Hermes began.


def test_a_model_may_reason_if_its_template_or_vocabulary_has_the_marker():
    assert not detect(source("qwen2_5"), tokenizer_for("hermes")).reasons
    assert detect(source("qwen2_5"), tokenizer_for("hermes", "added")).reasons
    assert detect(source("qwen3"), tokenizer_for("hermes")).reasons


def test_harmony_stops_on_call_and_return_but_not_on_end():
    tokenizer = tokenizer_for("harmony", "special")
    ids = {token: id for id, token in tokenizer.added_tokens.items()}
    stops = DIALECTS["harmony"].stop_ids(tokenizer, [ids["<|end|>"], tokenizer.eos_id])
    assert stops == {ids["<|call|>"], ids["<|return|>"], tokenizer.eos_id}


def test_markers_include_those_of_reasoning_and_results():
    expected = {"<tool_call>", "</tool_call>", "<think>", "</think>"}
    assert set(DIALECTS["hermes"].markers) == expected | {"<tool_response>", "</tool_response>"}
    assert DIALECTS["hermes"].write_result("4") == "<tool_response>\n4\n</tool_response>"
