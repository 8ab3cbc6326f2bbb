import pytest

from tailrace.protocol.jobs import Chat
from tailrace.worker.text.templates.template import ChatTemplate
from tests.worker.text.templates.support import real, source, user


def render(template, **options):
    return template.render(Chat((user("Hi"),), **options))


@pytest.mark.parametrize(
    ("name", "thinking", "effort", "keywords"),
    [
        ("qwen3", False, None, {"enable_thinking": False}),
        ("qwen3", None, "none", {"enable_thinking": False}),
        ("gemma4", True, None, {"enable_thinking": True}),
        ("deepseekv3_v5", True, None, {"thinking": True}),
        ("deepseekv3_v5", None, "low", {"thinking": True}),
        ("gptoss", None, "high", {"reasoning_effort": "high"}),
        ("gptoss", None, "max", {"reasoning_effort": "high"}),
        ("gptoss", False, None, {"reasoning_effort": "low"}),
        ("qwen3_8", None, "minimal", {"reasoning_effort": "low"}),
        ("mistral_medium_3_5", True, None, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", None, "low", {"reasoning_effort": "high"}),
        ("muse_glimmer", None, "low", {"reasoning_strength": "low"}),
    ],
)
def test_a_switch_reaches_the_keyword_that_the_template_reads(
    small, name, thinking, effort, keywords
):
    template = real(name, small)
    prompt = render(template, thinking=thinking, reasoning_effort=effort)
    assert prompt == render(template, template_kwargs=keywords)
    assert prompt != render(template)


def test_an_unknown_effort_leaves_the_models_own(small):
    template = real("qwen3_8", small)
    assert render(template, reasoning_effort="heroic") == render(template)


@pytest.mark.parametrize(
    ("name", "opened", "closed"),
    [
        ("qwen3_thinking_2507", "<think>\n", "<think>\n\n</think>\n\n"),
        ("glm5_3", "<think>", "<think></think>"),
    ],
)
def test_reasoning_that_a_template_always_opens_is_closed_in_the_prompt(
    small, name, opened, closed
):
    assert render(real(name, small)).endswith(opened)
    assert render(real(name, small), thinking=False).endswith(closed)


def test_a_request_overrides_the_operator_under_any_name_of_the_switch(small):
    template = ChatTemplate(source("deepseekv3_v5"), small, defaults={"enable_thinking": True})
    assert render(template).endswith("<think>")
    assert render(template, thinking=False).endswith("</think>")
    assert render(template, template_kwargs={"enable_thinking": False}).endswith("</think>")


def test_a_request_overrides_the_operators_keywords_one_by_one(small):
    defaults = {"reasoning_effort": "low", "model_identity": "You are Ada."}
    template = ChatTemplate(source("gptoss"), small, defaults=defaults)
    assert "Reasoning: low" in render(template, thinking=True)
    prompt = render(template, reasoning_effort="high")
    assert "Reasoning: high" in prompt
    assert "You are Ada." in prompt
    assert "Ada" not in render(template, template_kwargs={"model_identity": "You are Bo."})
