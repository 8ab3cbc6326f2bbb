"""An agent's turns, under templates that write each family's format as its own template does."""

import json
import re

import pytest

from tailrace.protocol.jobs import Chat, Tool, ToolCall
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.grammar.matcher import GrammarCompiler
from tailrace.worker.text.grammar.output import output_grammar
from tailrace.worker.text.templates.sandbox import bundled_template
from tailrace.worker.text.templates.template import ChatTemplate
from tests.worker.text.dialects.support import Result, encode, job_for, read, tokenizer_for
from tests.worker.text.templates.support import (
    TOOLS,
    assert_nothing_is_lost,
    assistant,
    call,
    real,
    result,
    source,
    system,
    user,
)

KIMI = """
{%- if tools %}<|turn|>{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
{%- if m.role == "assistant" %}<think>{{ m.reasoning_content }}</think>{% endif %}
{%- if m.role == "tool" %}## Return of {{ m.tool_call_id ~ "\n" }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ "<|tool_calls_section_begin|>" if loop.first -}}
<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson -}}
<|tool_call_end|>{{ "<|tool_calls_section_end|>" if loop.last }}{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:<think>{{ "</think>" if thinking is false }}
{%- endif %}"""
MINIMAX = """{{ tools | tojson }}
{%- for m in messages %}<|turn|>{{ m.role ~ "\n" }}
{%- if m.reasoning_content %}{{ "<think>\n" ~ m.reasoning_content ~ "\n</think>\n\n" }}{% endif %}
{{- "<response>" ~ m.content ~ "</response>" if m.role == "tool" else m.content }}
{%- for c in m.tool_calls %}{{ "\n<minimax:tool_call>" if loop.first }}
<invoke name="{{ c.function.name }}">
{% for key, x in c.function.arguments.items() %}
<parameter name="{{ key }}">{{ x if x is string else x | tojson }}</parameter>
{% endfor %}
</invoke>{{ "\n</minimax:tool_call>" if loop.last }}{% endfor %}[e~[
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>{{ "assistant\n<think>\n" }}{% endif %}"""
MIMO = """{{ tools | tojson }}<parameter=example_parameter_1>value_1</parameter>
{%- for m in messages %}<|turn|>{{ m.role ~ "\n" }}
{%- if m.role == "assistant" %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>
<function={{ c.function.name }}>
{% for key, x in c.function.arguments.items() %}
<parameter={{ key }}>{{ x | tojson if x is sequence and x is not string else x }}</parameter>
{% endfor %}
</function>
</tool_call>{% endfor %}<|eos|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>{{ "assistant\n" }}{% endif %}"""
NEMOTRON = """{{ tools | tojson }}
{%- for m in messages %}<|turn|>{{ m.role ~ "\n" ~ m.content.replace("/no_think", "") }}
{%- for c in m.tool_calls %}{{ "<TOOLCALL>[" if loop.first else ", " }}{{ c.function | tojson }}
{{- "]</TOOLCALL>\n" if loop.last }}{% endfor %}<SPECIAL_12>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>{{ "assistant\n" }}
{{- "<think></think>" if "/no_think" in messages[-1].content else "<think>\n" }}{% endif %}"""
SOURCES = {
    "kimi-k2": KIMI,
    "minimax-m2": MINIMAX,
    "mimo": MIMO,
    "nemotron": NEMOTRON,
    "deepseek-v3.2": bundled_template("deepseek_v32"),
    "deepseek-v4": bundled_template("deepseek_v4"),
    "glm": source("glm5_1"),
    "qwen-xml": source("nemotron_3_nano"),
}
END = re.compile(r"<\|(im_end|eos|observation)\|>|\[e~\[|<SPECIAL_12>|<｜end▁of▁sentence｜>")

ARGUMENTS = {
    "code": "\n  if a < b:\n\tprint(\"é\\n\", '😀') \n\n",
    "zip": "10115",
    "flag": False,
    "items": ["1", {"deep": [None, True]}],
}
TYPES = {str: "string", bool: "boolean", list: "array"}
PROPERTIES = {key: {"type": TYPES[type(x)]} for key, x in ARGUMENTS.items()}
EDIT = (Tool("edit", "Edits.", {"type": "object", "properties": PROPERTIES}, strict=True),)
MADE = [("edit", ARGUMENTS), ("edit", {"zip": ""})]


