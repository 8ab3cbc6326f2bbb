"""Detects a template's dialect, by having it render a call and parsing that back."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from os.path import commonprefix
from typing import Any

import jinja2

from tailrace.protocol.events import Arguments, CallStart
from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.worker.text.dialects.dialect import Dialect, TurnState
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.parsing.cursor import Cursor
from tailrace.worker.text.parsing.reader import EventSink, StopMatcher, read_turn
from tailrace.worker.text.templates.tools import declare
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

UNKNOWN = "unknown"
"""Names the dialect of a model whose calls no parser reads. All else is read as in Hermes."""

_QUESTION, _PURPOSE, _VALUE = "probe_question", "probe_purpose", "probe value"
_QUESTIONS = _QUESTION, [{"type": "text", "text": _QUESTION}]  # Some templates need parts.
_ARGUMENTS = {"count": 3, "text": _VALUE}
_SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A count."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": list(_ARGUMENTS),
}
_TOOL = Tool("probe_tool", _PURPOSE, _SCHEMA)
_CALL = ToolCall("probecall", _TOOL.name, json.dumps(_ARGUMENTS))
_HERMES = DIALECTS["hermes"]


def detect(source: str, template: jinja2.Template, tokenizer: Tokenizer) -> Dialect:
    """A template that lists no tools and has no known syntax gets Hermes, which we prompt for."""
    dialect = _by_calls(source, template, tokenizer) or replace(_HERMES, name=UNKNOWN)
    opener = dialect.thinking.opener
    reasons = opener in source or any(
        len(token) > 2 and opener.startswith(token) for token in tokenizer.added_tokens.values()
    )
    return dialect if reasons == dialect.reasons else replace(dialect, reasons=reasons)


def _by_calls(source: str, template: jinja2.Template, tokenizer: Tokenizer) -> Dialect | None:
    samples = _Samples(template, tokenizer.named_tokens)
    hinted = [
        x for x in DIALECTS.values() if any(signature in source for signature in x.signatures)
    ]
    # Kimi's templates write a call's id in place of its name.
    syntaxes = (x.calls.named for x in hinted)
    numbered = [x.numbered(_CALL.name, 0) for x in syntaxes if x and x.namespace]
    if turns := samples.calling_turns(next(iter(numbered), _CALL.id)):
        # A parser takes more than its own syntax, so one that also writes the same goes first.
        exact = [x for x in DIALECTS.values() if any(x.write_calls([_CALL]) in t for t in turns)]
        candidates = [*hinted, *exact, _HERMES, *DIALECTS.values()]
        if read := next((x for x in candidates if any(_reads_back(x, t) for t in turns)), None):
            return read
    # Where the server lists the tools, it also says how to call them, and writes past calls so.
    if not samples.list_tools() or (hinted and not turns):
        return next(iter(hinted), _HERMES)
    if turns:
        return None
    # It lists tools and drops calls, so only the vocabulary can tell how the model makes them.
    tokens = set(tokenizer.added_tokens.values())
    return next(
        (x for x in [_HERMES, *DIALECTS.values()] if x.calls.opener.strip() in tokens), None
    )


class _Samples:
    """Small chats, in each form that some template insists on."""

    def __init__(self, template: jinja2.Template, fixed: Mapping[str, str]) -> None:
        self._template = template
        self._fixed = fixed

    def list_tools(self) -> bool:
        return any(_PURPOSE in self._render(question) for question in _QUESTIONS)

    def calling_turns(self, id: str) -> list[str]:
        """Texts that hold a call: all after the question, and all that an answer would not have."""
        turns = []
        for question in _QUESTIONS:
            answered = self._render(question, {"role": "assistant", "content": question})
            for content, arguments in product(("", None), (_ARGUMENTS, _CALL.arguments)):
                function = {"name": _CALL.name, "arguments": arguments}
                call = {"id": id, "type": "function", "function": function}
                turn = {"role": "assistant", "content": content, "tool_calls": [call]}
                if _VALUE in (text := self._render(question, turn)):
                    turns.append(text.rpartition(_QUESTION)[2])
                    turns.append(text.removeprefix(commonprefix([text, answered])))  # noqa: RUF071
        return list(dict.fromkeys(turns))

    def _render(self, question: object, *turns: dict[str, Any]) -> str:
        with contextlib.suppress(Exception):  # A template can raise whatever an expression can.
            messages = [{"role": "user", "content": question}, *turns]
            chat = {"messages": messages, "tools": [declare(_TOOL)], "documents": None}
            return self._template.render(self._fixed, **chat, add_generation_prompt=False)
        return ""


class _QuietSink(EventSink):
    def report_malformed(self, cause: str) -> None:
        """Logs nothing: most dialects that are tried on a sample are the wrong one."""


def _reads_back(dialect: Dialect, text: str) -> bool:
    turn = TurnState("fresh", midway=False, tools={_TOOL.name: _TOOL}, forced=False, verbatim=False)
    cursor, sink = Cursor({}), _QuietSink("", 0, turn.tools, StopMatcher((), include=False))
    cursor.feed(text)
    cursor.end(cut_off=False)
    next(read_turn(cursor, sink, dialect, turn), None)
    events = sink.drain()
    names = [event.name for event in events if isinstance(event, CallStart)]
    arguments = "".join(event.text for event in events if isinstance(event, Arguments))
    with contextlib.suppress(ValueError):
        return names == [_TOOL.name] and json.loads(arguments) == _ARGUMENTS
    return False
