"""Rewrites a conversation into one that a template renders whole."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from msgspec.structs import replace

from tailrace.protocol.jobs import Message, ToolCall
from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.escaping import new_tag
from tailrace.worker.text.history import arguments
from tailrace.worker.text.history.pairing import joined, paragraphs
from tailrace.worker.text.history.pictures import ImageMarks

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_HARMONY_TURN = "<|start|>assistant"


@dataclass(frozen=True)
class TemplateTraits:
    """What a template renders faithfully. The defaults ask the least of it."""

    needs_parts: bool = False  # Content must be a list of parts.
    tools: bool = False
    skipped_parameters: frozenset[str] = frozenset()  # Names that it mistakes for keywords.
    system: bool = False
    several_systems: bool = False
    later_system: bool = False
    repeated_roles: bool = False
    empty_turns: bool = False
    any_opening: bool = False  # No user turn has to come first.
    calls: Literal["object", "text"] | None = None  # The form that arguments take.
    long_ids: bool = False
    parallel_calls: bool = False
    # Where text beside calls goes. With `None`, the dialect writes that turn's calls after it.
    beside_calls: Literal["content", "commentary", "own turn"] | None = None
    results: bool = False
    results_in_turn: bool = False  # They go in the calling turn's `tool_responses`.
    user_after_result: bool = False
    reasoning_key: str = "reasoning_content"
    reasoning_needs_calls: bool = False  # It is kept only in a turn with calls.


@dataclass
class HistoryFitter:
    """One conversation on its way through a template.

    Content and reasoning arrive escaped, so the markers that are added here count as markers.
    """

    traits: TemplateTraits
    dialect: Dialect
    escape: Callable[[Any], Any]
    marks: ImageMarks = field(default_factory=ImageMarks)
    _commentary: dict[str, str] = field(default_factory=dict)

    def messages(self, paired: Sequence[Message], tool_prompt: str = "") -> list[dict[str, Any]]:
        """`paired` comes from `pair`, and `tool_prompt` joins the system prompt."""
        leading = list(takewhile(lambda message: message.role == "system", paired))
        turns = [*self._system(leading, tool_prompt), *self._turns(paired[len(leading) :])]
        shaped: list[dict[str, Any]] = []
        for turn in self._in_accepted_order(turns):
            if turn.role == "tool" and self.traits.results_in_turn:
                response = {"name": turn.name, "response": turn.content}
                shaped[-1].setdefault("tool_responses", []).append(response)
            else:
                shaped.append(self._shape(turn))
        return shaped

    def finish(self, rendered: str) -> str:
        """Adds what Harmony says beside a call, for which its template has no field."""
        for tag, text in self._commentary.items():
            before, _, after = rendered.partition(tag)
            earlier, turn, header = before.rpartition(_HARMONY_TURN)
            message = f"{turn}<|channel|>commentary<|message|>{text}<|end|>" if turn else ""
            rendered = earlier + message + turn + header + after.replace(tag, "")
        return rendered

    def _system(self, leading: list[Message], tool_prompt: str) -> list[Message]:
        if not tool_prompt and (self.traits.several_systems or not leading):
            return leading
        text = paragraphs(*(message.content for message in leading), tool_prompt)
        if not self.traits.system:
            return [Message("user", text)]
        return [replace(leading[0], content=text) if leading else Message("system", text)]

    def _turns(self, messages: Sequence[Message]) -> Iterator[Message]:
        index = 0
        while index < len(messages):
            message = messages[index]
            index += 1 + len(message.calls)
            if message.calls:
                yield from self._round(message, messages[index - len(message.calls) : index])
            elif message.role == "tool":
                yield from self._written_results([message])
            elif message.role == "system" and not self.traits.later_system:
                yield replace(message, role="user")
            else:
                yield message

    def _round(self, turn: Message, results: Sequence[Message]) -> Iterator[Message]:
        traits = self.traits
        speaks = bool(turn.content.strip())
        if not traits.calls or (speaks and not traits.beside_calls):
            yield self._written_calls(turn)
            native = traits.results and not traits.calls
            yield from results if native else self._written_results(results)
            return

        if traits.beside_calls != "content":
            if speaks and traits.beside_calls == "own turn":
                kept = turn.reasoning if traits.reasoning_needs_calls else None
                yield replace(turn, calls=(), reasoning=None if kept else turn.reasoning)
                turn = replace(turn, reasoning=kept)
            elif speaks:
                self._commentary[tag := new_tag()] = turn.content
                first = replace(turn.calls[0], name=turn.calls[0].name + tag)
                turn = replace(turn, calls=(first, *turn.calls[1:]))
            turn = replace(turn, content="")
        step = len(turn.calls) if traits.parallel_calls else 1
        for start in range(0, len(turn.calls), step):
            calls, answers = turn.calls[start : start + step], results[start : start + step]
            yield Message("assistant", calls=calls) if start else replace(turn, calls=calls)
            yield from answers if traits.results else self._written_results(answers)

    def _written_calls(self, turn: Message) -> Message:
        calls = [
            ToolCall(self._id(call.id), call.name, arguments.as_text(call.arguments, self.escape))
            for call in turn.calls
        ]
        gap = "\n" if turn.content and not turn.content[-1].isspace() else ""
        return replace(turn, content=turn.content + gap + self.dialect.write_calls(calls), calls=())

    def _written_results(self, results: Sequence[Message]) -> Iterator[Message]:
        if results:
            written = "\n".join(self.dialect.write_result(result.content) for result in results)
            yield Message("user", written + self.dialect.after_results)

    def _in_accepted_order(self, turns: list[Message]) -> list[Message]:
        traits = self.traits
        ordered: list[Message] = []
        for turn in turns:
            last = ordered[-1].role if ordered else None
            same = turn.role == last and last in ("user", "assistant")
            if same and not traits.repeated_roles and not self._stands_alone(turn):
                ordered[-1] = joined(ordered[-1], turn)
                continue
            if last == "tool" and turn.role in ("user", "system") and not traits.user_after_result:
                ordered.append(Message("assistant"))
            ordered.append(turn)
        start = sum(1 for _ in takewhile(lambda turn: turn.role == "system", ordered))
        if not traits.any_opening and [turn.role for turn in ordered[start:][:1]] != ["user"]:
            ordered.insert(start, Message("user"))
        return ordered

    def _stands_alone(self, turn: Message) -> bool:
        return bool(turn.calls) and self.traits.beside_calls != "content"

    def _shape(self, turn: Message) -> dict[str, Any]:
        """The message as templates expect it, which is nearly OpenAI's shape."""
        traits = self.traits
        text = turn.content or ("" if traits.empty_turns or turn.calls else " ")
        plain = [{"type": "text", "text": text}] if traits.needs_parts else text
        content = self.marks.parts(text) or plain
        shaped: dict[str, Any] = {"role": turn.role, "content": content}
        if turn.name is not None:
            shaped["name"] = turn.name
        if turn.reasoning:
            shaped[traits.reasoning_key] = turn.reasoning
        if turn.call_id is not None:
            shaped["tool_call_id"] = self._id(turn.call_id)
        if turn.calls:
            read = arguments.as_text if traits.calls == "text" else arguments.as_object
            shaped["tool_calls"] = [
                {
                    "id": self._id(call.id),
                    "type": "function",
                    "function": {"name": call.name, "arguments": read(call.arguments, self.escape)},
                }
                for call in turn.calls
            ]
        return shaped

    def _id(self, id: str) -> str:
        if self.traits.long_ids or _SHORT_ID.fullmatch(id):
            return str(self.escape(id))
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
