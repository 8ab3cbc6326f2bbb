"""The grammar of a choice's whole output. The parser reads back all that it allows.

Arguments that a dialect's own syntax cannot hold to their schema are written as JSON, which the
parser takes wherever arguments or a value may stand.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Tool
from tailrace.worker.text.dialects.dialect import (
    BraceSyntax,
    ChannelSyntax,
    Dialect,
    HeaderSyntax,
    KeywordSyntax,
    NamedCallSyntax,
    PairSyntax,
    TurnState,
    to_json,
)
from tailrace.worker.text.dialects.value_types import (
    ANNOTATIONS,
    argument_type,
    resolve,
    stated_types,
    value_type,
)
from tailrace.worker.text.grammar.custom_tools import input_rule
from tailrace.worker.text.grammar.lark import LarkBuilder, quote
from tailrace.worker.text.grammar.schemas import json_rule
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_SPACE = r"/[ \t\r\n]*/"
_ENVELOPE_START = rf'{_SPACE} "{{" {_SPACE} /"(name|arguments|parameters|type|id)"/'

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_BARE_KEY = re.compile(r"[\w$.@-]+")
_FREE_KEY = r"/[\w$.@-]{1,128}/"
_MAX_REPEATS = 64
_PYTHON_LITERALS = {
    "string": r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/""",
    "boolean": '"True" | "False"',
    "null": '"None"',
}


def output_grammar(
    dialect: Dialect, tokenizer: Tokenizer, job: Accepted, answer: str | None
) -> str | None:
    """`answer` is the right-hand side of a Lark rule. Returns `None` if all output is allowed."""
    if not job.parses:
        return answer and f"start: {answer}\n"
    turn, steering = TurnState.of(dialect, tokenizer, job), job.steering
    allowed = steering.allowed_tools or turn.tools
    tools = [tool for name, tool in turn.tools.items() if name in allowed]
    if turn.tools and not tools:
        raise RequestError("`tool_choice` names no tool that is in `tools`.", param="tool_choice")
    single = not steering.parallel_calls
    enforced = any(tool.grammar or turn.enforces(tool) for tool in tools)
    limited = len(tools) < len(turn.tools) or single or enforced
    if answer is None and not (tools and limited):
        return None
    return _OutputRules(LarkBuilder(tokenizer), dialect, turn, tools, answer, single).source()


