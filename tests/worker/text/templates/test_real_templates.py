"""Every template that trl ships, vision models' included, against every awkward history."""

import re

import pytest

from tailrace.protocol.jobs import Chat, Tool
from tests.worker.text.templates.support import (
    NAMES,
    TOOLS,
    assistant,
    call,
    developer,
    real,
    result,
    source,
    system,
    user,
)

# The words w01, w02... must each come out once, in that order.
HISTORIES = {
    "leading system messages": [system("w01"), developer("w02"), system("w03"), user("w04")],
    "later system messages": [
        *(system("w01"), user("w02"), assistant("w03"), developer("w04"), user("w05")),
        *(assistant("", call("a", "w06")), result("a", "w07"), system("w08")),
    ],
    "repeated roles": [user("w01"), user("w02"), assistant("w03"), assistant("w04"), user("w05")],
    "an assistant first": [system("w01"), assistant("w02"), user("w03")],
    "a call first": [assistant("", call("a", "w01")), result("a", "w02")],
    "no user": [system("w01")],
    "empty turns": [
        *(system(""), user(""), assistant(""), user("w01")),
        *(assistant("", call("a", raw="")), result("a", "")),
    ],
    "parallel calls, answered out of order": [
        *(user("w01"), assistant("", call("a", "w02"), call("b", "w?"))),
        *(result("b", "w04"), result("a", "w03"), assistant("w05"), user("w06")),
    ],
    "text beside calls": [
        *(user("w01"), assistant("w02", call("a", "w03"), reasoning="Hm"), result("a", "w04")),
        *(assistant("w05", call("b", "w06")), result("b", "w07"), assistant("w08"), user("w09")),
    ],
    "a user straight after a result": [
        *(user("w01"), assistant("", call("a", "w02")), result("a", "w03"), user("w04"))
    ],
    "empty and duplicate ids": [
        *(user("w01"), assistant("", call("", "w02"), call("", "w?")), result("", "w03")),
        *(result(None, "w04"), assistant("", call("x", "w05"), call("x", "w?"))),
        *(result("x", "w06"), result("x", "w07")),
    ],
    "orphan results and unanswered calls": [
        *(result("gone", "w01"), user("w02"), assistant("", call("a", "w03")), user("w04")),
        *(assistant("w05"), result("a", "w06")),
    ],
    "broken arguments": [
        user("w01"),
        *(assistant("", call("a", raw='{"path": "w02')), result("a", "w03")),
        *(assistant("", call("b", raw="{path: w04}")), result("b", "w05")),
        *(assistant("", call("c", raw='["w06"]')), result("c", "w07")),
        *(assistant("", call("d", raw='{"a": "w08", "a": "w09"}')), result("d", "w10")),
        *(assistant("", call("e", raw='{"a":' * 1100 + '"w11"')), result("e", "w12")),
    ],
    "an undeclared tool, and values of every type": [
        user("w01"),
        assistant("", call("a", raw='{"a": [1, null, {"b": "w02"}], "items": true}', name="x.y")),
        result("a", '{"json": "w03"}'),
    ],
    "an answer that mentions reasoning markers": [
        *(user("w01"), assistant("w02 </think> w03 <|channel> w04"), user("w05"))
    ],
}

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
    monkeypatch.setattr("tailrace.worker.text.templates.template._plainest", lambda traits: traits)
    assert_nothing_is_lost(real(name, small))


def assert_nothing_is_lost(template):
    for title, history in HISTORIES.items():
        words = sorted(re.findall(r"w\d\d", repr(history)))
        for tools in (TOOLS, ()):
            prompt = template.render(Chat(tuple(history), tools=tools))
            assert re.findall(r"w\d\d", prompt) == words, title
            assert prompt.count("w?") == repr(history).count("w?"), title
            assert not tools or "Which file." in prompt, title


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
