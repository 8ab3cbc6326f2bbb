import json
import os
import re
import signal
import time

import jsonschema
import pytest
from msgspec.structs import replace

from tailrace.cli.common.flags import SAMPLING
from tailrace.protocol.events import Accepted, Failed
from tailrace.protocol.jobs import (
    ApplyTemplate,
    Chat,
    Constraint,
    Detokenize,
    InputGrammar,
    Message,
    RawText,
    RawTokens,
    Tokenize,
    Tool,
)
from tailrace.worker.jobs.prepare import prepare
from tailrace.worker.text.grammar import validation
from tailrace.worker.text.templates import template
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tailrace.worker.utils.budget import Cancelled, OutOfTime, WorkBudget
from tests.worker.scripts import CITY, SWITCH, WEATHER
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
        (task("x" * 8000, n=128, prompt_logprobs=20), "n"),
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
        ({"type": "string", "format": "regex"}, "format"),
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
        assert f"`{keyword}` at `#/properties/second/{keyword}`" in failed.message


TAGS = {"type": "array", "uniqueItems": True}
LAMPS = SWITCH.parameters | {"properties": SWITCH.parameters["properties"] | {"tags": TAGS}}


def test_without_strict_the_rest_of_a_schema_is_enforced(bench):
    hasty = {"logit_bias": {ord("}"): 100.0}, "thinking_budget": 0, "max_tokens": 999}
    answer = bench.run("x", constraint=Constraint("json", LAMPS, "field", strict=False), **hasty)
    assert answer.events[0].unenforced == ("field#/properties/tags/uniqueItems",)
    tools = [Tool("my lamp", parameters=LAMPS), Tool("other", parameters=holding(TAGS))]
    steering = {"tool_choice": "required", "allowed_tools": ("my lamp",), "parallel_calls": False}
    call = bench.run(chat("[plain]", tools), **hasty, **steering)
    assert call.events[0].unenforced == ("tools/my%20lamp#/properties/tags/uniqueItems",)
    for text in answer.text(), call.calls()[0][1]:
        jsonschema.validate(json.loads(text), SWITCH.parameters)


def test_tool_under_auto_is_logged_as_it_came(bench):
    tool = Tool("lamp", parameters=LAMPS | {"title": "Lamp"})
    accepted = bench.prepare(task(chat("hi", [tool])))
    assert (accepted.tools, accepted.unenforced) == ((tool,), ())


def test_parameters_that_are_no_object_fail_only_a_strict_tool(bench):
    loose, strict = (Tool("f", parameters={"type": "array"}, strict=x) for x in (False, True))
    accepted = bench.prepare(task(chat("hi", [loose]), tool_choice="required"))
    assert accepted.unenforced == ("tools/f#/type",)
    assert (
        "`f` cannot be strict. The keyword `type`"
        in bench.prepare(task(chat("hi", [strict]))).message
    )


def test_report_of_what_is_unenforced_is_short_and_printable(bench):
    schema = {"properties": {f"é\r\n, {n}": TAGS for n in range(100)}}
    accepted = bench.prepare(task("hi", constraint=Constraint("json", schema, "f", strict=False)))
    assert re.fullmatch(r"([\w#/%]+, )+\.\.\.", report := ", ".join(accepted.unenforced))
    assert report.isascii()
    assert 900 < len(report) <= 1003


def test_input_grammar_that_does_not_compile_fails_only_a_forced_call(bench):
    tools = [Tool("patch", parameters=CITY, grammar=InputGrammar("lark", "start: missing"))]
    log = bench.run(chat("[plain]", tools))
    assert (log.events[0].unenforced, log.finish().reason) == (("tools/patch#grammar",), "stop")
    failed = bench.prepare(task(chat("[plain]", tools), tool_choice="required"))
    assert (failed.status, "`patch`" in failed.message, "missing" in failed.message) == (400, 1, 1)


@pytest.mark.parametrize(("whitespace", "gap"), [("", ""), (r"\t{2}", "(\t\t)?")])
def test_json_has_only_the_white_space_that_was_asked_for(bench, whitespace, gap):
    constraint = Constraint("json", {"const": [1, {"a": 2}]}, "field", whitespace=whitespace)
    bias = dict.fromkeys(b" \t\n", 100.0)
    text = bench.run("[plain]", constraint=constraint, logit_bias=bias).text()
    assert re.fullmatch(gap.join(map(re.escape, ["", *"[1,{", '"a"', *":2}]", ""])), text)
    assert ("\t" in text) == bool(whitespace)


def test_digits_of_a_pattern_are_ascii(bench):
    bias = dict.fromkeys("٣".encode(), 100.0)
    text = bench.run("x", constraint=Constraint("regex", r"\d", "regex"), logit_bias=bias).text()
    assert re.fullmatch("[0-9]", text)


