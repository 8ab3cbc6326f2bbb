"""Rewrites a conversation into one that a template renders whole.

`pair` first gives every call an id of its own and exactly one result. `HistoryFitter` then works
around what the template cannot take. Each step looks only at earlier turns and at the current
one's results, so the next prompt extends the last, and hits the prefix cache. A conversation
that the template renders faithfully is left as it is, and gets the tokens that transformers gives.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from msgspec.structs import replace

from tailrace.protocol.jobs import Chat, ImageRef, Message, ToolCall
from tailrace.worker.text.dialects.dialect import Dialect
from tailrace.worker.text.templates.tools import arguments_object, arguments_text
from tailrace.worker.text.tokenizer.markers import new_tag
from tailrace.worker.utils.budget import checkpoint

_NO_RESULT = "(no result)"

_MARK_DIGITS = 6
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_HARMONY_TURN = "<|start|>assistant"


def pair(messages: Sequence[Message], *, expects_reply: bool) -> list[Message]:
    """Puts results straight after their calls, in the calls' order.

    A result that answers no call of the latest assistant turn stays in place, without an id.
    """
    paired: list[Message] = []
    taken: set[str] = set()
    rounds = list(_rounds(messages))
    for number, (turn, rest) in enumerate(rounds, 1):
        answers, others = _match(turn.calls if turn else (), rest)
        if turn:
            calls = tuple(replace(call, id=_unique(call.id, taken)) for call in turn.calls)
            paired.append(replace(turn, calls=calls))
            # Most templates tell results apart by position alone, so a gap would shift the rest.
            if rest or expects_reply or number < len(rounds):
                paired += [
                    Message("tool", answers.get(index, _NO_RESULT), call.name, call_id=call.id)
                    for index, call in enumerate(calls)
                ]
        paired += others
    return paired


def _rounds(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Message]]]:
    """Each assistant turn, with the messages up to the next."""
    turn: Message | None = None
    rest: list[Message] = []
    for message in messages:
        if message.role != "assistant":
            rest.append(message)
        elif turn and turn.calls and not rest:  # One turn, which the client replays in parts.
            turn = _joined(turn, message)
        else:
            yield turn, rest
            turn, rest = message, []
    yield turn, rest


def _joined(first: Message, second: Message) -> Message:
    checkpoint()
    return replace(
        first,
        content=_paragraphs(first.content, second.content),
        reasoning=_paragraphs(first.reasoning, second.reasoning) or None,
        calls=first.calls + second.calls,
    )


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _match(calls: Sequence[ToolCall], rest: list[Message]) -> tuple[dict[int, str], list[Message]]:
    """The results by their call's position, and the other messages."""
    waiting: dict[str, list[int]] = {}
    for index, call in reversed(list(enumerate(calls))):
        waiting.setdefault(call.id, []).append(index)
    answers: dict[int, str] = {}
    unmatched: list[Message] = []
    for message in rest:
        if message.role == "tool" and (indices := waiting.get(message.call_id or "")):
            answers[indices.pop()] = message.content
        else:
            unmatched.append(message)

    # Where either side has no id, only the order is left to go by.
    left = [index for index in reversed(range(len(calls))) if index not in answers]
    others: list[Message] = []
    for message in unmatched:
        if message.role == "tool" and left and not (message.call_id and calls[left[-1]].id):
            answers[left.pop()] = message.content
        else:
            role = "system" if message.role == "developer" else message.role
            others.append(Message(role, message.content, message.name))
    return answers, others


def _unique(id: str, taken: set[str]) -> str:
    number = len(taken)
    while not id or id in taken:
        checkpoint()
        id, number = f"call{number:05}", number + 1
    taken.add(id)
    return id


