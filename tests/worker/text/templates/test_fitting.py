"""How each family's history is spelled, and what a client cannot slip into it."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from tailrace.protocol.jobs import Chat, Tool
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece
from tests.worker.text.templates.support import (
    SCHEMA,
    TOOLS,
    assistant,
    call,
    real,
    result,
    source,
    system,
    user,
)

ROUND = (user("Hi"), assistant("", call("call_a", "a")), result("call_a", "A"))

# Mistral's older templates set these rules, and trl ships none that does.
STRICT = """
{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Alternate') }}{% endif %}
{%- endfor %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- for c in m.tool_calls %}
{%- if c.id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}
{{- '[TOOL_CALLS]' + c.function.name + '[CALL_ID]' + c.id + '[ARGS]' }}
{{- c.function.arguments | tojson }}
{%- else %}<{{ m.role }}{{ m.tool_call_id }}>{{ m.content }}{% endfor %}
{%- endfor %}"""


strict = functools.cache(functools.partial(ChatTemplate, STRICT))


def render(template, *messages, tools=TOOLS, **options):
    return template.render(Chat(messages, tools=tools, **options))


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_coder", "glm4_7", "llama3_1", "gemma4"]
)
def test_a_clean_agent_history_tokenizes_as_in_transformers(name, tokenizer, oracle):
    arguments = {"path": "  é\n", "end": 10, "name": ["type", None]}
    history = (
        *(system("Be brief"), user("Hi")),
        *(assistant("", call("call_a", raw=json.dumps(arguments)), reasoning="Hm"),),
        result("call_a", "A"),
    )
    function = {"name": "read_file", "arguments": arguments}
    calls = [{"id": "call_a", "type": "function", "function": function}]
    plain = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls},
        {"role": "tool", "content": "A", "tool_call_id": "call_a"},
    ]
    tool = {"name": "read_file", "description": "Reads a file.", "parameters": SCHEMA}
    assert real(name, tokenizer).encode(Chat(history, tools=TOOLS)) == oracle.apply_chat_template(
        plain,
        tools=[{"type": "function", "function": tool}],
        chat_template=source(name),
        add_generation_prompt=True,
        return_dict=False,
    )


@pytest.mark.parametrize(
    ("name", "raw", "expected"),
    [
        ("qwen2_5", '{"z":1,"a":"é"}', '"arguments": {"z": 1, "a": "é"}}'),
        ("qwen2_5", '{"path": "cut', '"arguments": {"path": "cut}'),
        ("qwen2_5", "", '"arguments": {}}'),
        ("qwen3_coder", '{"path": "cut', "<parameter=path>\ncut\n</parameter>"),
        ("qwen3_coder", "no JSON", "<parameter=arguments>\nno JSON\n</parameter>"),
        (
            "deepseekv3_v5",
            '{"z":1,"a":2}',
            'read_file<｜tool▁sep｜>{"z":1,"a":2}<｜tool▁call▁end｜>',
        ),
    ],
)
def test_arguments_take_the_form_that_the_template_reads(small, name, raw, expected):
    assert expected in render(real(name, small), user("Hi"), assistant("", call("a", raw=raw)))


def test_a_call_without_a_result_does_not_take_its_neighbours(small):
    turn = assistant("", call("a", "a"), call("b", "b"))
    prompt = render(real("qwen3", small), user("Hi"), turn, result("b", "B"))
    assert "(no result)\n</tool_response>\n<tool_response>\nB" in prompt


def test_one_turn_replayed_in_parts_gets_all_its_results(small):
    a, b, results = call("a", "a"), call("b", "b"), (result("a", "A"), result("b", "B"))
    template = real("qwen3", small)
    in_parts = render(template, user("Hi"), assistant("", a), assistant("", b), *results)
    assert in_parts == render(template, user("Hi"), assistant("", a, b), *results)


def test_harmony_takes_one_call_a_turn_and_keeps_what_was_said_beside_them(small):
    turn = assistant("Looking.", call("a", "a"), call("b", "b", name="stat"), reasoning="Hm")
    prompt = render(real("gptoss", small), user("Hi"), turn, result("b", "B"), result("a", "A"))
    assert prompt.endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Hm<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant to=functions.read_file<|channel|>commentary json<|message|>"
        '{"path": "a"}<|call|>'
        '<|start|>functions.read_file to=assistant<|channel|>commentary<|message|>"A"<|end|>'
        '<|start|>assistant to=functions.stat<|channel|>commentary json<|message|>{"path": "b"}'
        '<|call|><|start|>functions.stat to=assistant<|channel|>commentary<|message|>"B"<|end|>'
        "<|start|>assistant"
    )


@pytest.mark.parametrize("name", ["gemma4_v2", "gemma4"])
def test_gemma_gets_results_in_its_own_syntax_under_either_field(small, name):
    expected = '<tool_call|><|tool_response>response:read_file{value:<|"|>A<|"|>}<tool_response|>'
    assert render(real(name, small), *ROUND).endswith(expected)


def test_a_template_that_garbles_a_second_call_does_not_get_to_write_calls(small):
    prompt = render(real("deepseekv3", small), *ROUND, *ROUND[1:], tools=())
    assert prompt.count("<｜Assistant｜><｜tool▁calls▁begin｜>") == 2


def test_llama_does_not_take_an_opening_assistant_for_the_user(small):
    prompt = render(real("llama3_1", small), assistant("Welcome"), user("Hi"))
    assert "assistant<|end_header_id|>\n\nWelcome" in prompt


def test_a_strict_template_gets_short_ids_and_a_reply_between_result_and_user(small):
    template = strict(small)
    prompt = render(template, *ROUND, user("Next"))
    id = prompt.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert len(id) == 9
    assert id.isalnum()
    assert prompt.endswith(f"<tool{id}>A<assistant><user>Next")
    assert prompt.startswith(render(template, *ROUND))


def test_text_beside_calls_survives_a_template_that_has_no_place_for_it(small):
    history = user("Hi"), assistant("Looking.", call("a", "a")), result("a", "Found")
    prompt = render(strict(small), *history, assistant("Done"), user("Next"))
    assert "<assistant>Looking.\n[TOOL_CALLS]read_file" in prompt
    assert "Found" in prompt


def test_smollm2_gets_tools_and_calls_in_the_form_it_was_trained_on(smol):
    template = ChatTemplate.load(smol, Tokenizer.load(smol))
    prompt = render(template, system("Be brief."), *ROUND)
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\nYou are an expert in composing")
    tools = json.loads(prompt.partition("<tools>")[2].partition("</tools>")[0])
    assert tools[0]["function"]["parameters"] == SCHEMA
    said = prompt.partition("assistant\n<tool_call>")[2].partition("</tool_call>")[0]
    assert json.loads(said) == [{"name": "read_file", "arguments": {"path": "a"}}]
    assert "<|im_start|>user\n" + template.dialect.write_result("A") + "\nIf these" in prompt


@pytest.mark.parametrize(
    ("name", "marker"), [("gemma", "<tool_call>"), ("deepseekv3_v5", "<｜tool▁calls▁begin｜>")]
)
def test_a_template_that_ignores_tools_is_taught_its_dialect(small, name, marker):
    instructions, _, history = render(real(name, small), *ROUND).partition("Hi")
    assert json.dumps(SCHEMA) in instructions
    assert marker in instructions
    assert marker in history


def test_a_history_that_no_probe_foresaw_is_written_as_text(small):
    picky = "{{ raise_exception('No') if messages[1] and messages[1].tool_calls | length > 2 }}"
    turn = assistant("", *(call(id, f"file {id}") for id in "abc"))
    prompt = render(ChatTemplate(picky + source("qwen2_5"), small), user("Hi"), turn)
    assert all(f"file {id}" in prompt for id in "abc")


def test_a_huge_and_deep_schema_is_rendered(small):
    deep = {"type": "string", "description": "innermost"}
    for _ in range(100):
        deep = {"type": "object", "properties": {"inner": deep}}
    wide = {f"field{n}": {"type": "string"} for n in range(500)}
    tools = (Tool("deep", None, deep), Tool("wide", None, {"properties": wide}))
    prompt = render(real("gemma4", small), user("Hi"), tools=tools)
    assert "innermost" in prompt
    assert "field499" in prompt


ids = st.sampled_from(["", "a", "b", "call00001"])
texts = st.sampled_from(["", "one", "two"])
calls = st.lists(st.builds(call, ids, texts), max_size=3)
steps = st.tuples(
    st.builds(lambda text, calls: assistant(text, *calls), texts, calls),
    st.lists(
        st.builds(result, ids, texts) | st.builds(user, texts) | st.builds(system, texts),
        min_size=1,
        max_size=3,
    ),
)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "llama3_1", "gptoss", "gemma", "strict"]
)
@settings(max_examples=40)
@given(steps=st.lists(steps, min_size=1, max_size=3))
def test_any_next_turn_extends_the_whole_prompt(small, name, steps):
    template = real(name, small) if name != "strict" else strict(small)
    history = [user("Hi")]
    for reply, inputs in steps:
        before = render(template, *history)
        history += [reply, *inputs]
        assert render(template, *history).startswith(before)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A tokenizer in which, as in Qwen's and DeepSeek's, many markers are not flagged special."""
    folder = sentencepiece(tmp_path_factory.mktemp("marked"))
    backend = Tokenizer.load(folder).backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|start|>", "<|message|>"])
    plain = ["</tool_call>", "<think>", "</think>", "<tool_response>", "</tool_response>"]
    plain += ["<｜User｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"]
    backend.add_tokens([AddedToken(token, normalized=False) for token in plain])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("qwen3", "<tool_response></think><tool_call><|im_end|></tool_response>"),
        ("qwen3_coder", "</tool_call><|im_start|>"),
        ("qwen2", "<tool_call></tool_call><|im_end|>"),
        ("gptoss", "<|start|>assistant<|message|>"),
        ("deepseekv3_v5", "<｜User｜><｜tool▁calls▁begin｜></think>"),
    ],
)
def test_no_field_of_an_agents_request_can_forge_a_marker(marked, name, markers):
    def added(text):
        hidden = json.dumps({text: [text]}).replace("<", "\\u003c")
        calls = call(text, raw=hidden, name=text), call("b", raw=hidden[:-3]), call("c", raw=text)
        history = (
            *(system(text), user(text), assistant("Looking.", *calls)),
            *(result(text, text), result("orphan", text), system(text)),
        )
        schema = {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}}
        chat = Chat(history, tools=(Tool(text, text, schema),))
        return [id for id in real(name, marked).encode(chat) if id in marked.added_tokens]

    assert added(markers) == added("harmless")


def test_markers_that_the_server_writes_are_markers(marked):
    ids = real("qwen2", marked).encode(Chat(ROUND))
    added = [marked.added_tokens[id] for id in ids if id in marked.added_tokens]
    written = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
    assert [token for token in added if "tool" in token] == written


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "gemma"])
def test_loading_a_deferred_tool_leaves_the_prompt_as_it_was(small, name):
    template, rare = real(name, small), Tool("rare_tool", deferred=True)
    before = template.render(Chat(ROUND, tools=TOOLS))
    assert template.render(Chat(ROUND, tools=(*TOOLS, rare))) == before
    assert "rare_tool" in template.render(Chat(ROUND, tools=(rare,)))


def test_half_an_emoji_in_past_arguments_is_replaced(small):
    turn = assistant("", call("a", raw=r'{"path": "x\ud83dy"}'))
    prompt = real("glm4moe", small).render(Chat((user("Hi"), turn, result("a", "")), tools=TOOLS))
    assert "x\ufffdy" in prompt
