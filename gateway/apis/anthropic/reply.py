"""From a job's events to Anthropic's message and its stream."""

from __future__ import annotations

import base64
import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec import Struct, structs

from tailrace.gateway.apis.anthropic.arguments import ToolInputStream
from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.common.blocks import BlocksReply, Opener, ReplyBlock, frame
from tailrace.gateway.apis.common.prompt import encode_opaque
from tailrace.gateway.http.bodies import Json, anthropic_error
from tailrace.protocol.events import (
    Accepted,
    CallStart,
    Done,
    Event,
    Failed,
    Finish,
    Output,
    Text,
    Tokenized,
)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageView(Struct, frozen=True, omit_defaults=True):
    """The options that shape a message. A reply spec holds `None` if neither is set."""

    format: ClassVar[int] = 2  # The reply spec's version. In version 1 the view is `None`.

    only_caches: bool = False  # `max_tokens` is 0, so the job's one token is left out.
    omits_thinking: bool = False


class _ContentBlock(ReplyBlock):
    def __init__(self, index: int, empty: Json) -> None:
        self._index = index
        self._empty = empty
        self.whole = dict(empty)

    def open(self) -> list[Json]:
        return [{"type": "content_block_start", "index": self._index, "content_block": self._empty}]

    def close(self, complete: bool) -> list[Json]:
        return [*self._complete(complete), {"type": "content_block_stop", "index": self._index}]

    def _delta(self, kind: str, field: str, text: str) -> list[Json]:
        delta = {"type": f"{kind}_delta", field: text}
        step = {"type": "content_block_delta", "index": self._index, "delta": delta}
        return [step] if text else []

    @abstractmethod
    def _complete(self, complete: bool) -> list[Json]:
        """Fill in `whole`, and return the last deltas."""


class _TextBlock(_ContentBlock):
    """Text or thinking. Hidden thinking shows no text, and travels in its signature instead."""

    def __init__(self, index: int, kind: str, *, is_hidden: bool = False) -> None:
        signature = {"signature": ""} if kind == "thinking" else {}
        super().__init__(index, {"type": kind, kind: ""} | signature)
        self._kind = kind
        self._is_hidden = is_hidden
        self._texts: list[str] = []

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return [] if self._is_hidden else self._delta(self._kind, self._kind, text)

    def _complete(self, complete: bool) -> list[Json]:
        text = "".join(self._texts)
        self.whole[self._kind] = "" if self._is_hidden else text
        if self._kind == "text":
            return []
        self.whole["signature"] = encode_opaque(text) if self._is_hidden else _sign(text)
        return self._delta("signature", "signature", self.whole["signature"])


def _sign(thinking: str) -> str:
    """Nothing checks a signature, but clients drop thinking that has none."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


class _ToolUseBlock(_ContentBlock):
    def __init__(self, index: int, call: CallStart) -> None:
        super().__init__(index, {"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._input = ToolInputStream()

    def add(self, text: str) -> list[Json]:
        return self._delta("input_json", "partial_json", self._input.push(text))

    def _complete(self, complete: bool) -> list[Json]:
        rest, self.whole["input"] = self._input.close(complete)
        return self._delta("input_json", "partial_json", rest)


class MessageReply(BlocksReply):
    """Anthropic's message, whole or as a stream of events."""

    def __init__(self, meta: ReplyMeta, view: MessageView | None) -> None:
        self._view = view or MessageView()
        self._content: list[Json] = []
        self._empty: Json = {
            "id": f"msg_{meta.id}",
            "type": "message",
            "role": "assistant",
            "model": meta.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, accepted: Accepted) -> list[Json]:
        self._accepted = accepted
        # How much of the prompt is cached shows only once the job runs.
        usage = _usage(Done(len(accepted.prompts[0]), 0, 0))
        return [{"type": "message_start", "message": self._empty | {"usage": usage}}]

    def new_block(self, opener: Opener) -> ReplyBlock:
        index = len(self._content)
        block: _ContentBlock
        if isinstance(opener, CallStart):
            block = _ToolUseBlock(index, opener)
        elif isinstance(opener, Text):
            block = _TextBlock(index, "text")
        else:
            block = _TextBlock(index, "thinking", is_hidden=self._view.omits_thinking)
        self._content.append(block.whole)
        return block

    def end(self, done: Done) -> list[Json]:
        stop: Json = {"stop_reason": _STOP_REASONS[self.finish.reason], "stop_sequence": None}
        if self.finish.reason == "stop" and isinstance(self.finish.stop, str):
            stop = {"stop_reason": "stop_sequence", "stop_sequence": self.finish.stop}
        elif self.finish.reason == "length" and self._filled_the_context(done):
            stop["stop_reason"] = "model_context_window_exceeded"
        usage = _usage(done)
        self.body = self._empty | stop | {"content": self._content, "usage": usage}
        return [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]

    def fail(self, failure: Failed) -> list[Json]:
        return [anthropic_error(failure)]

    def ping(self) -> bytes:
        return frame({"type": "ping"})

    def steps(self, event: Event) -> list[Json]:
        if self._view.only_caches:
            if isinstance(event, Output):
                return []
            if isinstance(event, Finish):
                event = Finish(event.choice, "length")
            elif isinstance(event, Done):
                event = structs.replace(event, completion_tokens=0, reasoning_tokens=0)
        return super().steps(event)

    def _filled_the_context(self, done: Done) -> bool:
        """Whether the room ran out before `max_tokens` did."""
        job, written = self._accepted, done.completion_tokens
        is_full = done.prompt_tokens + written >= job.max_model_len
        return is_full and written != job.stopping.max_tokens


def counted(meta: ReplyMeta, view: None, events: Sequence[Event]) -> Json:
    answer = events[-1]
    assert isinstance(answer, Tokenized)
    return {"input_tokens": len(answer.ids)}


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens - done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": done.cached_tokens,
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"thinking_tokens": done.reasoning_tokens},
    }
