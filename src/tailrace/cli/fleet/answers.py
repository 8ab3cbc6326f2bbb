"""What a retried job said. Its client has gone, and with it the API to say it in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from tailrace.protocol import events
from tailrace.protocol.events import Event


class RetriedCall(Struct):
    name: str
    arguments: str = ""


class RetriedChoice(Struct):
    reasoning: str = ""
    text: str = ""
    calls: list[RetriedCall] = []
    finish_reason: str | None = None


def choices_of(log: Sequence[Event]) -> list[RetriedChoice]:
    """A job that only renders or tokenizes has its answer as the text of one choice."""
    choices: dict[int, RetriedChoice] = defaultdict(RetriedChoice)
    pieces: dict[tuple[int, str | int], list[str]] = defaultdict(list)
    for event in log:
        match event:
            case events.Text(index, text):
                pieces[index, "text"].append(text)
            case events.Reasoning(index, text):
                pieces[index, "reasoning"].append(text)
            case events.CallStart(index, _, _, name):
                choices[index].calls.append(RetriedCall(name))
            case events.Arguments(index, call, text):
                pieces[index, call].append(text)
            case events.Finish(index, reason):
                choices[index].finish_reason = reason
            case events.Rendered(text):
                choices[0].text = text
            case events.Tokenized(ids):
                choices[0].text = " ".join(map(str, ids))
    for (index, part), texts in pieces.items():
        if isinstance(part, int):
            choices[index].calls[part].arguments = "".join(texts)
        else:
            setattr(choices[index], part, "".join(texts))
    return [choices[index] for index in sorted(choices)]


def paragraphs(choices: Sequence[RetriedChoice]) -> Iterator[str]:
    for index, choice in enumerate(choices):
        if len(choices) > 1:
            yield f"[choice {index}]"
        if choice.reasoning:
            yield f"[reasoning]\n{choice.reasoning}\n[answer]"
        if choice.text:
            yield choice.text
        for call in choice.calls:
            yield f"[call] {call.name} {call.arguments}"
        if choice.finish_reason == "length":
            yield "[cut off by its limit of tokens]"
