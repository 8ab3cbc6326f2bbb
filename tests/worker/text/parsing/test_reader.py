import json

import pytest
from structlog.testing import capture_logs

from tailrace.protocol.events import Arguments, CallStart, Reasoning, Text
from tailrace.protocol.jobs import Constraint, Tool, ToolCall
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.parsing.reader import OutputReader
from tests.worker.text.dialects.support import (
    KINDS,
    TURN,
    Result,
    encode,
    job_for,
    read,
    spell,
    start,
    tokenizer_for,
)

JSON = Constraint("json", {}, "response_format")
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
MADE = [["f", '{"n": 1}']]
FUNCTION = "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>"
INLINE = [name for name, dialect in DIALECTS.items() if not dialect.answer_header]
HEADED = [name for name, dialect in DIALECTS.items() if dialect.headers]


def push(reader, name, text, kind="text"):
    ids = encode(tokenizer_for(name, kind), text)
    return [event for id in ids for event in reader.push(id, True)]


def written(name, **arguments):
    return DIALECTS[name].write_calls([ToolCall("abcdefghi", "f", json.dumps(arguments))])


def typed(schema, text, **root):
    tool = Tool("f", parameters={"properties": {"v": schema}, **root})
    output = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>"
    [(_, arguments)] = read("qwen-xml", output, tools=(tool,)).decoded
    return arguments["v"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", INLINE)
def test_reasoning_text_and_parallel_calls_are_told_apart(name, kind):
    dialect, thinking = DIALECTS[name], DIALECTS[name].thinking
    calls = [ToolCall("abcdefghi", "f", '{"n": 1}'), ToolCall("abcdefghi", "f.g", "{}")]
    text = "" if dialect.calls.unmarked else "  On it."
    output = (
        f"{thinking.opener}\nHm.\n{thinking.closer}\n\n{text}\n\n{dialect.write_calls(calls)}\n"
    )
    assert read(name, output, kind) == Result("Hm.", text, [*MADE, ["f.g", "{}"]])


@pytest.mark.parametrize("name", DIALECTS)
def test_a_string_argument_streams_as_it_is_generated(name):
    head = written(name, s="first half|second").partition("|second")[0]
    events = push(start(name), name, head)
    assert isinstance(events[0], CallStart)
    assert "".join(x.text for x in events if isinstance(x, Arguments)) == '{"s": "first half'


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DIALECTS)
def test_markers_inside_a_string_are_part_of_the_argument(name, kind):
    syntax = DIALECTS[name].calls
    value = f"a {syntax.closer} b {syntax.opener} </parameter>\n</arg_value> </think> c"
    call = ToolCall("abcdefghi", "f", json.dumps({"s": value}, ensure_ascii=False))
    result = read(name, DIALECTS[name].write_calls([call]), kind)
    assert (result.decoded, result.content, result.malformed) == ([("f", {"s": value})], "", 0)


