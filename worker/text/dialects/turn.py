"""What a request and its prompt settle about a turn. The parser and the grammar share it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Tool
from tailrace.worker.text.dialects.syntax import Dialect
from tailrace.worker.text.tokenizer import Tokenizer

Stage = Literal["fresh", "reasoning", "reasoned", "answering"]

_ROLE = re.compile(r"\s*\w*\s*")


@dataclass(frozen=True)
class TurnState:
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
