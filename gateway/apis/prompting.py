"""The fields that say how hard to think and how much to say, in chat and in Responses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from msgspec import Struct, field, structs

from tailrace.gateway.apis.steering import Budget, Effort, ThinkingOptions, read_effort
from tailrace.protocol.jobs import Chat, Message

T = TypeVar("T")
Verbosity = Literal["low", "medium", "high"]

# No open model has a setting for this, so it is told in words. `medium` is how it talks anyway.
_LENGTHS = {
    "low": "Keep your answers brief, and leave out what was not asked for.",
    "high": "Give thorough and detailed answers, with explanations.",
}


class ReasoningOptions(Struct, frozen=True):
    """OpenAI's `reasoning`, with OpenRouter's `enabled` and `max_tokens`."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class PromptOptions(Struct, kw_only=True):
    """Each server's names for the switch, the effort and the budget of thinking."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: ThinkingOptions | bool = ThinkingOptions()
    reasoning: ReasoningOptions | bool = ReasoningOptions()
    reasoning_effort: Effort | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    verbosity: Verbosity | None = None

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self._reasoning.effort

    @property
    def budget(self) -> int | None:
        return _first(
            self.thinking_token_budget,
            self._thinking.budget_tokens,
            self._reasoning.max_tokens,
            self.thinking_budget,
            self.thinking_budget_tokens,
            self.reasoning_budget_tokens,
        )

    def apply(self, chat: Chat) -> Chat:
        by_effort, effort = read_effort(self.effort)
        by_template = self.chat_template_kwargs.get("enable_thinking")
        thinking = _first(
            by_template if isinstance(by_template, bool) else None,
            self.enable_thinking,
            self._thinking.switch,
            self._reasoning.enabled,
            by_effort,
            True if self._reasoning.max_tokens else None,
        )
        messages = list(chat.messages)
        if self._reasoning.context == "current_turn":
            start = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
            messages[:start] = [structs.replace(m, reasoning=None) for m in messages[:start]]
        if instruction := _LENGTHS.get(self.verbosity or ""):
            messages.insert(_count_instructions(messages), Message("system", instruction))
        return structs.replace(
            chat,
            messages=tuple(messages),
            template_kwargs=self.chat_template_kwargs,
            thinking=thinking,
            reasoning_effort=effort,
        )

    @property
    def _thinking(self) -> ThinkingOptions:
        given = self.thinking
        return ThinkingOptions(enable=given) if isinstance(given, bool) else given

    @property
    def _reasoning(self) -> ReasoningOptions:
        given = self.reasoning
        return ReasoningOptions(enabled=given) if isinstance(given, bool) else given


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _count_instructions(messages: Sequence[Message]) -> int:
    """The system messages at the top."""
    others = (i for i, m in enumerate(messages) if m.role not in ("system", "developer"))
    return next(others, len(messages))
