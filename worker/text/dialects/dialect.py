"""A dialect: how a family of models writes a turn. The parser and the grammars both read it.

Each string is spelt as the model's template writes it. The parser takes any white space between
the parts of a call; a grammar allows only what is spelt here.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, Literal

from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Tool, ToolCall
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_ROLE = re.compile(r"\s*\w*\s*")
_MARKER = re.compile(r"<[^<>=\n]+[>=]|\[/?[A-Z_]+\]")

Stage = Literal["fresh", "reasoning", "reasoned", "answering"]


@dataclass(frozen=True)
class ReasoningSyntax:
    """Reasoning as `opener` text `closer`."""

    opener: str
    closer: str
    gap: str = ""  # Between the closer and the answer.
    lead: str = ""  # May come before the opener.
    skipped: str = ""  # No reasoning at all, where the model knows only one spelling of that.


@dataclass(frozen=True)
class PairSyntax:
    """Arguments as `key` K `value` V `end`, where a string V is raw text."""

    key: str
    value: str
    end: str
    frame: str = ""  # On each side of V, and no part of it.
    gap: str = ""  # After each pair.
    json_value: str = ""  # Replaces `value` before JSON, in a dialect that tells the two apart.

    def write(self, values: dict[str, Any]) -> str:
        return "".join(self._write_pair(key, value) for key, value in values.items())

    def _write_pair(self, key: str, value: Any) -> str:
        if isinstance(value, str):
            marker, text = self.value, value
        else:
            marker, text = self.json_value or self.value, to_json(value)
        return self.key + key + marker + self.frame + text + self.frame + self.end + self.gap


@dataclass(frozen=True)
class BraceSyntax:
    """Arguments as JSON with bare keys, and with raw strings between two `quote`s."""

    quote: str

    def write(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write(x)}" for key, x in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return to_json(value)


@dataclass(frozen=True)
class KeywordSyntax:
    """Arguments as in a Python call: K `=` V, with commas between, where V is JSON."""

    python: bool = False  # V may also be `True`, `False`, `None` or a string in single quotes.

    def write(self, values: dict[str, Any]) -> str:
        return ", ".join(
            f"{key}={x if self.python and isinstance(x, bool | None) else to_json(x)}"
            for key, x in values.items()
        )


@dataclass(frozen=True)
class NamedCallSyntax:
    """A call as `before` F `after` arguments `end`."""

    before: str = ""
    after: str = ""
    end: str = ""
    arguments: PairSyntax | BraceSyntax | KeywordSyntax | None = None  # `None` stands for JSON.
    id_marker: str = ""  # May follow F, with an id of the model's own.
    writes_id: bool = False
    stands_alone: bool = False  # At the start of a line, it is a call even without the opener.
    namespace: str = ""  # With one, a call's id stands for F: this, F, a colon and its number.

    def numbered(self, name: str, number: int | str) -> str:
        """The id of a call, where a conversation's calls are counted from 0."""
        return f"{self.namespace}{name}:{number}"