class _OutputRules:
    def __init__(
        self,
        lark: LarkBuilder,
        dialect: Dialect,
        turn: TurnState,
        tools: list[Tool],
        answer: str | None,
        single: bool,
    ) -> None:
        self._lark = lark
        self._dialect = dialect
        self._syntax = syntax = dialect.calls
        self._named = syntax.written
        self._turn = turn
        self._answer = answer and lark.rule(answer)
        self._single = single or syntax.single
        self._arguments = {
            tool.name: input_rule(lark, self._named, tool.grammar)
            if tool.grammar
            else _arguments_rule(lark, self._named, tool, enforced=turn.enforces(tool))
            for tool in tools
        }

    def source(self) -> str:
        lark, thinking, stage = self._lark, self._dialect.thinking, self._turn.stage
        if channels := self._dialect.channels:
            return lark.source(self._messages(channels))
        if headers := self._dialect.headers:
            return lark.source(self._headed_messages(headers))
        if self._turn.forced:
            gap = r"/\n{1,3}/?"
        else:
            gap = lark.literal(thinking.gap) if self._answer else ""
        reasoned = f"{lark.until(thinking.closer.strip())} {gap} {self._body()}"
        if stage == "reasoning":
            return lark.source(reasoned)
        if stage == "reasoned" and self._turn.forced:
            return lark.source(f"{gap} {self._body()}")
        if stage != "fresh":
            return lark.source(self._body())
        unreasoned = self._body(not_start=f"{_SPACE} {quote(thinking.opener)}")
        if not self._dialect.reasons:
            return lark.source(unreasoned)
        openers = map(
            lark.literal, dict.fromkeys([thinking.opener, thinking.lead + thinking.opener])
        )
        return lark.source(f"{lark.either(openers)} {reasoned} | {unreasoned}")

    def _body(self, not_start: str = "") -> str:
        """All that follows the reasoning."""
        lark, syntax, named = self._lark, self._syntax, self._named
        if not self._arguments:
            return self._answer or ""
        opener = syntax.opener.strip()
        first = syntax.opener.removeprefix(opener) + self._before()
        calls = self._calls()
        options = [f"{lark.literal(opener + first)} {calls}"]
        unmarked = [calls] if syntax.unmarked else []
        if self._turn.forced:
            return lark.either(options + unmarked)
        if self._answer:  # Only its opener can tell a call from an answer in JSON.
            return lark.either([*options, self._answer])

        if syntax.unmarked:
            not_start = " | ".join(filter(None, [not_start, _ENVELOPE_START]))
        alone = named.before if named and named.stands_alone else ""
        opened = lark.until(opener, [alone], not_start)
        options = [lark.text([opener, alone], not_start), f"{opened} {lark.literal(first)} {calls}"]
        if alone:
            options.append(f"{lark.until_line(alone, [opener], not_start)} {calls}")
        if syntax.listed:
            options.append(f"{opened} {lark.literal('[]' + syntax.closer)}")
        return lark.either(options + unmarked)

    def _before(self) -> str:
        return "[" if self._syntax.listed else self._named.before if self._named else ""

    def _calls(self) -> str:
        """From the first call's name, or its envelope, to the end of the turn."""
        lark, syntax = self._lark, self._syntax
        call = lark.either(self._call(name) for name in self._arguments)
        closer = lark.literal("]" * syntax.listed + syntax.closer)
        if syntax.listed:
            calls = f'{call} (", " {call})* {closer}'
        elif syntax.grouped:
            calls = f"{call} ({lark.literal(syntax.between + self._before())} {call})* {closer}"
        else:
            # Models that share a syntax differ in whether a call starts a line.
            gaps = dict.fromkeys([syntax.between, syntax.between.removesuffix("\n")])
            again = lark.either(lark.literal(gap + syntax.opener + self._before()) for gap in gaps)
            calls = f"{call} {closer} ({again} {call} {closer})*"
        # Some models end the last call's line. If that could only lead to a call, they would loop.
        newline = '"\\n"?' if syntax.between == "\n" and not syntax.grouped else ""
        return lark.rule(f"{f'{call} {closer}' if self._single else calls} {newline}")

    def _call(self, name: str) -> str:
        lark, named, arguments = self._lark, self._named, self._arguments[name]
        if named is None:
            return f'{quote(self._syntax.envelope_head(name))} {arguments} "}}"'
        head = lark.literal(name + named.after)
        if named.writes_id:
            id = "/[a-zA-Z0-9]{9}/"
            head = f"{lark.literal(name + named.id_marker)} {id} {lark.literal(named.after)}"
        elif named.namespace:
            id = lark.terminal(f"{quote(named.numbered(name, ''))} /[0-9]{{1,6}}/")
            head = f"{id} {lark.literal(named.after)}"
        return f"{head} {arguments} {lark.literal(named.end)}"

    def _messages(self, channels: ChannelSyntax) -> str:
        """The token that ends the last message is a stop token, so it is left to the engine."""
        lark, thinking, turn = self._lark, self._dialect.thinking, self._turn
        breaks = [channels.start, channels.channel, channels.call, channels.finish]
        ended = f"{lark.until(channels.end, breaks)} {lark.literal(thinking.gap)}"
        answer = self._answer or lark.text([channels.end, *breaks])
        if turn.stage == "answering" and not turn.forced:
            return answer

        def header(channel: str) -> str:
            return channels.channel + channel + channels.message

        typed = f"commentary {channels.constrain}json"
        options = []
        for name, arguments in self._arguments.items():
            heads = [f" to=functions.{name}{header(x)}" for x in (typed, "commentary json")]
            heads.append(header(f"commentary to=functions.{name} {channels.constrain}json"))
            options.append(f"{lark.either(map(lark.literal, heads))} {arguments}")
        if not turn.forced:
            if options and not self._answer:
                preamble = f"{lark.literal(header('commentary'))} {ended}"
                options.append(f"{preamble} {lark.either(options)}")
            options.append(f"{lark.literal(header('final'))} {answer}")
        last = lark.either(options)
        if turn.stage == "fresh":
            return f"({lark.literal(thinking.opener)} {ended})? {last}"
        if turn.stage == "reasoning":
            return f"{ended} {last}"
        return f"{lark.literal(channels.end + thinking.gap)} {last}"

    def _headed_messages(self, headers: HeaderSyntax) -> str:
        """As `_messages`, with fixed headers. A model may end its last message before it stops."""
        lark, syntax, thinking, turn = self._lark, self._syntax, self._dialect.thinking, self._turn
        end, start = lark.rule(lark.literal(thinking.closer)), lark.literal(thinking.gap)
        ended = lark.until(thinking.closer, [thinking.gap])
        options, calls = [], ""
        if self._arguments:
            opener, closer = syntax.opener + self._before(), lark.literal(syntax.closer)
            call = lark.either(
                f"{lark.literal(headers.of_call(name) + opener)} {self._call(name)} {closer}"
                for name in self._arguments
            )
            more = "" if self._single else f"({end} {start} {call})*"
            options.append(calls := lark.rule(f"{call} {more} {end}?"))
        then_calls = f"({start} {calls})?" if calls else ""
        text = self._answer or lark.either(
            [lark.text([thinking.closer, thinking.gap]), f"{ended} {then_calls}"]
        )
        if turn.stage == "answering":
            return f"{end} {start} {calls}" if turn.forced else text
        if not turn.forced:
            says = [headers.answer] if self._answer else {headers.answer, headers.commentary}
            options.append(f"{lark.either(map(lark.literal, sorted(says)))} {text}")
        last = lark.either(options)
        if turn.stage == "reasoning":
            return f"{ended} {start} {last}"
        return f"({lark.literal(thinking.opener)} {ended} {start})? {last}"


