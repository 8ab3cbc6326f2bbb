"""The state machine behind chat and plain completions.

Events gather in a draft for each choice. A stream sends the draft whenever it gains output, and a
whole reply sends it once, at the end, so the two cannot differ.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import orjson
from msgspec import Struct, field

from tailrace.gateway.apis.base import ReplyMeta
from tailrace.gateway.apis.errors import openai_error
from tailrace.gateway.apis.logprobs import ShownToken, TextScores, prompt_logprobs
from tailrace.gateway.bodies import Json
from tailrace.protocol.events import (
    Accepted,
    Arguments,
    CallEnd,
    CallStart,
    Done,
    Event,
    Failed,
    Finish,
    PromptScores,
    Reasoning,
    Scored,
    Text,
    Tokens,
)

_END = b"data: [DONE]\n\n"


class ChoicesView(Struct, frozen=True, omit_defaults=True):
    include_usage: bool = False
    prompt_logprobs: int | None = None


class CallBuffer(Struct):
    index: int
    start: CallStart | None = None  # None once it has been sent.
    arguments: list[str] = []


class ChoiceBuffer(Struct):
    """What a choice has gained since it was last sent."""

    index: int
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[CallBuffer] = []
    awaits_arguments: bool = False
    scores: TextScores = field(default_factory=TextScores)
    finish: Finish | None = None

    def take_text(self) -> str:
        text = "".join(self.texts)
        self.texts.clear()
        return text

    def add(self, event: Reasoning | CallStart | Arguments) -> None:
        self.awaits_arguments = type(event) is CallStart
        if isinstance(event, Reasoning):
            self.reasoning.append(event.text)
        elif isinstance(event, CallStart):
            self.calls.append(CallBuffer(event.index, event))
        elif self.calls:
            self.calls[-1].arguments.append(event.text)
        else:
            self.calls.append(CallBuffer(event.index, arguments=[event.text]))

    def take_reasoning(self) -> str:
        text = "".join(self.reasoning)
        self.reasoning.clear()
        return text

    def take_calls(self) -> list[CallBuffer]:
        calls, self.calls = self.calls, []
        return calls

    def take_scores(self) -> list[ShownToken]:
        return self.scores.take()


class ChoicesReply(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    accepted: Accepted
    _done: Done

    def __init__(self, stamp: ReplyMeta, view: ChoicesView) -> None:
        self.stamp = stamp
        self.view = view
        self.drafts: list[ChoiceBuffer] = []
        self.prompt_scores: dict[int, tuple[Scored, ...]] = {}
        # Chunks differ only in their choice, so the rest is encoded once.
        envelope = orjson.dumps(self._envelope(self.CHUNK_OBJECT))
        self._before = b'data: %b,"choices":[' % envelope[:-1]
        self._after = b'],"usage":null}\n\n' if view.include_usage else b"]}\n\n"

    @abstractmethod
    def deltas(self, draft: ChoiceBuffer) -> list[Json]:
        """Empty a draft into choices for a stream, each to be a chunk."""

    @abstractmethod
    def choice(self, draft: ChoiceBuffer) -> Json:
        """Empty a finished draft into a choice of the whole reply."""

    def frames(self, event: Event) -> Sequence[bytes]:
        if (draft := self._add(event)) is not None:
            return [self._before + orjson.dumps(d) + self._after for d in self.deltas(draft)]
        if type(event) is Done:
            if not self.view.include_usage:
                return (_END,)
            return (b'%b],"usage":%b}\n\n' % (self._before, orjson.dumps(_usage(event))), _END)
        if type(event) is Failed:
            return (b"data: %b\n\n" % orjson.dumps(openai_error(event)), _END)
        return ()

    def interruption(self, failure: Failed) -> Sequence[bytes]:
        return self.frames(failure)

    def ping(self) -> bytes:
        return b": ping\n\n"

    @classmethod
    def fold(cls, stamp: ReplyMeta, view: ChoicesView, events: Sequence[Event]) -> Json:
        reply = cls(stamp, view)
        for event in events:
            reply._add(event)
        return reply.whole()

    def whole(self) -> Json:
        return self._envelope(self.WHOLE_OBJECT) | {
            "choices": [self.choice(draft) for draft in self.drafts],
            "usage": _usage(self._done),
        }

    def prompt_logprobs(self, prompt: int) -> Json:
        """vLLM's field, if it was asked for."""
        if (top := self.view.prompt_logprobs) is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(self.prompt_scores[prompt], top)}

    def _add(self, event: Event) -> ChoiceBuffer | None:
        """Returns a draft that is worth sending. Scores wait for the text that they belong to."""
        if type(event) is Tokens:
            if event.scores:
                self.drafts[event.choice].scores.add(event.scores)
        elif type(event) is Text:
            draft = self.drafts[event.choice]
            draft.texts.append(event.text)
            draft.scores.show(event)
            return draft
        elif isinstance(event, Reasoning | CallStart | Arguments):
            draft = self.drafts[event.choice]
            draft.add(event)
            return draft
        elif type(event) is CallEnd:
            if self.drafts[event.choice].awaits_arguments:  # Clients parse them, and "" fails.
                return self._add(Arguments(event.choice, event.index, "{}"))
        elif type(event) is Finish:
            draft = self.drafts[event.choice]
            draft.finish = event
            draft.scores.close()
            return draft
        elif type(event) is Accepted:
            self.accepted = event
            self.drafts = [ChoiceBuffer(index) for index in range(len(event.prompts) * event.n)]
        elif type(event) is PromptScores:
            self.prompt_scores[event.prompt] = event.scores
        elif type(event) is Done:
            self._done = event
        return None

    def _envelope(self, kind: str) -> Json:
        return {
            "id": self.ID_PREFIX + self.stamp.id,
            "object": kind,
            "created": self.stamp.created,
            "model": self.stamp.model,
        }


def make_choice(draft: ChoiceBuffer, key: str, content: object, logprobs: Json | None) -> Json:
    choice = {"index": draft.index, key: content, "logprobs": logprobs, "finish_reason": None}
    if draft.finish is not None:
        choice["finish_reason"] = draft.finish.reason
        choice["stop_reason"] = draft.finish.stop
    return choice


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.completion_tokens,
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }
