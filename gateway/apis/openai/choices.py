"""What chat and plain completions share: options, log-probabilities and the reply's state machine.

Events gather in a buffer for each choice. A stream sends the buffer whenever it gains output, and a
whole reply sends it once, at the end, so the two cannot differ.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import orjson
from msgspec import Meta, Struct, field, structs

from tailrace.gateway.apis.common.api import ParsedRequest, ReplyMeta, ReplyStream
from tailrace.gateway.apis.common.options import Alternatives, TextOptions
from tailrace.gateway.http.bodies import Json, openai_error, unsupported
from tailrace.gateway.http.limits import MAX_N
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
from tailrace.protocol.jobs import Generate, Prompt, Steering
from tailrace.protocol.reports import system_fingerprint

_END = b"data: [DONE]\n\n"
_MARK = "\0"  # Stands for the text in a chunk.

Delta = Text | Reasoning | CallStart | Arguments


class ChoicesView(Struct, frozen=True, omit_defaults=True):
    """The options that shape a completion's reply."""

    include_usage: bool = False
    prompt_logprobs: int | None = None
    token_ids: bool = False
    hides_reasoning: bool = False

    @property
    def format(self) -> int:
        """Of the stored spec. An older gateway would ignore the last two fields."""
        return 3 if self.token_ids or self.hides_reasoning else 1


class StreamOptions(Struct, frozen=True):
    """The `stream_options` field."""

    include_usage: bool | None = None