@pytest.mark.parametrize("value", ["", "\n", "\n  a\n\n", "\ta \r\n", "x\n</parameter>"])
def test_one_framing_newline_is_removed_at_each_end_and_nothing_else(value):
    assert typed({"type": "string"}, value) == value


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "10115", "10115"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "10115", 10115),
        ({"type": "integer"}, "007", "007"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, " -1.5e3", -1500),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "trueish", "trueish"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "10115", "10115"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "10115", "10115"),
        ({"anyOf": [{"enum": ["auto"]}, {"type": "integer"}]}, "5", 5),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "10115", "10115"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "object"}, '{"a": 1', '{"a": 1'),
        ({"type": "array"}, "[" * 3000, "[" * 3000),
        ({"type": [{}], "anyOf": 3, "enum": 1, "$ref": []}, "[1]", [1]),
        ({}, "plain", "plain"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_values_are_typed_by_the_schema_and_stay_strings_if_that_fails(schema, text, value):
    definitions = {"zip": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    assert typed(schema, text, **{"$defs": definitions}) == value


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen-xml", CALL),
        ("qwen-xml", FUNCTION),
        ("qwen-xml", f"{FUNCTION}\n</tool_call>"),
        ("qwen-xml", '<tool_call><function=f>{"n": 1}</function></tool_call>'),
        ("glm", "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1}\n</tool_call>'),
        ("hermes", CALL.removesuffix("</tool_call>")),
        ("smollm2", CALL),
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}'),
        ("llama3", '\n{"type": "function", "name": "f", "parameters": {"n": 1}}'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}'),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]'),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"n": 1}'),
        ("harmony", '<|channel|>analysis to=functions.f code<|message|>{"n": 1}<|call|>'),
        ("harmony", '<|channel|>commentary to=functions.f<|channel|>commentary {"n": 1}'),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_variants_that_models_write_are_calls(name, output, kind):
    assert read(name, output, kind) == Result(calls=MADE)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen-xml", f"Write {FUNCTION}"),
        ("qwen-xml", FUNCTION.replace("=f", "=other")),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("llama3", '{"name": "Ada"}'),
        ("llama3", 'Like {"name": "f", "parameters": {}}'),
        ("hermes", "\n Mind the <think> tag.\n"),
    ],
)
def test_what_is_no_call_is_text(name, output):
    assert read(name, output) == Result(content=output)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("hermes", "Use <tool_call> tags."),
        ("hermes", '<tool_call>{"name": "f", "n": 1}</tool_call>'),
        ("qwen-xml", "<tool_call>\n<function f>\n</tool_call>"),
        ("glm", "<tool_call>is a tag"),
        ("harmony", "No header."),
    ],
)
def test_malformed_markup_is_delivered_as_text_counted_and_logged(name, output):
    with capture_logs() as logs:
        assert read(name, output) == Result(content=output, malformed=1)
    assert [x["request_id"] for x in logs] == ["job"]


def test_broken_arguments_are_delivered_unrepaired_and_counted():
    result = read("hermes", '<tool_call>{"name": "f", "arguments": {"n": [1</tool_call>')
    assert result == Result(calls=[["f", '{"n": [1']], malformed=1)


def test_an_empty_list_is_no_call():
    assert read("smollm2", "<tool_call>[]</tool_call>") == Result()


def test_a_call_to_an_undeclared_tool_is_delivered_and_counted():
    result = read("hermes", CALL.replace('"f"', '"x"'))
    assert result == Result(calls=[["x", '{"n": 1}']], undeclared=1)


def test_a_call_in_reasoning_that_never_closes_is_a_call():
    assert read("hermes", f"<think>Hm.\n{CALL}") == Result("Hm.", calls=MADE)
    assert read("qwen-xml", f"Hm.\n{FUNCTION}", prompt="<think>\n") == Result("Hm.", calls=MADE)


def test_any_other_call_in_reasoning_is_only_reasoning():
    assert read("hermes", f"<think>{CALL} No.</think>Hi") == Result(f"{CALL} No.", "Hi")
    assert read("hermes", f"<think>{CALL}", cut_off=True) == Result(CALL)
    for thought in (CALL.replace('"f"', '"x"'), CALL[:45]):
        assert read("hermes", f"<think>{thought}") == Result(thought)
    assert read("hermes", f"<think>{CALL[:22]}</think>Hi") == Result(CALL[:22], "Hi")


def test_reasoning_streams_and_is_counted():
    reader = start("hermes", "added")
    assert push(reader, "hermes", "<think>a", "added") == [Reasoning(0, "a")]
    assert reader.sink.in_reasoning
    assert push(reader, "hermes", "</think>b", "added") == [Text(0, "b")]
    assert (reader.sink.in_reasoning, reader.reasoning_tokens) == (False, 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("prompt", "result"),
    [
        ("", Result(content="\na</think>b")),
        ("<think>\n", Result("a", "b")),
        ("<think>\nSo far", Result("\na", "b")),
        ("<think>\n\n</think>\n\n", Result(content="a</think>b")),
        ("<think>x</think>So far", Result(content="\na</think>b")),
        ("The tag <think> is", Result(content="\na</think>b")),
        (f"<think>{TURN}", Result(content="\na</think>b")),
    ],
)
def test_the_prompt_says_whether_reasoning_is_open(prompt, result, kind):
    assert read("hermes", "\na</think>b", kind, prompt=prompt, tools=()) == result


