"""Finds what a template raises on, drops or moves, by rendering small conversations."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from tailrace.protocol.jobs import Message, Tool, ToolCall
from tailrace.worker.text.dialects.dialect import Dialect
from tailrace.worker.text.templates.history import HistoryFitter, TemplateTraits
from tailrace.worker.text.templates.tools import declare

Render = Callable[[Mapping[str, Any]], str | None]
"""Renders a prompt from a template's variables, or gives `None` if the template raises."""

_WORD = re.compile(r"probe\d\d")
_NAME, _KEY, _PURPOSE = "probe_tool", "probe_key", "probe_purpose"
_KEYWORDS = ("description", "enum", "items", "nullable", "properties", "required", "type")
_SCHEMA = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A key."}},
    "required": [_KEY],
}
_TOOLS = [declare(Tool(_NAME, _PURPOSE, _SCHEMA))]
_ROLES: dict[str, Any] = {"s": "system", "u": "user", "a": "assistant"}

# A template that loses even a plain exchange is not one that fitting could help.
_UNFITTED = TemplateTraits(
    system=True,
    several_systems=True,
    later_system=True,
    repeated_roles=True,
    empty_turns=True,
    any_opening=True,
)


def probe(render: Render, dialect: Dialect, thinking_on: Mapping[str, Any]) -> TemplateTraits:
    """Starts from the least that a template can take, and keeps each trait that loses nothing."""
    prober = _Prober(render, dialect)
    if not (prober.adopt("u a u") or prober.adopt("u a u", needs_parts=True)):
        return _UNFITTED
    if _NAME in prober.text("u", replace(prober.traits, tools=True), _TOOLS):
        prober.traits = replace(prober.traits, tools=True)
        _probe_parameters(prober)
    if prober.adopt("s u", system=True):
        prober.adopt("s s u", several_systems=True)
    prober.adopt("u u a a u", repeated_roles=True)
    if not prober.takes_opener_for_user():
        prober.adopt("a u", "s a u", "s", "a", any_opening=True)

    _probe_calls(prober)
    prober.adopt("u c u", user_after_result=True)
    prober.adopt("s u a s u a u s", "u s a u", "u s u", "u c s", later_system=True)
    prober.adopt("S U A u", "u C a u", empty_turns=True)

    for script in ("u R c", "u r", "u R u", "u R"):
        for key in ("reasoning_content", "reasoning", "thinking"):
            traits = replace(
                prober.traits, reasoning_key=key, reasoning_needs_calls=script == "u r"
            )
            if "probe_thought" in prober.text(script, traits, None, thinking_on):
                return traits
    return prober.traits


def _probe_parameters(prober: _Prober) -> None:
    properties = {name: {"type": "string", "description": f"probe_{name}"} for name in _KEYWORDS}
    tool = Tool(_NAME, _PURPOSE, {"type": "object", "properties": properties})
    text = prober.text("u", prober.traits, [declare(tool)])
    skipped = frozenset(name for name in _KEYWORDS if f"probe_{name}" not in text)
    prober.traits = replace(prober.traits, skipped_parameters=skipped)


def _probe_calls(prober: _Prober) -> None:
    written = prober.traits
    for results, calls, long_ids in product((True, False), ("object", "text"), (True, False)):
        changes: dict[str, Any] = {"results": results, "calls": calls, "long_ids": long_ids}
        if prober.adopt("u c c a u c", **changes):
            if prober.writes_calls_well():
                break
            prober.traits = written
    else:
        # A template that knows nothing of tools may still print any role that it is given.
        if written.tools:
            prober.adopt("u c c a u", results=True)
        return

    if not prober.marks_results(prober.traits) and prober.marks_results(
        replace(prober.traits, results=True, results_in_turn=True)
    ):
        prober.adopt("u c c a u c", results=True, results_in_turn=True)
    prober.adopt("u p p a u", parallel_calls=True)
    harmony = "<|channel|>" in prober.text("u c", prober.traits, None)
    for place in ("content", "commentary" if harmony else "own turn"):
        if prober.adopt("u t", "u t t a u", beside_calls=place):
            break


class _Prober:
    def __init__(self, render: Render, dialect: Dialect) -> None:
        self._render = render
        self._dialect = dialect
        self.traits = TemplateTraits()

    def adopt(self, *scripts: str, **changes: Any) -> bool:
        """Changes the traits if every word of each script then comes out once, and in order."""
        traits = replace(self.traits, **changes)
        for script, tools in product(scripts, (None, _TOOLS) if traits.tools else (None,)):
            text = self.text(script, traits, tools)
            if not text or _WORD.findall(text) != _WORD.findall(_spelled(script)):
                return False
            if tools and _PURPOSE not in text:
                return False
        self.traits = traits
        return True

    def text(
        self, script: str, traits: TemplateTraits, tools: object, keywords: Mapping[str, Any] = {}
    ) -> str:
        fitting = HistoryFitter(traits, self._dialect, lambda value: value)
        messages = fitting.messages(list(_conversation(script)))
        rendered = self._render({**keywords, "messages": messages, "tools": tools})
        return fitting.finish(rendered or "")

    def takes_opener_for_user(self) -> bool:
        """Llama 3's puts the tools in the first turn, and calls it the user's whoever spoke."""
        traits = replace(self.traits, any_opening=True)
        texts = (self.text("a u", traits, tools) for tools in (None, _TOOLS))
        return traits.tools and len({text.partition("probe00")[0][-8:] for text in texts}) > 1

    def writes_calls_well(self) -> bool:
        text = self.text("u c c", self.traits, None)
        if _NAME not in text or f"'{_KEY}'" in text or f'\\"{_KEY}' in text:
            return False  # The arguments came out in Python's syntax, or encoded twice.
        if self.traits.tools:
            return True
        # The server will teach the dialect's syntax, which the history must not contradict.
        taught = self._dialect.write_calls([ToolCall("probecall", _NAME, "{}")])
        return all(text.count(marker) >= 2 for marker in self._dialect.markers if marker in taught)

    def marks_results(self, traits: TemplateTraits) -> bool:
        opener = self._dialect.write_result("\0").partition("\0")[0].strip()
        return opener in self.text("u c", traits, None)


def _conversation(script: str) -> Iterator[Message]:
    """One letter a turn: system, user and assistant, in capitals if empty.

    `c` is a call with its result (`C` an empty one), `p` two at once, `t` one with text beside
    it, and `r` one after reasoning. `R` is an answer after reasoning.
    """
    words = (f"probe{number:02}" for number in range(100))
    for position, letter in enumerate(script.split()):
        reasoning = "probe_thought" if letter in "rR" else None
        if letter == "R":
            yield Message("assistant", next(words), reasoning=reasoning)
        elif letter.lower() in _ROLES:
            yield Message(_ROLES[letter.lower()], next(words) if letter.islower() else "")
        else:
            content = next(words) if letter == "t" else ""
            calls = tuple(
                ToolCall(f"call_number_{position}_{n}", _NAME, f'{{"{_KEY}": "{next(words)}"}}')
                for n in range(2 if letter == "p" else 1)
            )
            yield Message("assistant", content, reasoning=reasoning, calls=calls)
            for call in calls:
                yield Message("tool", "" if letter == "C" else next(words), _NAME, call_id=call.id)


def _spelled(script: str) -> str:
    return " ".join(
        message.content + "".join(call.arguments for call in message.calls)
        for message in _conversation(script)
    )
