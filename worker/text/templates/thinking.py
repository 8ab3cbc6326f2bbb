"""Finds the keywords by which a template switches reasoning, and sets them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tailrace.protocol.jobs import Chat

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("thinking_mode", "chat", "thinking"),
)
_CLOSERS = {
    "<think>\n": "\n</think>\n\n",
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought\n": "<channel|>",
}


@dataclass(frozen=True)
class ThinkingSwitches:
    off: dict[str, Any]
    on: dict[str, Any]
    effort_key: str = ""
    levels: tuple[str, ...] = ()  # Those that the template knows, from least to most.

    @classmethod
    def probe(
        cls, render: Callable[[dict[str, Any]], str | None], words: Collection[str]
    ) -> ThinkingSwitches:
        """`render` gives one fixed chat's prompt under some keywords, or `None` if they raise."""
        off: dict[str, Any] = {}
        on: dict[str, Any] = {}
        for key, no, yes in _SWITCHES:
            prompts = {render({key: no}), render({key: yes})}
            if len(prompts - {None}) == 2:
                off, on = {key: no}, {key: yes}
                break

        for key in ("reasoning_effort", "reasoning_strength"):
            by_level = {level: render({**on, key: level}) for level in _LEVELS}
            if len(set(by_level.values()) - {None}) < 2:
                continue
            # A template that prints any word it is given was trained on the usual three.
            prints = "probe" in (render({**on, key: "probe"}) or "").lower()
            known = {*words, *(("low", "medium", "high") if prints else ())}
            levels = tuple(x for x in _LEVELS if x in known and by_level[x] is not None)
            return cls(off, on, key, levels)
        return cls(off, on)

    def keywords(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        if thinking is None:
            return {}
        keywords = dict(self.on if thinking else self.off)
        if self.levels and not thinking and not self.off:
            keywords[self.effort_key] = self.levels[0]
        elif thinking and (level := self._nearest(effort)):
            keywords[self.effort_key] = level
        return keywords

    def _nearest(self, effort: str | None) -> str | None:
        if effort not in _LEVELS:
            if self.on or "none" not in self.levels:
                return None
            effort = "high"  # The effort is this template's only switch.
        wanted = _LEVELS.index(effort)
        levels = [level for level in reversed(self.levels) if level != "none"]
        return min(levels, key=lambda level: abs(_LEVELS.index(level) - wanted), default=None)


def resolve(
    switches: ThinkingSwitches, defaults: Mapping[str, Any], chat: Chat, own: Mapping[str, Any]
) -> tuple[bool | None, dict[str, Any]]:
    """Whether the model is to reason, and the keywords: the request's `own` over the operator's.

    A switch counts under any of its usual names, whichever one the template reads.
    """
    effort = chat.reasoning_effort or _effort(own)
    wishes = [_switch(own), chat.thinking, _implied(effort), _switch(defaults)]
    wishes.append(_implied(usual_effort := _effort(defaults)))
    thinking = next((wish for wish in wishes if wish is not None), None)
    if effort in (None, "none"):
        effort = None if usual_effort == "none" else usual_effort

    # The operator's switches are spent: left in, they could outvote the request's.
    spent = {key for key, no, yes in _SWITCHES if defaults.get(key) in (no, yes)}
    spent |= {"reasoning_effort"} if usual_effort and switches.levels else set()
    kept = {key: value for key, value in defaults.items() if key not in spent}
    return thinking, {**kept, **switches.keywords(thinking, effort), **own}


def _switch(keywords: Mapping[str, Any]) -> bool | None:
    for key, no, yes in _SWITCHES:
        if keywords.get(key) in (no, yes):
            return bool(keywords[key] == yes)
    return None


def _effort(keywords: Mapping[str, Any]) -> str | None:
    effort = keywords.get("reasoning_effort")
    return str(effort) if effort in _LEVELS else None


def _implied(effort: str | None) -> bool | None:
    return effort != "none" if effort else None


def close_reasoning(prompt: str) -> str:
    return prompt + next((end for start, end in _CLOSERS.items() if prompt.endswith(start)), "")
