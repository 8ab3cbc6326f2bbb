import re

import pytest

from tailrace.cli.values import SAMPLING
from tailrace.protocol.events import Accepted, Failed
from tailrace.protocol.jobs import Constraint, RawTokens, Tool
from tailrace.worker.prepare import prepare
from tailrace.worker.text import trial
from tests.worker.scripts import CITY, WEATHER
from tests.worker.support import CHATML, Bench, chat, task

LAST = 'r30000: "b"\nstart: r0'


@pytest.fixture(scope="module")
def operated(reciter, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "own.jinja"
    template.write_text("{{ mood }}|" + CHATML)
    return Bench(
        reciter,
        chat_template=template,
        dialect="glm",
        default_template_kwargs={"mood": "calm"},
        default_sampling={"temperature": 0.25, "top_k": 7},
        thinking_budget=5,
        max_output_tokens=40,
    )


def nested(depth):
    schema = {"type": "string"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chained(length):
    """Flat, but llguidance follows the references by recursion."""
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


def holding(schema):
    return {"type": "object", "properties": {"first": {"type": "string"}, "second": schema}}


def test_only_a_chat_is_parsed(bench):
    accepted = bench.prepare(task(chat("hi", [WEATHER])))
    assert (accepted.parses, accepted.tools) == (True, (Tool("weather", parameters=CITY),))
    assert not bench.prepare(task("hi")).parses


def test_seed_and_temperature_are_fixed_at_acceptance(bench):
    first, second = (bench.prepare(task("hi", seed=None, temperature=None)) for _ in range(2))
    assert first.sampling.temperature == 1
    assert first.sampling.seed != second.sampling.seed


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (task(""), "prompt"),
        (task(RawTokens((10**6,))), "prompt"),
        (task("x" * 9000), "prompt"),
        (task("hi", logit_bias={10**6: 1.0}), "logit_bias"),
        (task("hi", token_ids=(10**6,)), "stop_token_ids"),
        (task(chat("hi"), tool_choice="required"), "tool_choice"),
        (task(chat("hi", [WEATHER]), allowed_tools=("other",)), "tool_choice"),
    ],
)
def test_bad_request_names_its_field(bench, bad, param):
    failed = bench.prepare(bad)
    assert (failed.status, failed.param) == (400, param)


def test_unreadable_job_fails(bench):
    assert prepare(b"{", bench.model).code == "invalid_job"


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"oneOf": [{"type": "string"}, {"minLength": 2}]}, "oneOf"),
        ({"type": "string", "minLength": 1, "pattern": "(?=a)b"}, "pattern"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "colour"}, "type"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"type": "string", "minLength": -1}, "minLength"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    ],
)
def test_schema_that_cannot_compile_is_refused_by_its_keyword(bench, schema, keyword):
    schema = holding(schema)
    as_format = task("hi", constraint=Constraint("json", schema, "response_format"))
    as_tool = task(chat("hi", [Tool("f", parameters=schema, strict=True)]))
    for bad, param in [(as_format, "response_format"), (as_tool, "tools")]:
        failed = bench.prepare(bad)
        assert failed.status == 400
        assert failed.param.startswith(param)
        assert f"`{keyword}`" in failed.message


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", [], "must be an object"),
        ("json", False, "Unsatisfiable"),
        ("json", nested(200), "nested"),
        ("json", chained(20000), "too deeply"),
        ("json", chained(200) | {"uniqueItems": True}, "`uniqueItems`"),
        ("grammar", "".join(f'r{i}: "a" r{i + 1}\n' for i in range(30000)) + LAST, "too deeply"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a\\", "backslash"),
        ("regex", 5, "a string"),
        ("choice", [], "one or more strings"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'other ::= "a"', "'root'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_constraint_is_refused_with_its_cause(bench, kind, value, cause):
    failed = bench.prepare(task(chat("hi"), constraint=Constraint(kind, value, "field")))
    assert isinstance(failed, Failed)
    assert (failed.status, failed.param) == (400, "field")
    assert cause in failed.message


@pytest.mark.parametrize(
    "steering", [{}, {"tool_choice": "required"}, {"parallel_calls": False}], ids=str
)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**70), "maximum": 10**400, "default": 1e308},
        {"type": "array", "uniqueItems": True},
        nested(150),
    ],
    ids=["huge", "unsupported", "deep"],
)
def test_odd_schema_never_fails_a_tool_that_is_not_strict(bench, schema, steering):
    tools = [Tool("weather", parameters=holding(schema))]
    log = bench.run(chat("[calls]", tools), max_tokens=2, **steering)
    assert log.finish().reason == "length"


def test_pattern_that_takes_too_long_to_compile_is_refused(bench, monkeypatch):
    monkeypatch.setattr(trial, "_SECONDS", 0.5)
    failed = bench.prepare(task("hi", constraint=Constraint("regex", "a?" * 50000, "regex")))
    assert (failed.status, "too large" in failed.message) == (400, True)


def test_short_schema_whose_divisor_takes_too_long_to_compile_holds_no_thread(bench, monkeypatch):
    monkeypatch.setattr(trial, "_SECONDS", 0.3)
    schema = holding({"type": "number", "multipleOf": 2**31})
    failed = bench.prepare(task("hi", constraint=Constraint("json", schema, "response_format")))
    assert (failed.status, "`multipleOf`" in failed.message) == (400, True)
    lenient = chat("hi", [Tool("weather", parameters=schema)])
    assert isinstance(bench.prepare(task(lenient, tool_choice="required")), Accepted)


def test_large_divisor_that_compiles_in_time_is_accepted(bench):
    constraint = Constraint("json", {"type": "integer", "multipleOf": 10**6}, "response_format")
    assert isinstance(bench.prepare(task("hi", constraint=constraint)), Accepted)


def test_operator_defaults_fill_only_what_a_request_leaves_out(operated):
    default = operated.prepare(task(chat("hi"), temperature=None))
    assert (default.sampling.temperature, default.sampling.top_k) == (0.25, 7)
    assert (default.steering.thinking_budget, default.stopping.max_tokens) == (5, 40)
    assert operated.model.tokenizer.decode(default.prompts[0]).startswith("calm|")
    assert operated.model.template.dialect.name == "glm"

    asking = chat("hi", template_kwargs={"mood": "wild"})
    own = operated.prepare(task(asking, top_k=0, thinking_budget=0, max_tokens=9))
    assert (own.sampling.temperature, own.sampling.top_k) == (0, 0)
    assert (own.steering.thinking_budget, own.stopping.max_tokens) == (0, 9)
    assert operated.model.tokenizer.decode(own.prompts[0]).startswith("wild|")


@pytest.mark.parametrize(
    "text", ['{"temprature": 1}', '{"top_p": 0}', '{"top_k": 1.5}', '{"min_p": NaN}', '{"seed": 1}']
)
def test_default_sampling_takes_only_what_a_request_could_set(text):
    assert SAMPLING.parse('{"top_p": 0.9, "top_k": 20}') == {"top_p": 0.9, "top_k": 20}
    with pytest.raises(ValueError, match=re.escape(text)):
        SAMPLING.parse(text)


def test_cap_on_output_clamps_and_never_refuses(operated):
    assert isinstance(operated.prepare(task("hi", max_tokens=32000)), Accepted)
    log = operated.run("hi", max_tokens=32000, min_tokens=100)
    assert (len(log.tokens()), log.finish().reason) == (40, "length")