class ImageMarks:
    """Placeholders that keep each image's place while its message's text is moved and joined.

    They are drawn anew for each rendering, so no client's text can hold one.
    """

    def __init__(self) -> None:
        self._tag = new_tag()
        self._images: list[ImageRef] = []

    def write(self, message: Message) -> Message:
        """The message, with a mark in place of each image."""
        if not message.images:
            return message
        text, start = "", 0
        for image in message.images:
            mark = f"{self._tag}{len(self._images):0{_MARK_DIGITS}}"
            text += message.content[start : image.at] + mark
            start = image.at
            self._images.append(image)
        return replace(message, content=text + message.content[start:], images=())

    def read(self, text: str) -> list[ImageRef]:
        return [self._images[int(mark[-_MARK_DIGITS:])] for mark in self._split(text)[1::2]]

    def around(self, text: str, change: Callable[[str], str]) -> str:
        """Changes each stretch between marks by itself, as a template may rearrange them."""
        pieces = self._split(text)
        pieces[::2] = map(change, pieces[::2])
        return "".join(pieces)

    def parts(self, text: str) -> list[dict[str, str]] | None:
        """The text as the list that templates take, if it has any image."""
        if len(pieces := self._split(text)) == 1:
            return None
        return [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

    def erase(self, text: str) -> str:
        return "".join(self._split(text)[::2])

    def _split(self, text: str) -> list[str]:
        if not self._images:
            return [text]
        return re.split(rf"({self._tag}\d{{{_MARK_DIGITS}}})", text)


def in_prompt_order(messages: Sequence[Message]) -> list[ImageRef]:
    """The images as the prompt shows them: a tool's result moves to its call, with its images."""
    if not any(message.images for message in messages):
        return []
    marks = ImageMarks()
    paired = pair([marks.write(message) for message in messages], expects_reply=True)
    return [image for message in paired for image in marks.read(message.content)]


def with_first_images(chat: Chat, count: int) -> Chat:
    def messages(left: int) -> Iterator[Message]:
        for message in chat.messages:
            yield replace(message, images=message.images[:left])
            left = max(0, left - len(message.images))

    return replace(chat, messages=tuple(messages(count)))


@dataclass(frozen=True)
class TemplateTraits:
    """What a template renders faithfully. Each comment says what is done if a trait is absent."""

    needs_parts: bool = False  # If set, content becomes a list of parts.
    tools: bool = False  # They are listed in the system prompt.
    skipped_parameters: frozenset[str] = frozenset()  # These look like keywords, and are tagged.
    system: bool = False  # The system prompt becomes a user's turn.
    several_systems: bool = False  # They are joined.
    later_system: bool = False  # It becomes a user's turn.
    repeated_roles: bool = False  # The turns are joined.
    empty_turns: bool = False  # They get a space.
    any_opening: bool = False  # An empty user's turn comes first.
    calls: Literal["object", "text"] | None = None  # The arguments' form. The dialect writes them.
    long_ids: bool = False  # They are hashed to nine characters.
    parallel_calls: bool = False  # Each call gets a turn.
    # Where text beside calls goes. With `None`, the dialect writes that turn's calls after it.
    beside_calls: Literal["content", "commentary", "own turn"] | None = None
    results: bool = False  # The dialect writes them into a user's turn.
    results_in_turn: bool = False  # If set, they go in the calling turn's `tool_responses`.
    user_after_result: bool = False  # An empty assistant's turn comes between.
    reasoning_key: str = "reasoning_content"
    reasoning_needs_calls: bool = False  # If set, reasoning stays in the turn with the calls.


@dataclass
class HistoryFitter:
    """Fits one conversation to a template's traits.

    Content and reasoning arrive escaped, so the markers that are added here count as markers.
    """

    traits: TemplateTraits
    dialect: Dialect
    escape: Callable[[Any], Any]
    marks: ImageMarks = field(default_factory=ImageMarks)
    _commentary: dict[str, str] = field(default_factory=dict)
    _numbered_ids: dict[str, str] = field(default_factory=dict)

    def messages(self, paired: Sequence[Message], tool_prompt: str = "") -> list[dict[str, Any]]:
        """`paired` comes from `pair`, and `tool_prompt` joins the system prompt."""
        if (named := self.dialect.calls.named) and named.namespace:
            # The model reads a tool's name from the id, and imitates whatever ids it is shown.
            calls = enumerate(call for message in paired for call in message.calls)
            self._numbered_ids = {call.id: named.numbered(call.name, n) for n, call in calls}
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
            checkpoint()
            before, _, after = rendered.partition(tag)
            earlier, turn, header = before.rpartition(_HARMONY_TURN)
            message = f"{turn}<|channel|>commentary<|message|>{text}<|end|>" if turn else ""
            rendered = earlier + message + turn + header + after.replace(tag, "")
        return rendered

    def _system(self, leading: list[Message], tool_prompt: str) -> list[Message]:
        if not tool_prompt and (self.traits.several_systems or not leading):
            return leading
        text = _paragraphs(*(message.content for message in leading), tool_prompt)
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
            ToolCall(self._id(call.id), call.name, arguments_text(call.arguments, self.escape))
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
                ordered[-1] = _joined(ordered[-1], turn)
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
            read = arguments_text if traits.calls == "text" else arguments_object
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
        if id in self._numbered_ids:
            return self._numbered_ids[id]
        if self.traits.long_ids or _SHORT_ID.fullmatch(id):
            return str(self.escape(id))
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
