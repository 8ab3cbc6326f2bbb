import functools
import json
import mmap
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tailrace.protocol.jobs import Constraint, InputGrammar, Tool, ToolCall
from tailrace.worker.text.dialects.dialect import PairSyntax
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.grammar.custom_tools import input_error
from tailrace.worker.text.grammar.matcher import GrammarCompiler, GrammarError
from tailrace.worker.text.grammar.output import output_grammar
from tailrace.worker.text.grammar.schemas import json_rule, make_enforceable
from tests.worker.text.dialects.support import KINDS, encode, job_for, read, start, tokenizer_for


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


STRING, INTEGER = {"type": "string"}, {"type": "integer", "minimum": -5, "maximum": 500}
NODE = record(["v"], v=INTEGER, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
SCHEMAS = {
    "edit": record(["path"], path=STRING, line=INTEGER, all={"type": "boolean"}, x={}),
    "edit_more": record(
        unit={"enum": ["c", "cm", "10", " é\n", None]},
        note={"type": ["string", "null"]},
        zip={"type": "string", "pattern": "^[0-9]{5}$"},
        size={"anyOf": [{"const": "null"}, {"type": "number"}, {"type": "null"}]},
    ),
    "tree.walk": record(
        root={"$ref": "#/$defs/node"},
        tags={"type": "array", "items": STRING, "minItems": 1, "maxItems": 3},
        either={"anyOf": [STRING, {"type": "array", "items": INTEGER}]},
    )
    | {"$defs": {"node": NODE}},
    "pick": {"anyOf": [record(a=INTEGER), record(**{"b c": STRING})]},
    "counts": {"type": "object", "additionalProperties": INTEGER},
    "ping": record(),
}
VALIDATORS = {name: jsonschema.Draft202012Validator(schema) for name, schema in SCHEMAS.items()}
STRICT = tuple(Tool(name, parameters=schema, strict=True) for name, schema in SCHEMAS.items())
ANSWER = record(name=STRING)
JSON = Constraint("json", ANSWER, "response_format")
ODD = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
EDIT = ToolCall("abcdefghi", "edit", json.dumps({"path": "  ü😀 <b>\n"}, ensure_ascii=False))

every_dialect = pytest.mark.parametrize("name", DIALECTS)
every_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def grammars_for(name, kind):
    tokenizer = tokenizer_for(name, kind)
    return GrammarCompiler(tokenizer, tokenizer.size, [tokenizer.eos_id])


def grammar(name, kind="special", answer=None, **options):
    tokenizer = tokenizer_for(name, kind)
    return output_grammar(DIALECTS[name], tokenizer, job_for(tokenizer, **options), answer)


def allows(name, kind, source, output):
    tokenizer = tokenizer_for(name, kind)
    ids = encode(tokenizer, output) if isinstance(output, str) else output
    try:
        grammars_for(name, kind).matcher(source).consume([*ids, tokenizer.eos_id])
    except GrammarError:
        grammars_for(name, kind).matcher(source)  # It is the output that must be at fault.
        return False
    return True


def walk(name, kind, source, seed):
    """Draws allowed tokens, and often a whole marker, until the grammar may end."""
    rng = random.Random(seed)
    dialect, tokenizer = DIALECTS[name], tokenizer_for(name, kind)
    matcher = grammars_for(name, kind).matcher(source)
    phrases = [*dialect.markers, dialect.thinking.opener, *'""""""}],:\n', "null", "12", "é"]
    phrases += ["\\n", "\\nEND"]
    if isinstance(pairs := dialect.calls.named and dialect.calls.named.arguments, PairSyntax):
        phrases += [pairs.end, dialect.calls.closer] * 4
    phrases = [encode(tokenizer, phrase) for phrase in phrases]
    ids, wanted = [], []
    while len(ids) < 5000:
        mask = int.from_bytes(matcher.mask(), "little")
        assert mask, (matcher.error, tokenizer.decode(ids))
        if mask >> tokenizer.eos_id & 1 and (
            mask.bit_count() == 1 or rng.random() < 0.2 + len(ids) / 500
        ):
            return ids
        mask &= ~(1 << tokenizer.eos_id)
        if not (wanted and mask >> wanted[0] & 1):
            fitting = [phrase for phrase in phrases if mask >> phrase[0] & 1]
            if fitting and rng.random() < 0.6:
                wanted = list(rng.choice(fitting))
            else:
                wanted = [rng.choice([id for id in range(tokenizer.size) if mask >> id & 1])]
        ids.append(wanted.pop(0))
        matcher.consume(ids[-1:])
    pytest.fail(f"The walk does not end: {tokenizer.decode(ids)}")


def walks(name, kind, count, answer=None, **options):
    source = grammar(name, kind, answer, **options)
    for seed in range(count):
        ids = walk(name, kind, source, f"{name}{kind}{seed}")
        print(repr(tokenizer_for(name, kind).decode(ids)))
        result = read(name, ids, kind, **options)
        assert not result.open
        for tool, arguments in result.decoded:
            VALIDATORS[tool].validate(arguments)
        yield result


def thought(name, text="hm"):
    thinking = DIALECTS[name].thinking
    return thinking.opener + text + thinking.closer + thinking.gap


def calls(name, *made):
    """Without Harmony's last token, which stops the choice."""
    return DIALECTS[name].write_calls(made).removesuffix("<|call|>")


def final(name, text):
    return DIALECTS[name].answer_header + text


@every_dialect
@every_kind
def test_forced_calls_are_read_back_valid_and_without_content(name, kind):
    for result in walks(name, kind, 5, tools=STRICT, tool_choice="required"):
        assert result.calls
        assert (result.content, result.malformed) == ("", 0)


@every_dialect
@every_kind
def test_any_call_amid_free_text_is_valid_and_single_if_asked(name, kind):
    for result in walks(name, kind, 4, tools=STRICT, parallel_calls=False):
        assert len(result.calls) <= 1


@every_dialect
@every_kind
def test_with_tools_and_a_constraint_output_is_a_call_or_a_valid_answer(name, kind):
    for result in walks(name, kind, 3, json_rule(ANSWER), tools=STRICT, constraint=JSON):
        if result.calls:
            assert result.content == ""
        else:
            jsonschema.Draft202012Validator(ANSWER).validate(json.loads(result.content))


@every_dialect
def test_an_answer_that_starts_with_white_space_keeps_it(name):
    options = {"tools": (), "constraint": Constraint("regex", "", "regex")}
    prompt = DIALECTS[name].thinking.opener
    for result in walks(name, "special", 2, r"/\n\n a\n/", prompt=prompt, **options):
        assert re.fullmatch(r"\n\n a\n", result.content)


@every_dialect
@every_kind
def test_the_grammar_allows_what_the_dialect_writes(name, kind):
    dialect = DIALECTS[name]
    made = [EDIT] * (1 if dialect.calls.single else 2)
    reasoning = thought(name) * dialect.reasons
    for choice in ("auto", "required"):
        source = grammar(name, kind, tools=STRICT, tool_choice=choice)
        assert allows(name, kind, source, reasoning + calls(name, *made))
        assert allows(name, kind, source, calls(name, *made))
        assert allows(name, kind, source, reasoning + final(name, "Hi 😀")) == (choice == "auto")
        assert not allows(name, kind, source, calls(name, ToolCall("abcdefghi", "edit", "{}")))


@every_dialect
def test_only_allowed_tools_may_be_called(name):
    source = grammar(name, tools=STRICT, allowed_tools=("ping",))
    assert allows(name, "special", source, calls(name, ToolCall("abcdefghi", "ping", "{}")))
    assert not allows(name, "special", source, calls(name, EDIT))


@every_dialect
@every_kind
@pytest.mark.parametrize("tools", [(), STRICT[:1]])
def test_reasoning_can_be_ended_by_force_at_any_point(name, kind, tools):
    options = {"prompt": DIALECTS[name].thinking.opener, "tools": tools, "constraint": JSON}
    source = grammar(name, kind, json_rule(ANSWER), **options)
    tokenizer = tokenizer_for(name, kind)
    for reasoning in ["", "a", "a\n", "a <", "a </thi", "é[/TH"]:
        reader = start(name, kind, **options)
        ids = encode(tokenizer, reasoning) + reader.end_reasoning()
        ids += encode(tokenizer, (final(name, "") if tools else "") + '{"name": "x"}')
        assert allows(name, kind, source, ids)
        result = read(name, ids, kind, **options)
        assert (result.reasoning.strip(), result.content) == (reasoning.strip(), '{"name": "x"}')


@every_dialect
def test_non_strict_tools_under_auto_are_not_constrained(name):
    assert grammar(name, tools=(Tool("odd", parameters=ODD),)) is None
    assert grammar(name, tools=STRICT, tool_choice="none") is None


@every_dialect
@pytest.mark.parametrize("steering", [{"tool_choice": "required"}, {"parallel_calls": False}])
def test_a_logged_schema_that_cannot_compile_allows_any_object(name, steering):
    source = grammar(name, tools=(Tool("odd", parameters=ODD),), **steering)
    call = ToolCall("abcdefghi", "odd", '{"a": [1, 1], "b": "x"}')
    assert allows(name, "special", source, calls(name, call))


def test_white_space_is_bounded():
    source = grammar("hermes", tools=STRICT, tool_choice="required")
    call = '<tool_call>\n{"name": "edit", "arguments": {%s"path": ""}}\n</tool_call>'
    assert allows("hermes", "special", source, call % " ")
    assert not allows("hermes", "special", source, call % (" " * 100))
    assert not allows("hermes", "special", source, thought("hermes") + "\n" * 9 + call % "")


def test_a_bare_function_is_held_to_its_schema():
    source = grammar("qwen-xml", tools=STRICT)
    call = "Now:\n<function=edit>\n%s</function>\n</tool_call>"
    assert allows("qwen-xml", "special", source, call % "<parameter=path>\na\n</parameter>\n")
    assert not allows("qwen-xml", "special", source, call % "")


def test_llama_may_answer_in_json_beside_strict_tools():
    assert allows("llama3", "special", grammar("llama3", tools=STRICT), '{"city": "Oslo"}')


INPUT = record(input=STRING)
# A syntax, a definition, a pattern for all that it allows, and some of that.
INPUTS = {
    "lines": (
        "lark",
        r"""start: "BEGIN" LF entry+ "END" LF?  // The lexer must not take LF for part of a line.
        entry: "+" /(.*)/ LF -> line
             | ("@@" | "@@ " /.+/) LF
        %import common.LF""",
        r"BEGIN\n(\+.*\n|@@( .+)?\n)+END\n?",
        ['BEGIN\n@@\n+\n+\tsay("é\\n") </b> \x1b\n@@ f\nEND\n', "BEGIN\n+\nEND"],
    ),
    "anything": ("lark", "start: CODE\nCODE: /[\\s\\S]+/", r"(?s).+", ['a\n<b c="\\">\n', "\n"]),
    "nested": (
        "lark",
        r"""?start: "(" start ("," start)~0..2 ")" | ESCAPED_STRING | note | "nil"i | "0".."9"
        note: /#[^\n]*/ NL
        %import common (ESCAPED_STRING, WS_INLINE)
        %import common.LF -> NL
        %ignore WS_INLINE""",
        r'(?i)([ \t(),0-9]|nil|#.*\n|"(\\.|[^"\\\n])*")+',
        ['( "a\\"b" ,\t(NiL), #x"\n ) ', "7"],
    ),
    "regex": (
        "regex",
        r'^(?P<n>\d{2})/(?i:[x"\\]+?|)[\t\n]$',
        r'[0-9]{2}/[xX"\\]*[\t\n]',
        ['12/X"\\\n', "00/\t"],
    ),
    "optional": ("regex", "a*", "a*", ["", "aa"]),
}


def custom(syntax, definition):
    return Tool("custom", parameters=INPUT, grammar=InputGrammar(syntax, definition))


def custom_call(name, text):
    arguments = json.dumps({"input": text}, ensure_ascii=False)
    return calls(name, ToolCall("abcdefghi", "custom", arguments))


@every_dialect
@pytest.mark.parametrize("kind", ["special", "text"])
@pytest.mark.parametrize("case", INPUTS)
def test_a_custom_tools_input_is_held_to_its_grammar_and_read_back(name, kind, case):
    syntax, definition, pattern, examples = INPUTS[case]
    tools = (custom(syntax, definition), Tool("odd", parameters=ODD))
    source = grammar(name, kind, tools=tools)
    for text in examples:
        assert allows(name, kind, source, custom_call(name, text))
        result = read(name, custom_call(name, text), kind, tools=tools)
        assert result.decoded == [("custom", {"input": text})]
    assert allows(name, kind, source, custom_call(name, "END")) == (case == "anything")
    assert allows(name, kind, source, final(name, "No call."))
    assert allows(name, kind, source, calls(name, ToolCall("abcdefghi", "odd", '{"b": 1}')))

    options = {"tools": tools[:1], "tool_choice": "required", "parallel_calls": False}
    ids = walk(name, kind, grammar(name, kind, **options), name + kind)
    ((_, arguments),) = read(name, ids, kind, **options).decoded
    assert re.fullmatch(pattern, arguments["input"])


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", "start: missing", "missing"),
        ("lark", 'start: %json {"type": "string"}', "%json"),
        ("lark", 'start: T\nT: /a+/ & ~"aa"', "&"),
        ("lark", "start: /a b/x", "(?x)"),
        ("lark", 'start: "a"' + " " * 2**16, "too large"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a\\", "unclosed"),
    ],
    ids=lambda value: value[:20],
)
def test_an_input_grammar_that_cannot_be_enforced_has_a_cause(syntax, definition, cause):
    assert cause in input_error(tokenizer_for("hermes"), None, InputGrammar(syntax, definition))