def test_pattern_of_a_released_log_still_takes_the_digits_of_any_script(bench):
    bias, constraint = dict.fromkeys("٣".encode(), 100.0), Constraint("regex", r"\d/\d", "regex")
    job = bench.prepare(task("x", constraint=constraint, logit_bias=bias))
    released = replace(job, steering=replace(job.steering, constraint=constraint))
    (log,) = bench.finish(bench.resume([[released]]))
    assert re.fullmatch(r"[^0-9]/\d", log.text())


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", [], "must be an object"),
        ("json", False, "Unsatisfiable"),
        ("json", {"$ref": "#"}, "leads back to itself"),
        ("json", {"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
        ("json", {"allOf": [{"$ref": "#"}]}, "leads back to itself"),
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
    monkeypatch.setattr(validation, "_SECONDS", 0.5)
    failed = bench.prepare(task("hi", constraint=Constraint("regex", "a?" * 50000, "regex")))
    assert (failed.status, "too large" in failed.message) == (400, True)


def test_short_schema_whose_divisor_takes_too_long_to_compile_holds_no_thread(bench, monkeypatch):
    monkeypatch.setattr(validation, "_SECONDS", 0.3)
    schema = holding({"type": "number", "multipleOf": 2**31})
    failed = bench.prepare(task("hi", constraint=Constraint("json", schema, "response_format")))
    assert (failed.status, "`multipleOf`" in failed.message) == (400, True)
    lenient = chat("hi", [Tool("weather", parameters=schema)])
    assert isinstance(bench.prepare(task(lenient, tool_choice="required")), Accepted)


def divisible(divisor, comment=""):
    return holding({"type": "integer", "multipleOf": divisor, "$comment": comment})


def formatted(schema):
    return task("hi", constraint=Constraint("json", schema, "response_format"))


@pytest.fixture
def trials(monkeypatch):
    """The child processes that try grammars, each with the seconds that it was given."""
    children, communicate = {}, validation._communicate

    def watched(child, source):
        children[child] = float(child.args[-1])
        return communicate(child, source)

    monkeypatch.setattr(validation, "_communicate", watched)
    return children


def test_slow_tools_of_one_request_share_one_allowance(bench, monkeypatch, trials):
    monkeypatch.setattr(validation, "_SECONDS", 0.3)
    tools = [Tool(f"f{n}", parameters=divisible(2**31, str(n))) for n in range(20)]
    accepted = bench.prepare(task(chat("hi", tools), tool_choice="required"))
    assert "tools/f0#/properties/second/multipleOf" in accepted.unenforced
    assert 0 < sum(trials.values()) <= 0.3


def test_trial_ends_with_its_cancelled_job(bench, trials):
    with pytest.raises(Cancelled), WorkBudget(is_cancelled=lambda: bool(trials)):
        bench.prepare(formatted(divisible(2**31)))
    assert [child.returncode for child in trials] == [-signal.SIGKILL]


def test_trial_that_was_cut_short_is_not_remembered(bench, monkeypatch):
    job = formatted(divisible(10**6, "cut short"))
    with monkeypatch.context() as patch:
        patch.setattr(validation, "_communicate", lambda child, _: (b"", b""))
        assert "too large" in bench.prepare(job).message
    assert isinstance(bench.prepare(job), Accepted)


def test_pause_during_a_trial_is_not_taken_for_a_slow_grammar(bench, monkeypatch):
    communicate = validation._communicate

    def paused(child, source):
        os.kill(child.pid, signal.SIGSTOP)
        time.sleep(0.5)
        os.kill(child.pid, signal.SIGCONT)
        return communicate(child, source)

    monkeypatch.setattr(validation, "_SECONDS", 0.4)
    monkeypatch.setattr(validation, "_communicate", paused)
    assert isinstance(bench.prepare(formatted(divisible(10**6, "paused"))), Accepted)


@pytest.mark.parametrize(
    "prompt",
    [
        RawText("word " * 400_000),
        RawText("🦩" * 500_000),
        chat(" " * 2_000_000),
        chat("<|im_start|>" * 170_000),
        Chat((Message("user", "a"), Message("assistant", "b")) * 30_000),
        Chat((Message("user", "a" * 30),) * 30_000),
        chat("hi", [Tool(f"f{n}", parameters=CITY) for n in range(15_000)]),
    ],
    ids=["words", "emoji", "spaces", "markers", "turns", "one turn", "tools"],
)
@pytest.mark.parametrize("route", [task, Tokenize])
def test_huge_prompt_is_refused_after_a_small_part_of_the_work(bench, monkeypatch, prompt, route):
    read, encode = [], Tokenizer.encode

    def counted(self, text, **options):
        read.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    monkeypatch.setattr(template.ChatTemplate, "_render", None)
    monkeypatch.setattr("tailrace.worker.jobs.prepare._TOKENIZER_TOKENS", 0)
    assert bench.prepare(route(prompt)).code == "context_length_exceeded"
    assert max(read) <= 2**14
    assert sum(read) <= 2**18


def test_huge_chat_that_its_template_makes_short_is_accepted(operated):
    history = (Message("user", "a"), Message("assistant", "b", reasoning="hm " * 50_000))
    accepted = operated.prepare(task(Chat((*history * 10, Message("user", "c")))))
    assert len(accepted.prompts[0]) < 1000


def test_tokenizer_routes_take_more_than_the_context_but_not_any_length(bench):
    assert len(bench.prepare(Tokenize(RawText("x" * 100_000))).ids) == 100_000
    for huge in Detokenize((1,) * 200_000), ApplyTemplate(chat("x" * 200_000)):
        assert "> 131072 maximum" in bench.prepare(huge).message


def test_slow_template_is_stopped_when_its_time_is_up(bench):
    loops = "{% for m in messages %}" * 3 + "{{ m.name }}" + "{% endfor %}" * 3
    slow = template.ChatTemplate(loops + CHATML, bench.model.tokenizer, dialect="hermes")
    with pytest.raises(OutOfTime), WorkBudget(is_cancelled=lambda: False, seconds=0.05):
        slow.render(Chat((Message("user", "a"), Message("assistant", "b")) * 1000))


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
