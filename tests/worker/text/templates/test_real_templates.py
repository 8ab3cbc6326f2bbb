"""Every template that trl ships, vision models' included, against every awkward history."""

import re

import pytest

from tailrace.protocol.jobs import Chat, Tool
from tests.worker.text.templates.support import (
    NAMES,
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

ODD_PROPERTIES = {
    "untyped": {},
    "anything": True,
    "nothing": False,
    "nullable": {"type": ["string", "null"], "default": None},
    "linked": {"$ref": "#/$defs/node"},
    "either": {"oneOf": [{"type": "integer"}, True], "default": 3, "description": None},
    "numbers": {"type": "integer", "enum": [1, 2], "default": 1},
    "pair": {"type": "array", "items": [{"type": "string"}, False]},
    "items": {"type": "object"},
    "description": {"type": "string", "description": "Named like a keyword."},
}
ODD_TOOLS = (
    Tool("bare_tool"),
    Tool("empty_tool", "", {}),
    Tool("wrong_tool", None, {"type": 7, "properties": [], "required": True}),
    Tool("odd_tool", None, {"properties": ODD_PROPERTIES, "$defs": {"node": {"$ref": "#"}}}),
)

AGENT = [
    *(system("Be brief."), user("Compare a and b.")),
    *(assistant("Reading.", call("", "a"), call("", "b"), reasoning="Both."), result("", "A")),
    *(result("", "B"), assistant("", call("x", raw='{"path": "c'), reasoning="One more.")),
    *(result("x", "Broken."), assistant("Again.", call("x", "c"), reasoning="Oh.")),
    result("x", "C"),
]


def agent(length):
    # Unless told otherwise, two of LFM2's keep the reasoning of the last turn alone.
    keep = {"keep_past_thinking": True}
    return Chat(tuple(AGENT[:length]), template_kwargs=keep, tools=TOOLS, thinking=True)


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


def test_the_templates_were_found():
    assert len(NAMES) > 200


def test_awkward_histories_lose_nothing(name, small, monkeypatch):
    # What the probes chose must do, without the last resort.
    monkeypatch.setattr(
        "tailrace.worker.text.templates.template._minimal_traits", lambda traits: traits
    )
    assert_nothing_is_lost(real(name, small))


def test_odd_schemas_never_fail_a_request(name, small):
    prompt = real(name, small).render(Chat((user("Hi"),), tools=ODD_TOOLS))
    for word in [*(tool.name for tool in ODD_TOOLS), *ODD_PROPERTIES, "Named like a keyword."]:
        assert word in prompt


def test_each_step_of_an_agent_extends_the_prompt_before(name, small):
    template = real(name, small)
    prompts = [template.render(agent(length)) for length in (2, 5, 7, 9)]
    for prompt, following, last in zip(
        prompts, prompts[1:], ("a and b.", "B", "Broken."), strict=False
    ):
        # What opens a reply is the template's affair: some spell it otherwise in a past turn.
        assert following.startswith(prompt[: prompt.rindex(last) + len(last)])


def test_reasoning_reaches_every_template_that_reads_it(name, small):
    prompt = real(name, small).render(agent(len(AGENT)))
    reads = re.search(r"""["'.]reasoning_content\b|\w\.thinking\b""", source(name))
    assert [thought in prompt for thought in ("Both.", "One more.", "Oh.")] == [bool(reads)] * 3