class _Inexpressible(Exception):
    """The dialect's own syntax cannot be held to the schema."""


def _arguments_rule(
    lark: LarkBuilder, named: NamedCallSyntax | None, tool: Tool, *, enforced: bool
) -> str:
    schema, as_json = _enforceable(tool) if enforced else (_ANY_OBJECT, json_rule(_ANY_OBJECT))
    with contextlib.suppress(_Inexpressible, RequestError, RecursionError):
        match named and named.arguments:
            case PairSyntax() as pairs:
                return _pairs(lark, pairs, schema)
            case BraceSyntax(mark):
                return _BraceRules(lark, mark, schema).value(schema)
            case KeywordSyntax(python):
                return _keyword_arguments(lark, schema, python=python)
    return lark.rule(as_json)


def _enforceable(tool: Tool) -> tuple[dict[str, Any], str]:
    schema = _NO_ARGUMENTS if tool.parameters is None else tool.parameters
    try:
        if "object" not in stated_types(schema, "object"):
            raise RequestError("The keyword `type` of its parameters must be `object`.")
        schema = {**schema, "type": "object"}
        return schema, json_rule(schema)
    except RequestError as error:
        if tool.strict:
            message = f"The tool `{tool.name}` cannot be strict. {error}"
            raise RequestError(message, param="tools", code="invalid_schema") from error
        return _ANY_OBJECT, json_rule(_ANY_OBJECT)