def template_of(name):
    return ChatTemplate(SOURCES[name], tokenizer_for(name, "added"))


def step(number, reasoning):
    calls = [
        ToolCall(f"{number}.{index}", name, json.dumps(arguments))
        for index, (name, arguments) in enumerate(MADE)
    ]
    return assistant("", *calls, reasoning=reasoning), *(result(x.id, "Done.") for x in calls)


@pytest.mark.parametrize("name", SOURCES)
def test_template_gets_its_dialect_and_loses_nothing(name):
    template = template_of(name)
    assert template.dialect.name == name
    assert_nothing_is_lost(template)


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        *((name, True) for name in SOURCES if name != "nemotron"),
        *((name, False) for name in ("kimi-k2", "deepseek-v3.2", "deepseek-v4", "glm", "qwen-xml")),
    ],
)
def test_next_prompt_extends_the_last_by_a_turn_that_is_allowed_and_read_back(name, thinking):
    template, tokenizer = template_of(name), tokenizer_for(name, "added")
    grammars = GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos_id])
    reasoning = "Edit both." if thinking else None
    history = system("S"), user("U")
    for number in range(2):
        prompt = template.render(Chat(history, tools=EDIT, thinking=thinking))
        history += step(number, reasoning)
        following = template.render(Chat(history, tools=EDIT, thinking=thinking))
        assert following.startswith(prompt)
        turn = END.split(following.removeprefix(prompt))[0]
        for choice in ("auto", "required"):
            options = {"prompt": prompt, "tools": EDIT, "tool_choice": choice}
            said = read(name, turn, "added", **options)
            assert (said.reasoning, said.content, said.decoded) == (reasoning or "", "", MADE)
            job = job_for(tokenizer, **options)
            grammar = output_grammar(template.dialect, tokenizer, job, None)
            grammars.matcher(grammar).consume([*encode(tokenizer, turn), tokenizer.eos_id])


@pytest.mark.parametrize("name", SOURCES)
def test_markers_in_a_clients_text_stay_text(name):
    template, tokenizer = template_of(name), tokenizer_for(name, "added")

    def markers(text):
        history = system(text), user(text), assistant("", call("a", "a")), result("a", text)
        tool = Tool("read_file", text, {"properties": {"path": {"enum": [text]}}})
        ids = template.encode(Chat(history, tools=(tool,)))
        return [id for id in ids if tokenizer.added_tokens.get(id, "").endswith((">", "｜"))]

    assert markers(" ".join(tokenizer.added_tokens.values())) == markers("Hi")


def test_kimi_sees_calls_numbered_through_the_conversation_whatever_their_ids():
    history = user("U"), *step(0, None), assistant("", call("0.0", "a")), result("0.0", "A")
    prompt = template_of("kimi-k2").render(Chat(history))
    ids = ["functions.edit:0", "functions.edit:1", "functions.read_file:2"]
    assert re.findall(r"<\|tool_call_begin\|>(.*?)<", prompt) == ids
    assert re.findall("Return of (.*)", prompt) == ids


@pytest.mark.parametrize(
    ("id", "name"),
    [("functions.f.g:12", "f.g"), (" f:0 ", "f"), ("functions.f", "f"), ("functions.a:1:0", "a:1")],
)
def test_kimi_names_a_tool_in_the_id_of_its_call(id, name):
    turn = DIALECTS["kimi-k2"].write_calls([ToolCall("", "F", "{}")]).replace("functions.F:0", id)
    expected = Result(calls=[[name, "{}"]], undeclared=name == "a:1")
    assert read("kimi-k2", turn, "added") == expected


def listed_for_kimi(**schema):
    chat = Chat((user("U"),), tools=(Tool("plan", "Plans.\n\nWell.", schema), Tool("stop")))
    return template_of("kimi-k2").render(chat).removeprefix("<|turn|>").partition("<|im_end|>")[0]


