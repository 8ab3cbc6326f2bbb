"""A job's constraints: resolved when it is accepted, and a matcher for each choice when it runs."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from urllib.parse import quote

from msgspec.structs import replace

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Constraint, Tool
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.text.dialects.value_types import stated_types
from tailrace.worker.text.grammar.custom_tools import input_error
from tailrace.worker.text.grammar.matcher import GrammarError, GrammarMatcher
from tailrace.worker.text.grammar.output import output_grammar
from tailrace.worker.text.grammar.schemas import Omission, json_rule, make_enforceable
from tailrace.worker.text.grammar.validation import (
    TOO_COMPLEX,
    compile_error,
    is_simple,
    one_request,
)
from tailrace.worker.utils.budget import checkpoint

_SIMPLE_RULES = 2000
_REPORT_LENGTH = 1000  # Characters. A proxy may take no more than 4 KiB of headers in all.


@one_request()
def resolve_constraints(job: Accepted, model: ServedModel) -> Accepted:
    """The job with only what can be enforced, so that no later worker has to decide that again.

    Its schemas are rewritten in place. Raises `RequestError` for what may not be left out.
    """
    steering, constraint = job.steering, job.steering.constraint
    unenforced = []
    if constraint and constraint.kind == "json" and isinstance(constraint.value, dict):
        strict, closed = constraint.strict, constraint.closed
        for omission in make_enforceable(constraint.value, strict=strict, closed=closed):
            if strict:
                raise omission.refusal(constraint.param)
            unenforced.append(constraint.param + omission.fragment)
    elif constraint and constraint.kind == "regex" and isinstance(constraint.value, str):
        pattern = _escape_pattern(constraint.value, constraint.param, ascii_digits=True)
        steering = replace(steering, constraint=replace(constraint, value=pattern))
    tools, allowed = [], set(steering.allowed_tools)
    for tool in job.tools:
        if steering.tool_choice != "none" and (not allowed or tool.name in allowed):
            tool, fragments = _resolve_tool(tool, steering.tool_choice == "required", model)
            unenforced += [f"tools/{quote(tool.name, safe='')}{x}" for x in fragments]
        tools.append(tool)
    job = replace(job, steering=steering, tools=tuple(tools), unenforced=_shorten(unenforced))
    _check(job, model)
    return job


def _resolve_tool(tool: Tool, forced: bool, model: ServedModel) -> tuple[Tool, list[str]]:
    if tool.grammar:
        named = model.template.dialect.calls.written
        if not (cause := input_error(model.tokenizer, named, tool.grammar)):
            return tool, []
        if tool.strict or forced:
            message = f"The grammar of the tool `{tool.name}` cannot be enforced: {cause}"
            raise RequestError(message, param="tools", code="invalid_constraint")
        # An agent sends it on every turn, so a refusal would fail them all.
        return replace(tool, grammar=None), ["#grammar"]
    if (schema := tool.parameters) is None or not (tool.strict or forced):
        return tool, []
    stated, schema["type"] = stated_types(schema, "object"), "object"
    omissions = make_enforceable(schema, strict=tool.strict)
    if "object" not in stated:
        omissions.insert(0, Omission(("type",), "it must be `object`"))
    if omissions and tool.strict:
        raise omissions[0].refusal("tools", f"The tool `{tool.name}` cannot be strict. ")
    return tool, [omission.fragment for omission in omissions]


def _shorten(names: Sequence[str]) -> tuple[str, ...]:
    """As many as fit in a header, and then `...`."""
    names = list(dict.fromkeys(names))
    ends = itertools.accumulate(len(name) + len(", ") for name in names)
    fitting = [name for name, end in zip(names, ends, strict=True) if end <= _REPORT_LENGTH]
    return tuple(fitting if fitting == names else [*fitting, "..."])


def _check(job: Accepted, model: ServedModel) -> None:
    """Raises `RequestError` unless the job's grammar compiles, and leaves it in the cache."""
    constraint = job.steering.constraint
    if constraint and constraint.kind != "json":  # `json_rule` tries a schema itself.
        answer = _answer_rule(constraint)
        own = _lark(constraint) if constraint.kind == "grammar" else f"start: {answer}"
        if not is_simple(own) and (cause := compile_error(own)):
            raise _refusal(constraint.param, cause)
    if job.is_constrained and (source := _grammar_source(job, model)) is not None:
        checkpoint()
        try:
            model.grammars.matcher(source)
        except GrammarError as error:
            raise _refusal(constraint.param if constraint else "tools", error) from error


@one_request()
def build_matchers(
    job: Accepted, model: ServedModel, tokens: Mapping[int, Sequence[int]]
) -> dict[int, GrammarMatcher]:
    """For each choice, a matcher that has consumed its `tokens`, if there is a grammar."""
    matchers = {}
    if (source := _grammar_source(job, model)) is not None:
        for choice, consumed in tokens.items():
            checkpoint()
            matchers[choice] = model.grammars.matcher(source)
            matchers[choice].consume(consumed)
    return matchers


def _grammar_source(job: Accepted, model: ServedModel) -> str | None:
    constraint = job.steering.constraint
    answer = _answer_rule(constraint) if constraint else None
    output = output_grammar(model.template.dialect, model.tokenizer, job, answer)
    if output is None:
        return None
    # A tool with thousands of parameters makes as many rules.
    if output.count("\n") > _SIMPLE_RULES and compile_error(output) == TOO_COMPLEX:
        raise _refusal("tools", TOO_COMPLEX)
    grammars = [{"lark_grammar": output}]
    if constraint and constraint.kind == "grammar":
        grammars.append({"name": "answer", "lark_grammar": _lark(constraint)})
    return json.dumps({"grammars": grammars})


def _answer_rule(constraint: Constraint) -> str:
    """The right-hand side of a Lark rule."""
    match constraint.kind, constraint.value:
        case "json", schema:
            return json_rule(schema, constraint.param, constraint.whitespace)
        case "regex", str(pattern):
            return f"/{_escape_pattern(pattern, constraint.param)}/" if pattern else '""'
        case "choice", [*texts] if texts and all(isinstance(text, str) for text in texts):
            return f"({' | '.join(map(json.dumps, texts))})"
        case "grammar", str():
            return "@answer"
    expected = "a list of one or more strings" if constraint.kind == "choice" else "a string"
    raise _refusal(constraint.param, f"it must be {expected}")


def _escape_pattern(pattern: str, param: str, *, ascii_digits: bool = False) -> str:
    """The same pattern, fit to stand between slashes. Doing it twice changes nothing more."""
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise _refusal(param, "it ends in a lone backslash")
    return regex_to_lark(pattern, "d" if ascii_digits else "")


def _lark(constraint: Constraint) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(constraint.value)
    except Exception as error:  # The converter raises nothing more specific.
        cause = f"it has no `start:` rule, as Lark needs, and is not GBNF: {str(error)[:400]}"
        raise _refusal(constraint.param, cause) from error


def _refusal(param: str, cause: object) -> RequestError:
    return RequestError(
        f"`{param}` cannot be enforced: {cause}", param=param, code="invalid_constraint"
    )