@functools.cache
def codex_grammar(start, end):
    """As the real program has it."""
    from codex_cli_bin import bundled_codex_path

    with bundled_codex_path().open("rb") as file:
        program = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    at = program.find(start)
    return program[at : program.find(end, at) + len(end)].decode()


@every_dialect
def test_codex_can_write_a_patch_and_a_script_but_no_broken_patch(name):
    patcher = codex_grammar(b"start: begin_patch hunk+ end_patch\n", b"common.LF")
    source = grammar(name, tools=(custom("lark", patcher),))
    patch = (
        '*** Begin Patch\n*** Add File: é.py\n+print("a\\n")\n+\n*** Delete File: b\n'
        "*** Update File: c\n*** Move to: d\n@@ def f():\n \n-\tx\n+<p>\n@@\n+y\n*** End Patch"
    )
    for ending in ("", "\n"):
        assert allows(name, "special", source, custom_call(name, patch + ending))
    assert not allows(name, "special", source, custom_call(name, patch.replace("+y", "y")))
    assert not allows(name, "special", source, custom_call(name, patch.removesuffix("Patch")))

    source = grammar(name, tools=(custom("lark", codex_grammar(b"start: pragma", b"]+/")),))
    assert allows(name, "special", source, custom_call(name, '// @exec: {}\ntext("a");\n'))