@pytest.mark.parametrize("kind", KINDS)
def test_harmony_channels_are_reasoning_and_answer(kind):
    rest = "a<|end|><|start|>assistant<|channel|>final<|message|>b"
    opener = "<|channel|>analysis<|message|>"
    assert read("harmony", opener + rest, kind) == Result("a", "b")
    assert read("harmony", rest, kind, prompt=f"<|start|>assistant{opener}") == Result("a", "b")
    assert read("harmony", " b", kind, prompt=opener + rest) == Result(content=" b")
    assert read("harmony", opener + rest[:-15], kind, cut_off=True) == Result("a")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", HEADED)
def test_headers_tell_reasoning_text_and_calls_apart(name, kind):
    dialect = DIALECTS[name]
    thought, said, between = dialect.thinking.opener, dialect.answer_header, dialect.calls.between
    messages = [f"{thought}a", f"{dialect.headers.commentary}b", *[written(name, n=1)] * 2]
    output = between.join(messages) + dialect.thinking.closer
    assert read(name, output, kind) == Result("a", "b", MADE * 2)
    assert read(name, f"a{between}{said} b", kind, prompt=thought) == Result("a", " b")
    assert read(name, " b", kind, prompt=f"{thought}a{between}{said}So") == Result(content=" b")
    assert read(
        name, f"{thought}a{between}{said[:-1] * (kind == 'text')}", kind, cut_off=True
    ) == Result("a")
    assert read(name, "No header.", kind) == Result(content="No header.", malformed=1)


def test_harmony_that_reasons_again_is_sent_to_its_answer():
    opener = DIALECTS["harmony"].thinking.opener
    reader, tokenizer = start("harmony", prompt=opener), tokenizer_for("harmony")
    push(reader, "harmony", tokenizer.decode(reader.end_reasoning()) + opener)
    assert tokenizer.decode(reader.end_reasoning()).endswith("final<|message|>")


def test_stop_strings_apply_to_the_answer_only():
    assert read("hermes", "<think>a n</think>b n c", stop=(" n",)) == Result("a n", "b")
    assert read("hermes", f"s{CALL}", stop=('"n"', "so")) == Result(content="s", calls=MADE)
    assert read("hermes", f"a stop {CALL}", stop=("stop",)) == Result(content="a ")


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("options", [{"tools": ()}, {"tool_choice": "none"}])
def test_without_tools_call_markup_is_plain_text(name, options):
    output = written(name, n=1).removesuffix("<|call|>")
    assert read(name, output, "special", **options) == Result(content=output)


@pytest.mark.parametrize("name", INLINE)
def test_a_constrained_answer_is_never_markup(name):
    answer = json.dumps({"name": "f", "parameters": {"s": written(name, n=1) + "<think>"}})
    assert read(name, answer, constraint=JSON) == Result(content=answer)


def test_a_special_marker_is_matched_by_id_and_any_other_as_text():
    spelt = spell(tokenizer_for("hermes"), CALL)
    assert read("hermes", spelt, "special") == Result(content=CALL)
    assert read("hermes", spelt, "added") == Result(calls=MADE)


def test_a_special_token_in_an_answer_is_counted():
    assert read("hermes", f"a{TURN}b") == Result(content="ab", malformed=1)
    assert read("hermes", "a</think>", "special") == Result(content="a</think>", malformed=1)


def test_a_job_that_does_not_parse_gets_plain_text():
    output = f"<think>a</think>{CALL}\n"
    assert read("hermes", output + TURN, parses=False) == Result(content=output)


def test_call_ids_are_replayable_unique_and_of_one_length():
    tokenizer = tokenizer_for("hermes")

    def ids(job_id, choice):
        job = job_for(tokenizer)
        reader = OutputReader(DIALECTS["hermes"], tokenizer, job, choice=choice, job_id=job_id)
        return [x.id for x in push(reader, "hermes", CALL * 11) if isinstance(x, CallStart)]

    every = ids("a", 0) + ids("a", 1) + ids("b", 0)
    assert every[:11] == ids("a", 0)
    assert len(set(every)) == 33
    assert len(set(map(len, every))) == 1