@dataclass(frozen=True)
class CallSyntax:
    """Tool calls, each as `opener` call `closer`, unless they are grouped.

    A call is either `named` or an envelope, `{"name": F, "arguments": {...}}`. Between any opener
    and closer, the parser also reads envelopes, alone or in a list.
    """

    opener: str
    closer: str = ""
    named: NamedCallSyntax | None = None  # Without it, the model writes envelopes.
    between: str = ""
    grouped: bool = False  # A turn's calls share one opener and closer.
    listed: bool = False  # They do so as a list: of envelopes, unless the arguments are keywords.
    arguments_key: str = "arguments"
    compact: bool = False  # An envelope has no spaces.
    unmarked: bool = False  # An envelope that starts the answer needs no opener.
    single: bool = False  # A turn has one call at most.

    @property
    def has_keywords(self) -> bool:
        return self.named is not None and isinstance(self.named.arguments, KeywordSyntax)

    @property
    def written(self) -> NamedCallSyntax | None:
        """How the model writes a call, or `None` for an envelope."""
        return None if self.listed and not self.has_keywords else self.named

    def envelope_head(self, name: str) -> str:
        space = "" if self.compact else " "
        return f'{{"name":{space}{to_json(name)},{space}"{self.arguments_key}":{space}'

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = [self._write_call(call) for call in calls]
        if written and self.listed:
            written = [f"[{', '.join(written)}]"]
        elif written and self.grouped:
            written = [self.between.join(written)]
        opener = "" if self.unmarked else self.opener
        return self.between.join(opener + text + self.closer for text in written)

    def _write_call(self, call: ToolCall) -> str:
        arguments = call.arguments if call.arguments.strip() else "{}"
        if (named := self.written) is None:
            return f"{self.envelope_head(call.name)}{arguments}}}"
        # Arguments that are not a JSON object go back as the model wrote them.
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(arguments, object_pairs_hook=without_repeats)
            if isinstance(values, dict) and (syntax := named.arguments):
                arguments = syntax.write(values)
        head = call.name + (named.id_marker + call.id[-9:] if named.writes_id else "")
        if named.namespace:
            number = call.id.rpartition(":")[2]
            head = named.numbered(call.name, number if number.isdecimal() else 0)
        return named.before + head + named.after + arguments + named.end


@dataclass(frozen=True)
class ChannelSyntax:
    """A turn as a series of messages, each with a header that names its channel and recipient."""

    start: str
    channel: str
    constrain: str
    message: str
    end: str
    call: str
    finish: str


@dataclass(frozen=True)
class HeaderSyntax:
    """A turn as a series of messages, each with a header that is fixed but for a tool's name.

    `ReasoningSyntax.opener` is the header of reasoning. Its `closer` ends any message, and its
    `gap` starts the next.
    """

    answer: str
    commentary: str  # Of text that calls follow.
    before_name: str = ""  # With F and `after_name`, the header of a call.
    after_name: str = ""

    def of_call(self, name: str) -> str:
        return self.before_name + name + self.after_name


@dataclass(frozen=True)
class Dialect:
    """The markup of one family of models: its reasoning, tool calls, results and end tokens."""

    name: str
    signatures: tuple[str, ...]  # A template that holds one is likely in this dialect.
    calls: CallSyntax
    # Before and after a tool's result.
    result: tuple[str, str] = ("<tool_response>\n", "\n</tool_response>")
    thinking: ReasoningSyntax = ReasoningSyntax("<think>", "\n</think>", gap="\n\n")
    reasons: bool = True  # Whether a constraint leaves room for reasoning that the model opens.
    tool_prompt: str = "tools"  # Our template that lists tools, where the model's does not.
    sorts_tools: bool = False  # The model's own code sorts their keys before its template runs.
    after_results: str = ""  # Follows the results of a turn, where the server writes them.
    channels: ChannelSyntax | None = None
    headers: HeaderSyntax | None = None
    stops: tuple[str, ...] = ()  # Tokens that end a turn, whatever the model's files list.
    stale_stop_ids: tuple[int, ...] = ()  # Ordinary tokens that some releases list by mistake.
    other_markers: tuple[str, ...] = ()

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """Each tag of the markup that a tokenizer may have as one token."""
        parts = self.calls, self.thinking, self.channels, self.headers
        spelt = [*_strings(astuple(part) for part in parts if part), *self.result]
        found = [marker for text in spelt for marker in _MARKER.findall(text)]
        return tuple(dict.fromkeys([*found, *self.stops, *self.other_markers]))

    @property
    def answer_header(self) -> str:
        """What opens the answer, where a turn is a series of messages."""
        if self.channels:
            return f"{self.channels.channel}final{self.channels.message}"
        return self.headers.answer if self.headers else ""

    def stop_ids(self, tokenizer: Tokenizer, model_stop_ids: Iterable[int]) -> frozenset[int]:
        added = tokenizer.added_tokens
        ids = {*model_stop_ids, *(id for id, token in added.items() if token in self.stops)}
        ids -= {id for id in self.stale_stop_ids if id not in added}
        if self.channels or self.headers:  # There the closer ends a message, but not the turn.
            return frozenset(id for id in ids if added.get(id) != self.thinking.closer)
        return frozenset(ids)

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        """Past calls as the model would write them, for a template that would drop them."""
        if headers := self.headers:
            return self.calls.between.join(
                headers.of_call(call.name) + self.calls.write([call]) for call in calls
            )
        return self.calls.write(calls)

    def write_result(self, text: str) -> str:
        return text.join(self.result)


