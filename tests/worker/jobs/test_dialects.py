"""Each dialect, from the engine's logits to a job's events."""

import json
import re

import pytest

from tailrace.protocol.events import CallEnd
from tailrace.protocol.jobs import Constraint, ToolCall
from tailrace.worker.text.dialects.table import DIALECTS
from tests.support.scripted import scripted_checkpoint
from tests.worker.scripts import ANSWER, CITIES, RAMBLING, SWITCH, THOUGHT, WEATHER
from tests.worker.support import CHATML, Bench, chat
from tests.worker.text.templates.support import source


@pytest.fixture(scope="module", params=DIALECTS)
def dialect(request):
    return DIALECTS[request.param]


@pytest.fixture(scope="module")
def cities(dialect):
    return CITIES[:1] if dialect.calls.single else CITIES


@pytest.fixture(scope="module")
def speaker(dialect, cities, tmp_path_factory):
    """A model whose vocabulary has the dialect's markers as special tokens."""
    thinking = dialect.thinking
    calls = [ToolCall(f"call0000{i}", "weather", json.dumps(x)) for i, x in enumerate(cities)]
    rambling = f"{thinking.opener}{RAMBLING}{thinking.closer}{thinking.gap}"
    scripts = {
        "[calls]": f"{thinking.opener}{THOUGHT}{thinking.closer}{thinking.gap}"
        + dialect.write_calls(calls),
        "[ramble]": [rambling + dialect.answer_header, ANSWER],
    }
    tags = [marker for marker in dialect.markers if re.fullmatch(r'<[^"]*>|<\|"\|>|\[.*]', marker)]
    folder = tmp_path_factory.mktemp("speaker")
    scripted_checkpoint(folder, scripts, template=CHATML, special=["<|im_start|>", *tags])
    return Bench(folder, dialect=dialect.name)


def test_reasoning_and_calls_are_read(speaker, cities):
    log = speaker.run(chat("[calls]", [WEATHER]), max_tokens=300)
    assert (log.reasoning(), log.text(), log.finish().reason) == (THOUGHT, "", "tool_calls")
    assert [(name, json.loads(x)) for name, x in log.calls()] == [("weather", x) for x in cities]
    assert (log.finish().malformed, len(log.of(CallEnd))) == (0, len(cities))


def test_budget_closes_the_reasoning(speaker):
    log = speaker.run(chat("[ramble]"), thinking_budget=8, max_tokens=300)
    assert RAMBLING.startswith(log.reasoning())
    assert 0 < len(log.reasoning()) < len(RAMBLING)
    assert (log.text(), log.finish().reason) == (ANSWER, "stop")


@pytest.mark.parametrize("cue", ["[ramble]", "noise"])
def test_forced_strict_call_is_valid_whatever_the_model_would_say(speaker, cue):
    log = speaker.run(
        chat(cue, [WEATHER, SWITCH]),
        temperature=1.0,
        max_tokens=600,
        thinking_budget=8,
        tool_choice="required",
        allowed_tools=("switch",),
        parallel_calls=False,
    )
    ((name, arguments),) = log.calls()
    assert (name, log.text(), log.finish().reason) == ("switch", "", "tool_calls")
    valid = [{"lamp": lamp, "on": on} for lamp in ("hall", "küche") for on in (True, False)]
    assert json.loads(arguments) in valid


def test_constrained_answer_is_delivered_as_it_is(speaker):
    constraint = Constraint("grammar", 'root ::= "yes" | "no"', "grammar")
    log = speaker.run(chat("[ramble]"), constraint=constraint, thinking_budget=8, max_tokens=300)
    assert (log.text() in ("yes", "no"), log.finish().reason) == (True, "stop")


@pytest.mark.parametrize(
    ("template", "opener", "calls", "closer"),
    [
        ("lfm2_2_5", "<|tool_call_start|>", "[weather(city='Zürich')]", "<|tool_call_end|>"),
        ("olmo3_instruct", "<function_calls>", 'weather(city="Zürich")', "</function_calls>"),
    ],
)
def test_model_with_a_real_template_needs_no_flag(template, opener, calls, closer, tmp_path):
    scripts = {"[calls]": opener + calls + closer}
    markers = {"special": ["<|im_start|>"], "added": [opener, closer]}
    bench = Bench(scripted_checkpoint(tmp_path, scripts, template=source(template), **markers))
    for choice in ("auto", "required"):
        log = bench.run(chat("[calls]", [WEATHER]), tool_choice=choice, max_tokens=100)
        assert log.calls() == [("weather", '{"city": "Zürich"}')]
        assert (log.text(), log.finish().reason) == ("", "tool_calls")