class ChoicesOptions(TextOptions, kw_only=True):
    """The fields that chat and plain completions share."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    n_predict: Annotated[int, Meta(ge=-1)] | None = None  # llama.cpp's name; -1 is no limit.
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False

    def generate(
        self,
        prompts: tuple[Prompt, ...],
        steering: Steering,
        *,
        max_tokens: int | None,
        logprobs: int | None,
        echo: bool = False,
        hides_reasoning: bool = False,
    ) -> ParsedRequest[ChoicesView]:
        if self.stream and self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "is not supported with 'stream'")
        if self.max_completion_tokens:
            max_tokens = self.max_completion_tokens
        elif self.n_predict is not None:
            max_tokens = None if self.n_predict < 0 else self.n_predict
        prompt_logprobs = self.prompt_logprobs
        if echo and logprobs is not None:
            prompt_logprobs = max(logprobs, prompt_logprobs or 0)
        task = Generate(
            prompts=prompts,
            n=self.n,
            sampling=self.sampling(),
            stopping=self.stopping(max_tokens, self.stops),
            reporting=structs.replace(
                self.reporting(), logprobs=logprobs, prompt_logprobs=prompt_logprobs, echo=echo
            ),
            steering=steering,
        )
        usage = bool(self.stream_options.include_usage)
        view = ChoicesView(usage, self.prompt_logprobs, self.return_token_ids, hides_reasoning)
        return self.request(task, view)


def token_text(piece: bytes) -> str:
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
        self._start = 0  # The byte offset of the first waiting token, counted over all tokens.

    def __bool__(self) -> bool:
        """Whether `take` would give any of the text."""
        return any(entry.shown for entry in reversed(self._settled))

    def add(self, scores: Sequence[Scored]) -> None:
        self._waiting.extend(map(ShownToken, scores))

    def show(self, text: Text) -> None:
        if not self._waiting:
            return
        source = text.source
        if source is None:  # An early release's log gives none, so every token so far counts.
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


def prompt_logprobs(scores: Sequence[Scored], top: int) -> list[Json | None]:
    return [
        {
            str(c.id): {"logprob": c.logprob, "rank": c.rank, "decoded_token": token_text(c.piece)}
            for c in (scored.token, *scored.top[:top])
        }
        if scored.token.rank
        else None
        for scored in scores
    ]


class ChoiceBuffer(Struct):
    """What a choice has gained since it was last sent."""

    index: int
    deltas: list[Delta] = []
    token_ids: list[int] = []  # If they were asked for.
    awaits_arguments: bool = False  # Its latest call has none yet.
    scores: TextScores = field(default_factory=TextScores)
    finish: Finish | None = None

    def take(self) -> list[Delta]:
        deltas, self.deltas = self.deltas, []
        return deltas


class ChoicesReply(ReplyStream):
    """A reply that is a list of choices. A subclass gives the shape of one choice."""

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    accepted: Accepted
    _before: bytes  # What the next chunk has before its choice.
    _usual_before: bytes
    _done: Done

    def __init__(self, meta: ReplyMeta, view: ChoicesView) -> None:
        self.meta = meta
        self.view = view
        self.buffers: list[ChoiceBuffer] = []
        self.prompt_scores: dict[int, tuple[Scored, ...]] = {}
        self._after = b'],"usage":null}\n\n' if view.include_usage else b"]}\n\n"
        self._is_plain = False  # Its chunks say nothing of tokens.
        self._around: dict[tuple[type, int], list[bytes]] = {}  # A chunk before and after its text.

    @abstractmethod
    def chunks(self, buffer: ChoiceBuffer) -> list[Json]:
        """Empty a buffer into choices for a stream, each to be a chunk."""

    @abstractmethod
    def choice(self, buffer: ChoiceBuffer) -> Json:
        """Empty a finished buffer into a choice of the whole reply."""

    def frames(self, event: Event) -> Sequence[bytes]:
        if self._is_plain:
            if type(event) is Tokens:
                return ()
            if type(event) is Text or type(event) is Reasoning:
                return self._text_frames(event)
        return self._frames(event)

    def _text_frames(self, event: Text | Reasoning) -> Sequence[bytes]:
        """After a choice's first, its chunks of one kind differ only in their text."""
        kind = type(event), event.choice
        if around := self._around.get(kind):
            return (orjson.dumps(event.text).join(around),)
        if frames := self._frames(event):
            [sample] = self._frames(structs.replace(event, text=_MARK))
            self._around[kind] = sample.rsplit(orjson.dumps(_MARK), 1)
        return frames

    def _frames(self, event: Event) -> Sequence[bytes]:
        if (buffer := self._add(event)) is not None:
            return [self._frame(choice) for choice in self.chunks(buffer)]
        if type(event) is Done:
            if not self.view.include_usage:
                return (_END,)
            return (b'%b],"usage":%b}\n\n' % (self._before, orjson.dumps(_usage(event))), _END)
        if type(event) is Failed:
            return (b"data: %b\n\n" % orjson.dumps(openai_error(event)), _END)
        return ()

    def ping(self) -> bytes:
        return b": ping\n\n"

    @classmethod
    def fold(cls, meta: ReplyMeta, view: ChoicesView, events: Sequence[Event]) -> Json:
        reply = cls(meta, view)
        for event in events:
            reply._add(event)
        return reply.whole()

    def whole(self) -> Json:
        return (
            self._envelope(self.WHOLE_OBJECT)
            | self.opening()
            | {
                "choices": [self.choice(buffer) for buffer in self.buffers],
                "usage": _usage(self._done),
            }
        )

    def opening(self) -> Json:
        """The fields of the whole reply that a stream has in its first chunk only."""
        return {}

    def prompt_token_ids(self, prompt: int) -> Json:
        """vLLM's field, if it was asked for."""
        return {"prompt_token_ids": self.accepted.prompts[prompt]} if self.view.token_ids else {}

    def take_token_ids(self, buffer: ChoiceBuffer) -> Json:
        """The same for a choice's new tokens, unless they would give hidden reasoning away."""
        if not self.view.token_ids:
            return {}
        ids, buffer.token_ids = buffer.token_ids, []
        return {"token_ids": None if self.view.hides_reasoning else ids}

    def prompt_logprobs(self, prompt: int) -> Json:
        """vLLM's field, if it was asked for."""
        if (top := self.view.prompt_logprobs) is None:
            return {}
        return {"prompt_logprobs": prompt_logprobs(self.prompt_scores[prompt], top)}

    def _frame(self, choice: Json) -> bytes:
        before, self._before = self._before, self._usual_before
        return before + orjson.dumps(choice) + self._after

    def _add(self, event: Event) -> ChoiceBuffer | None:
        """Returns a buffer that is worth sending. Scores wait for the text that they belong to."""
        if type(event) is Tokens:
            if event.scores:
                self.buffers[event.choice].scores.add(event.scores)
            if self.view.token_ids:
                self.buffers[event.choice].token_ids += event.ids
        elif type(event) is Text:
            buffer = self.buffers[event.choice]
            buffer.deltas.append(event)
            buffer.scores.show(event)
            return buffer
        elif type(event) is Reasoning and self.view.hides_reasoning:
            pass
        elif isinstance(event, Reasoning | CallStart | Arguments):
            buffer = self.buffers[event.choice]
            buffer.deltas.append(event)
            buffer.awaits_arguments = type(event) is CallStart
            return buffer
        elif type(event) is CallEnd:
            if self.buffers[event.choice].awaits_arguments:  # Clients parse them, and "" fails.
                return self._add(Arguments(event.choice, event.index, "{}"))
        elif type(event) is Finish:
            buffer = self.buffers[event.choice]
            buffer.finish = event
            buffer.scores.close()
            return buffer
        elif type(event) is Accepted:
            self.accepted = event
            self._is_plain = event.reporting.logprobs is None and not self.view.token_ids
            # Chunks differ only in their choice, so the rest is encoded once.
            envelope = self._envelope(self.CHUNK_OBJECT)
            self._before, self._usual_before = (
                b'data: %b,"choices":[' % orjson.dumps(fields)[:-1]
                for fields in (envelope | self.opening(), envelope)
            )
            self.buffers = [ChoiceBuffer(index) for index in range(len(event.prompts) * event.n)]
        elif type(event) is PromptScores:
            self.prompt_scores[event.prompt] = event.scores
        elif type(event) is Done:
            self._done = event
        return None

    def _envelope(self, kind: str) -> Json:
        return {
            "id": self.ID_PREFIX + self.meta.id,
            "object": kind,
            "created": self.meta.created,
            "model": self.meta.model,
            # Only a worker with this fingerprint may add to the log.
            "system_fingerprint": system_fingerprint(self.accepted.fingerprint),
        }


def make_choice(buffer: ChoiceBuffer, key: str, content: object, logprobs: Json | None) -> Json:
    choice = {"index": buffer.index, key: content, "logprobs": logprobs, "finish_reason": None}
    if buffer.finish is not None:
        choice["finish_reason"] = buffer.finish.reason
        choice["stop_reason"] = buffer.finish.stop
    return choice


def _usage(done: Done) -> Json:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.completion_tokens,
        "total_tokens": done.prompt_tokens + done.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
    }