def test_kimi_gets_its_tools_in_typescript():
    stop = {"type": "object", "properties": {"at": {"type": ["integer", "null"]}}}
    properties = {
        "unit": {"enum": ["km", 1], "default": "km"},
        "via": {"type": "array", "items": {"type": "string", "minLength": 1}, "maxItems": 3},
        "back": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/Stop"}], "description": "Or not."},
        "fast": {"type": "boolean", "default": False},
    }
    head = "# Tools\n\n## functions\nnamespace functions {\n"
    tail = "type stop = (_: {}) => any;\n}\n"
    plain = {key: properties[key] for key in ("unit", "via", "fast")}
    assert listed_for_kimi(properties=plain, required=["via"], additionalProperties=False) == (
        f"{head}// Plans.\n\n// Well.\ntype plan = (_: {{\n"
        "  // maxItems: 3\n  via: Array<\n    // minLength: 1\n    string\n  >,\n"
        "  // Default: False\n  fast?: boolean,\n"
        '  // Default: "km"\n  unit?: "km" | 1,\n'
        f"  [k: string]: never\n}}) => any;\n{tail}"
    )
    assert listed_for_kimi(
        properties={"back": properties["back"]}, **{"$defs": {"Stop": stop}}
    ) == (
        f"{head}interface parameters {{\n  // Or not.\n  back?: parameters | Stop\n}}\n"
        "interface Stop {\n  at?: number | null\n}\n"
        f"// Plans.\n\n// Well.\ntype plan = (_: parameters) => any;\n{tail}"
    )


@pytest.mark.parametrize("odd", [{"oneOf": [{}]}, {"$ref": "#/nowhere"}, {"anyOf": 1}, 7])
def test_kimi_gets_sorted_json_where_a_schema_has_no_typescript(odd):
    text = listed_for_kimi(type="object", properties={"a": odd})
    assert text == json.dumps(tools := json.loads(text), sort_keys=True)
    assert tools[0]["function"]["parameters"]["properties"] == {"a": odd}


def test_minimax_stops_on_its_own_token_and_not_on_an_ordinary_one_that_its_config_lists():
    tokenizer = tokenizer_for("minimax-m2", "special")
    stops = DIALECTS["minimax-m2"].stop_ids(tokenizer, [2, tokenizer.eos_id])
    assert stops == {*encode(tokenizer, "[e~["), tokenizer.eos_id}
    assert DIALECTS["hermes"].stop_ids(tokenizer, [2]) == {2}
    assert 3 in DIALECTS["minimax-m2"].stop_ids(tokenizer, [3])


def test_nemotron_obeys_a_command_but_not_a_path_that_holds_it():
    def render(text, **options):
        return template_of("nemotron").render(Chat((user(text),), **options))

    for after in ("", ", please", ".", "你好"):
        assert render(f"Hi. /no_think{after}") == render(f"Hi. {after}", thinking=False)
    assert render("你好/no_think").endswith("<think></think>")
    for path in ("src/no_think", "/no_thinking.py", "/no_think.py", "/no_think/a"):
        assert render(path).endswith(f"{path}<SPECIAL_12><|turn|>assistant\n<think>\n")


def test_deepseek_v32_keeps_reasoning_only_since_the_last_question(tmp_path, small):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    template = ChatTemplate.load(tmp_path, small)
    first = system("S"), user("U"), assistant("A", reasoning="Old"), user("V")
    turn = assistant("", call("a", "7"), reasoning="New"), result("a", "R")
    assert template.render(Chat(first)).endswith("V<｜Assistant｜></think>")
    assert template.render(Chat(first + turn, thinking=True)) == (
        "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>A<｜end▁of▁sentence｜>"
        "<｜User｜>V<｜Assistant｜><think>New</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="read_file">\n'
        '<｜DSML｜parameter name="path" string="true">7</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>R</result>\n</function_results>\n\n<think>"
    )


def test_deepseek_v31_gets_the_tool_prompt_of_its_model_card(small):
    prompt = real("deepseekv3_v5", small).render(Chat((system("S"), user("U")), tools=TOOLS))
    listed = "### read_file\nDescription: Reads a file.\n\nParameters: "
    listed += json.dumps(TOOLS[0].parameters)
    assert f"S\n\n## Tools\nYou have access to the following tools:\n\n{listed}\n\nIMP" in prompt
    assert "separators or spaces<｜User｜>U" in prompt
