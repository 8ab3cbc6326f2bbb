"""Writes past calls in a dialect's syntax, for templates that would drop them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailrace.protocol.jobs import ToolCall
    from tailrace.worker.text.dialects.dialect import CallSyntax, PairSyntax


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    written = [_call(syntax, call) for call in calls]
    if written and syntax.listed:
        written = [f"[{', '.join(written)}]"]
    elif written and syntax.grouped:
        written = [syntax.between.join(written)]
    opener = "" if syntax.unmarked else syntax.opener
    return syntax.between.join(opener + text + syntax.closer for text in written)


def envelope_head(syntax: CallSyntax, name: str) -> str:
    space = "" if syntax.compact else " "
    return f'{{"name":{space}{to_json(name)},{space}"{syntax.arguments_key}":{space}'


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a repeated key would lose a value")
    return value


def _call(syntax: CallSyntax, call: ToolCall) -> str:
    """Arguments that are no JSON object go back as the model wrote them."""
    arguments = call.arguments if call.arguments.strip() else "{}"
    named = syntax.written
    if named is None:
        return f"{envelope_head(syntax, call.name)}{arguments}}}"
    try:
        values = json.loads(arguments, object_pairs_hook=without_repeats)
        if isinstance(values, dict) and named.pairs:
            arguments = "".join(_pair(named.pairs, key, value) for key, value in values.items())
        elif isinstance(values, dict) and named.braces:
            arguments = _braced(named.braces.quote, values)
        elif isinstance(values, dict) and named.keywords:
            write = _python if named.keywords.python else to_json
            arguments = ", ".join(f"{key}={write(value)}" for key, value in values.items())
    except (ValueError, RecursionError):
        pass
    id = named.id_marker + call.id[-9:] if named.writes_id else ""
    return named.before + call.name + id + named.after + arguments + named.end


def _pair(pairs: PairSyntax, key: str, value: Any) -> str:
    if isinstance(value, str):
        marker, text = pairs.value, value
    else:
        marker, text = pairs.json_value or pairs.value, to_json(value)
    return pairs.key + key + marker + pairs.frame + text + pairs.frame + pairs.end + pairs.gap


def _braced(quote: str, value: Any) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_braced(quote, x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_braced(quote, item) for item in value) + "]"
    return to_json(value)


def _python(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else to_json(value)
