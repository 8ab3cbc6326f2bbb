import json

import pytest

from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Chat
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import sentencepiece
from tests.worker.text.templates.support import (
    SCHEMA,
    TOOLS,
    assert_nothing_is_lost,
    assistant,
    call,
    result,
    source,
    system,
    user,
)


@pytest.fixture
def deepseek(tmp_path, small):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    return ChatTemplate.load(tmp_path, small)


def test_deepseek_v4_drops_past_reasoning_from_a_chat_without_tools(deepseek):
    history = system("S"), user("U"), assistant("A", reasoning="R"), user("V")
    start = "<｜begin▁of▁sentence｜>S<｜User｜>U<｜Assistant｜></think>A"
    start += "<｜end▁of▁sentence｜><｜User｜>V"
    assert deepseek.render(Chat(history)) == start + "<｜Assistant｜><think>"
    assert deepseek.render(Chat(history, thinking=False)) == start + "<｜Assistant｜></think>"
    assert "｜>Reasoning Effort: Beyond" in deepseek.render(Chat(history, reasoning_effort="max"))


def test_deepseek_v4_writes_calls_in_its_own_dialect(deepseek):
    calls = call("a", raw='{"path": "7", "lines": [1, true]}'), call("b", raw="{}")
    turn = assistant("Looking.", *calls, reasoning="R")
    history = system("S"), user("U"), turn, result("b", "B"), result("a", "A"), user("V")
    instructions, _, rest = deepseek.render(Chat(history, tools=TOOLS)).partition("<｜User｜>")
    tool = json.dumps({"name": "read_file", "description": "Reads a file.", "parameters": SCHEMA})
    assert instructions.startswith("<｜begin▁of▁sentence｜>S\n\n## Tools\n\nYou have")
    assert f"Schemas\n\n{tool}\n\nYou MUST" in instructions
    assert instructions.endswith("to invoke tool calls.\n")
    assert rest == (
        "U<｜Assistant｜><think>R</think>Looking.\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="read_file">\n'
        '<｜DSML｜parameter name="path" string="true">7</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="lines" string="false">[1, true]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="read_file">\n\n</｜DSML｜invoke>\n'
        "</｜DSML｜tool_calls><｜end▁of▁sentence｜><｜User｜><tool_result>A</tool_result>\n\n"
        "<tool_result>B</tool_result>\n\nV<｜Assistant｜><think>"
    )
    assert "<｜DSML｜tool_calls>" in deepseek.dialect.write_calls(calls)


def test_deepseek_v4_loses_nothing_of_awkward_histories(deepseek):
    assert_nothing_is_lost(deepseek)


@pytest.mark.parametrize("layout", ["list", "files"])
def test_a_tool_use_template_serves_chats_with_tools_and_names_the_dialect(tmp_path, small, layout):
    named = {"default": source("qwen2"), "tool_use": source("qwen3_coder")}
    if layout == "list":
        entries = [{"name": name, "template": text} for name, text in named.items()]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": entries}))
    else:
        (tmp_path / "chat_template.jinja").write_text(named["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    template = ChatTemplate.load(tmp_path, small)
    assert "You are a helpful assistant" in template.render(Chat((user("Hi"),)))
    assert "<function=example" in template.render(Chat((user("Hi"),), tools=TOOLS))
    assert "<function=" in template.dialect.write_calls([call("a", "a")])


def test_the_fingerprint_covers_the_dialect_its_version_and_the_defaults(small, monkeypatch):
    def fingerprint(**options):
        return ChatTemplate("x", small, **options).fingerprint

    found = {fingerprint(dialect=name) for name in DIALECTS}
    assert fingerprint() in found
    found.add(fingerprint(defaults={"a": 1}))
    monkeypatch.setattr("tailrace.worker.text.templates.template.VERSION", "next")
    assert len({*found, fingerprint()}) == len(DIALECTS) + 2


@pytest.mark.parametrize(
    ("options", "named"),
    [({"dialect": "klingon"}, "hermes"), ({"defaults": {"tools": []}}, "tools")],
)
def test_a_bad_option_is_named_at_load(tmp_path, small, options, named):
    with pytest.raises(SetupError, match=named):
        ChatTemplate.load(tmp_path, small, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_settings_may_have_a_byte_order_mark(tmp_path, name, encoding):
    (sentencepiece(tmp_path) / "chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    (tmp_path / name).write_text((tmp_path / name).read_text(), encoding=encoding)
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.named_tokens == {"eos_token": "</s>"}
    assert ChatTemplate.load(tmp_path, tokenizer).dialect.name == "deepseek-v4"