@pytest.mark.parametrize(
    ("call", "valid"),
    [
        ("edit(path='a \\'b\\'', all=True, x=None)", True),
        ('edit(path="a", all=true, x=null)', True),
        ("edit_more(unit='cm', note=None, zip=\"10115\", size=None)", True),
        ("edit(path=None)", False),
        ("edit(path='a', line=True)", False),
        ("edit_more(unit='km', note=None, zip=\"10115\", size=None)", False),
        ("edit_more(unit='cm', note=None, zip='x', size=None)", False),
    ],
)
def test_lfm2_may_write_a_valid_value_as_python_or_as_json(call, valid):
    source = grammar("lfm2", tools=STRICT, tool_choice="required")
    assert (
        allows("lfm2", "special", source, f"<|tool_call_start|>[{call}]<|tool_call_end|>") == valid
    )


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"]
    path: Path
    flags: set[bool]
    sizes: dict[Literal["s", "m"], pydantic.conint(ge=0, le=9)]
    next: "Annotated[Branch | Leaf, pydantic.Field(discriminator='kind')]"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"]
    id: pydantic.UUID4


@every_dialect
def test_a_call_under_a_rewritten_schema_is_read_back_valid(name):
    Branch.model_rebuild()
    schema = Branch.model_json_schema() | {"type": "object"}
    assert not make_enforceable(schema, strict=True)
    tools = (Tool("tree", parameters=schema),)
    options = {"tools": tools, "tool_choice": "required", "parallel_calls": False}
    ids = walk(name, "special", grammar(name, **options), name)
    ((_, arguments),) = read(name, ids, "special", **options).calls
    Branch.model_validate_json(arguments)