def _pairs(lark: LarkBuilder, pairs: PairSyntax, root: dict[str, Any]) -> str:
    schema = _referred(root)
    members = _members(schema)
    if members is None:
        tail = _pair_value(lark, pairs, root, "", schema.get("additionalProperties", True))
        return lark.rule(f"({lark.literal(pairs.key)} {_FREE_KEY} {tail})*")
    items = []
    for key, part, required in members:
        if not _BARE_KEY.fullmatch(key):
            raise _Inexpressible
        pair = f"{lark.literal(pairs.key + key)} {_pair_value(lark, pairs, root, key, part)}"
        items.append(lark.rule(pair) + ("" if required else "?"))
    return lark.rule(" ".join(items))


def _pair_value(
    lark: LarkBuilder, pairs: PairSyntax, root: dict[str, Any], key: str, schema: Any
) -> str:
    """All that follows a key."""
    allowed = argument_type(root, key)
    raw = lark.literal(pairs.value + pairs.frame)
    typed = lark.literal((pairs.json_value or pairs.value) + pairs.frame)
    end = pairs.frame + pairs.end
    options = [
        f"{typed} {lark.literal('null' + end)}" if x is None else f"{raw} {lark.literal(x + end)}"
        for x in allowed.choices
    ]
    if allowed.free:
        options = [f"{raw} {lark.until(pairs.end)}"]
    elif not pairs.json_value and _keywords(schema) == {"type"} and allowed.types == {"boolean"}:
        # Some templates print them as Python does, and their models follow.
        options.append(f"{raw} ({_PYTHON_LITERALS['boolean']}) {lark.literal(end)}")
    if allowed.needs_json or (allowed.free and pairs.json_value and allowed.types != {"string"}):
        options.append(f"{typed} {_json(lark, schema, root)} {lark.literal(end)}")
    return f"{lark.either(options)} {lark.literal(pairs.gap)}"


def _keyword_arguments(lark: LarkBuilder, root: dict[str, Any], *, python: bool) -> str:
    def value(part: Any) -> str:
        return lark.either([_json(lark, part, root), *(_in_python(part, root) if python else [])])

    schema = _referred(root)
    members = _members(schema)
    if members is None:
        pair = f'{_FREE_KEY} "=" {value(schema.get("additionalProperties", True))}'
        return lark.rule(f'({pair} (", " {pair})*)?')
    if not all(_BARE_KEY.fullmatch(key) for key, _, _ in members):
        raise _Inexpressible
    pairs = [(f"{quote(key + '=')} {value(part)}", required) for key, part, required in members]
    return _joined(lark, pairs, ", ")


def _in_python(schema: Any, root: dict[str, Any]) -> list[str]:
    """Valid values that Python spells otherwise than JSON, where it is plain which those are."""
    if choices := value_type(schema, root).choices:
        return [quote(repr(choice)) for choice in choices]
    if (keywords := _keywords(schema)) == set():
        return list(_PYTHON_LITERALS.values())
    if keywords == {"anyOf"}:
        return [literal for part in schema["anyOf"] for literal in _in_python(part, root)]
    kinds = stated_types(schema) if keywords == {"type"} else []
    return [literal for kind, literal in _PYTHON_LITERALS.items() if kind in kinds]