def _strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple):
            yield from _strings(value)


@dataclass(frozen=True)
class TurnState:
    """What a request and its prompt decide about the model's turn, before it writes a token."""

    stage: Stage  # How far the prompt has taken the turn.
    midway: bool  # The prompt holds some of that stage's text.
    tools: dict[str, Tool]  # Empty if the model may not call any.
    forced: bool  # It must call one.
    verbatim: bool  # The answer is under a constraint, so nothing in it is markup.

    @classmethod
    def of(
        cls, dialect: Dialect, tokenizer: Tokenizer, job: Accepted, choice: int = 0
    ) -> TurnState:
        steering = job.steering
        tools = {} if steering.tool_choice == "none" else {tool.name: tool for tool in job.tools}
        forced = bool(tools) and steering.tool_choice == "required"
        written = _last_turn(dialect, tokenizer, job.prompts[choice // job.n])
        stage, text = _stage(dialect, written)
        verbatim = steering.constraint is not None and not forced
        return cls(stage, bool(text.strip()), tools, forced, verbatim)

    def enforces(self, tool: Tool) -> bool:
        """Whether a grammar holds the tool's arguments to its schema."""
        return tool.strict or self.forced


def _last_turn(dialect: Dialect, tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """The prompt's text after the last token that could begin a turn."""
    thinking = dialect.thinking
    inner = thinking.opener + thinking.closer + dialect.answer_header
    start = len(prompt)
    while start:
        id = prompt[start - 1]
        token = tokenizer.added_tokens.get(id, "")
        is_marker = id in tokenizer.special_ids or token in dialect.other_markers
        if is_marker and token not in inner:
            break
        start -= 1
    return tokenizer.decode(prompt[start:])


def _stage(dialect: Dialect, written: str) -> tuple[Stage, str]:
    """The stage in which `written` ends, and its text so far."""
    if channels := dialect.channels:
        header, begun, text = written.rpartition(channels.start)[2].partition(channels.message)
        if not begun or channels.end in text:
            return "fresh", ""
        return "reasoning" if "analysis" in header else "answering", text

    opener, closer = dialect.thinking.opener, dialect.thinking.closer.strip()
    if dialect.headers:
        message = written.rpartition(closer)[2]
        if opener in message:
            return "reasoning", message.partition(opener)[2]
        _, begun, text = message.partition(dialect.answer_header)
        return "answering" if begun else "fresh", text
    if written.rstrip().endswith(opener):
        return "reasoning", ""
    if written.rstrip().endswith(closer):
        return "reasoned", ""
    # Further in, a marker is only a mention, unless the turn begins with one.
    head, marker, text = written.partition(opener)
    if marker and _ROLE.fullmatch(head):
        return ("reasoned", text.partition(closer)[2]) if closer in text else ("reasoning", text)
    head, marker, text = written.partition(closer)
    return ("reasoned", text) if marker and _ROLE.fullmatch(head) else ("fresh", "")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_escape(text: str) -> str:
    """The text as part of a JSON string."""
    return to_json(text)[1:-1]


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a repeated key would lose a value")
    return value
