"""Log-probabilities in their three shapes: chat's, plain completions' and vLLM's for a prompt.

The state machine behind chat and plain completions.

Events gather in a draft for each choice. A stream sends the draft whenever it gains output, and a
whole reply sends it once, at the end, so the two cannot differ.
"""

from __future__ import annotations

import codecs
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import orjson
from msgspec import Struct, field

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.http.bodies import Json, openai_error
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

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def spell(piece: bytes) -> str:
    """A token as text. Parts of characters are spelled out, so that no two look alike."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@dataclass
class ShownToken:
    """A generated token, and the part of it that is in the answer's text."""

    scored: Scored
    shown: bytes = b""


class TextScores:
    """Matches one choice's scored tokens with its text.

    Reasoning, calls, markup and stop strings are no part of the text, and may share a token with
    it. A token's entry waits until it is known how much of the token the text holds.
    """

    def __init__(self) -> None:
        self._settled: list[ShownToken] = []
        self._waiting: deque[ShownToken] = deque()
        self._start = 0  # Of the first that waits, in the bytes of all the tokens.

    def __bool__(self) -> bool:
        """Whether `take` would give any of the text."""
        return any(entry.shown for entry in reversed(self._settled))

    def add(self, scores: Sequence[Scored]) -> None:
        self._waiting.extend(map(ShownToken, scores))

    def show(self, text: Text) -> None:
        if not self._waiting:
            return
        source = text.source
        if source is None:  # The first logs give none, so every token so far counts.
            size = sum(len(entry.scored.token.piece) for entry in self._waiting)
            source = ((self._start, self._start + size),)
        for start, end in source:
            while self._waiting and self._start < end:
                entry = self._waiting[0]
                piece = entry.scored.token.piece
                entry.shown += piece[max(start - self._start, 0) : end - self._start]
                if end < self._start + len(piece):
                    break
                self._settled.append(self._waiting.popleft())
                self._start += len(piece)

    def close(self) -> None:
        self._settled += self._waiting
        self._waiting.clear()

    def take(self) -> list[ShownToken]:
        entries, self._settled = self._settled, []
        return entries


def chat_logprobs(entries: Sequence[ShownToken]) -> Json:
    """End to end, the bytes in `content` are the text."""
    content = [
        _candidate(entry.shown, entry.scored.token.logprob)
        | {"top_logprobs": [_candidate(x.piece, x.logprob) for x in entry.scored.top]}
        for entry in entries
        if entry.shown
    ]
    return {"content": content, "refusal": None}


def _candidate(piece: bytes, logprob: float) -> Json:
    return {"token": spell(piece), "logprob": logprob, "bytes": list(piece)}


def prompt_logprobs(scores: Sequence[Scored], top: int) -> list[Json | None]:
    return [
        {
            str(c.id): {"logprob": c.logprob, "rank": c.rank, "decoded_token": spell(c.piece)}
            for c in (scored.token, *scored.top[:top])
        }
        if scored.token.rank
        else None
        for scored in scores
    ]


def completion_logprobs(scores: Sequence[Scored], offsets: list[int], top: int) -> Json:
    return {
        "tokens": [spell(scored.token.piece) for scored in scores],
        "token_logprobs": [s.token.logprob if s.token.rank else None for s in scores],
        "top_logprobs": [_alternatives(s, top) if s.token.rank else None for s in scores],
        "text_offset": offsets,
    }


def _alternatives(scored: Scored, top: int) -> dict[str, float]:
    alternatives: dict[str, float] = {}
    for candidate in (*scored.top[:top], scored.token):
        # Two ids may share a spelling. Harnesses look for the maximum, so the likelier stays.
        alternatives.setdefault(spell(candidate.piece), candidate.logprob)
    return alternatives


class TextOffsets:
    """Counts characters through a run of tokens. The parts of one character share its offset."""

    def __init__(self, start: int = 0) -> None:
        self.position = start
        self._decoder = _Utf8Decoder(errors="replace")

    def advance(self, piece: bytes) -> int:
        """Pass a token, and return where it began."""
        start = self.position
        self.position += len(self._decoder.decode(piece))
        return start


def prompt_offsets(scores: Sequence[Scored], text: str) -> list[int]:
    counter = TextOffsets()
    offsets = []
    for scored in scores:
        offsets.append(min(start := counter.advance(scored.token.piece), len(text)))
        if start == 0 and counter.position:
            # A tokenizer may put a start token and a space before the text. They take no room.
            seen = text[: counter.position]
            piece = scored.token.piece.decode(errors="ignore")
            if piece not in seen:
                counter.position = counter.position - 1 if piece.removeprefix(" ") in seen else 0
    return offsets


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