class _BraceRules:
    def __init__(self, lark: LarkBuilder, mark: str, root: dict[str, Any]) -> None:
        self._lark = lark
        self._mark = mark
        self._root = root
        self._recursive: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        lark = self._lark
        if (keywords := _keywords(schema)) is None:
            raise _Inexpressible
        if not keywords:
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            return self._once("", {"type": kinds})
        kind = schema.get("type")
        if keywords == {"$ref"} or (schema is self._root and keywords == {"$ref", "type"}):
            target = resolve(schema["$ref"], self._root)
            if schema is not self._root or _is_object(target):
                return self._once(schema["$ref"], target)
        if keywords == {"anyOf"}:
            return lark.either([self.value(part) for part in schema["anyOf"]])
        if choices := value_type(schema, self._root).choices:
            return lark.either(self._constant(choice) for choice in choices)
        if isinstance(kind, list) and not keywords & {"enum", "const"}:
            return lark.either([self.value({**schema, "type": one}) for one in kind])
        if kind == "string" and keywords == {"type"}:
            return lark.rule(f"{lark.literal(self._mark)} {lark.until(self._mark)}")
        if kind == "object" and keywords <= _OBJECT_KEYWORDS:
            return self._object(schema)
        if kind == "array" and keywords <= _ARRAY_KEYWORDS:
            return self._array(schema)
        return _json(lark, schema, self._root)

    def _once(self, reference: str, schema: Any) -> str:
        """A rule that may refer to itself."""
        if reference not in self._recursive:
            name = self._recursive[reference] = self._lark.new_name()
            body = '""'  # A grammar must define every name, even one that it no longer uses.
            try:
                body = self.value(schema)
            finally:
                self._lark.define(name, body)
        return self._recursive[reference]

    def _constant(self, value: str | None) -> str:
        if value is None:
            return '"null"'
        return f"{self._lark.literal(self._mark)} {self._lark.literal(value + self._mark)}"

    def _object(self, schema: dict[str, Any]) -> str:
        lark = self._lark
        members = _members(schema)
        if members is None:
            pair = f'{_FREE_KEY} ":" {self.value(schema.get("additionalProperties", True))}'
            return lark.rule(f'"{{" ({pair} ("," {pair})*)? "}}"')
        pairs = []
        # The template sorts keys, so the model expects to.
        for key, part, required in sorted(members, key=lambda x: x[0].lower()):
            spelt = key if _BARE_KEY.fullmatch(key) else to_json(key)
            pairs.append((f"{quote(spelt + ':')} {self.value(part)}", required))
        return lark.rule(f'"{{" {_joined(lark, pairs, ",")} "}}"')

    def _array(self, schema: dict[str, Any]) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or max(least, most or 0) > _MAX_REPEATS:
            return _json(self._lark, schema, self._root)
        item = self.value(schema.get("items", True))
        more = f"{{{max(int(least) - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return self._lark.rule(f'"[" ({items}){"" if least else "?"} "]"')


def _joined(lark: LarkBuilder, items: list[tuple[str, bool]], comma: str) -> str:
    """The items in order, with commas between. Each comes with whether it is required."""
    starts, rest = [""], ""
    for body, required in reversed(items):
        item = lark.rule(body)
        starts = [f"{item} {rest}", *([] if required else starts)]
        rest = lark.rule(f"({quote(comma)} {item}){'' if required else '?'} {rest}")
    return lark.either(starts)


def _referred(root: dict[str, Any]) -> Any:
    return resolve(root["$ref"], root) if _keywords(root) == {"type", "$ref"} else root


def _members(schema: Any) -> list[tuple[str, Any, bool]] | None:
    """An object's keys, with their schemas and whether each is required. `None` if any will do."""
    if not _is_object(schema) or schema.keys() - ANNOTATIONS - _OBJECT_KEYWORDS:
        raise _Inexpressible
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not properties.keys() >= set(required):
        raise _Inexpressible
    if not properties and schema.get("additionalProperties") is not False:
        return None
    return [(key, part, key in required) for key, part in properties.items()]


def _is_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _keywords(schema: Any) -> set[str] | None:
    """Those that restrict a value, or `None` for `false` and for what is no schema."""
    if isinstance(schema, dict):
        return schema.keys() - ANNOTATIONS
    return set() if schema is True else None


def _json(lark: LarkBuilder, part: Any, root: dict[str, Any]) -> str:
    """JSON for a part of a schema. Its references need the whole schema to go with it."""
    if part is not root and '"$ref"' in to_json(part):
        part = {"anyOf": [_moved(part)], "$defs": {"root": _moved(root)}}
    return lark.rule(json_rule(part))


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return [_moved(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: x if key in ("const", "enum") else _moved(x) for key, x in value.items()}
    if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved
