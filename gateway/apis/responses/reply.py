"""From a job's events to a response: the items of its `output`, and the events that build them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec import structs

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.common.blocks import BlocksReply, Opener, ReplyBlock, frame
from tailrace.gateway.apis.common.prompt import encode_opaque
from tailrace.gateway.apis.responses.items import item_id, listed
from tailrace.gateway.apis.responses.request import ResponseView
from tailrace.gateway.apis.responses.tools import BUILTINS, CustomInputStream, ToolOrigin
from tailrace.gateway.http.bodies import Json, openai_error
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted, Done, Event, Failed, Reasoning, Text, Tokenized

ID_PREFIX = "resp_"

# The Open Responses specification wants these as numbers, even before a worker has chosen them.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_REQUIRED: Json = {
    "completed_at": None,  # No event tells the time, and a reply depends on nothing else.
    "max_tool_calls": None,
    "prompt_cache_key": None,
    "safety_identifier": None,
    "service_tier": "default",
    "top_logprobs": 0,
}


class OutputItem(ReplyBlock):
    """An item of a response's `output`."""

    TYPE: ClassVar[str]
    EVENT: ClassVar[str]  # As in `response.EVENT.delta`.
    FIELD: ClassVar[str]  # What holds the text in `response.EVENT.done`.
    EXTRA: ClassVar[Json] = {}  # In both of those.

    def __init__(self, job_id: str, index: int) -> None:
        self._id = item_id(self.TYPE, job_id, "o", index)
        self._index = index
        self._texts: list[str] = []
        self._status = "incomplete"

    @abstractmethod
    def _fields(self, text: str | None) -> Json:
        """What this kind of item holds. `None` is the text of one that has just opened."""

    def whole(self) -> Json:
        head = {"id": self._id, "type": self.TYPE, "status": self._status}
        return head | self._fields("".join(self._texts))

    def open(self) -> list[Json]:
        item = {"id": self._id, "type": self.TYPE, "status": "in_progress"} | self._fields(None)
        return [self._item_step("added", item)]

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return [self._step(f"{self.EVENT}.delta", {"delta": text} | self.EXTRA)] if text else []

    def close(self, complete: bool) -> list[Json]:
        self._status = "completed" if complete else "incomplete"
        return [*self._conclude("".join(self._texts)), self._item_step("done", self.whole())]

    def _conclude(self, text: str) -> list[Json]:
        return [self._step(f"{self.EVENT}.done", {self.FIELD: text} | self.EXTRA)]

    def _item_step(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}

    def _step(self, name: str, fields: Json) -> Json:
        head = {"type": f"response.{name}", "item_id": self._id, "output_index": self._index}
        return head | fields


class _TextItem(OutputItem):
    """An item with one content part."""

    FIELD = "text"
    PART: ClassVar[Json] = {}

    def open(self) -> list[Json]:
        return [*super().open(), self._part_step("added", "")]

    def _conclude(self, text: str) -> list[Json]:
        return [*super()._conclude(text), self._part_step("done", text)]

    def _fields(self, text: str | None) -> Json:
        return {"content": [] if text is None else [self._part(text)]}

    def _part(self, text: str) -> Json:
        return {"type": self.EVENT, "text": text} | self.PART

    def _part_step(self, stage: str, text: str) -> Json:
        return self._step(f"content_part.{stage}", {"content_index": 0, "part": self._part(text)})


class MessageItem(_TextItem):
    """The model's text."""

    TYPE = "message"
    EVENT = "output_text"
    EXTRA: ClassVar[Json] = {"content_index": 0, "logprobs": []}
    PART: ClassVar[Json] = {"annotations": [], "logprobs": []}

    def _fields(self, text: str | None) -> Json:
        return {"role": "assistant"} | super()._fields(text)


class ReasoningItem(_TextItem):
    """The model's reasoning."""

    TYPE = "reasoning"
    EVENT = "reasoning_text"
    EXTRA: ClassVar[Json] = {"content_index": 0}

    def __init__(self, job_id: str, index: int, encodes: bool) -> None:
        super().__init__(job_id, index)
        self._encodes = encodes

    def _fields(self, text: str | None) -> Json:
        opaque = {"encrypted_content": encode_opaque(text)} if text and self._encodes else {}
        return {"summary": []} | opaque | super()._fields(text)


class CompactionItem(OutputItem):
    """The model's summary, which is opaque to the client and so has no deltas."""

    TYPE = "compaction"

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return []

    def _conclude(self, text: str) -> list[Json]:
        return []

    def _fields(self, text: str | None) -> Json:
        return {"encrypted_content": encode_opaque(text or "")}


class FunctionCall(OutputItem):
    """A call to a function tool."""

    TYPE = "function_call"
    EVENT = "function_call_arguments"
    FIELD = "arguments"

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index)
        self._call = {"call_id": call_id, "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace

    def close(self, complete: bool) -> list[Json]:
        return self._last_delta(complete) + super().close(complete)

    def _last_delta(self, complete: bool) -> list[Json]:
        return self.add("{}") if complete and not self._texts else []

    def _fields(self, text: str | None) -> Json:
        return self._call | {self.FIELD: text or ""}


class CustomCall(FunctionCall):
    """A call to a custom tool, whose input is free text."""

    TYPE = "custom_tool_call"
    EVENT = "custom_tool_call_input"
    FIELD = "input"

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index, call_id, origin)
        self._input = CustomInputStream()

    def add(self, text: str) -> list[Json]:
        return super().add(self._input.push(text))

    def _last_delta(self, complete: bool) -> list[Json]:
        return super().add(self._input.close())


class BuiltinCall(FunctionCall):
    """A call to a built-in tool. Its arguments are an object, so nothing is sent until it ends.

    One that is cut off, or whose arguments do not fit, is delivered as written, as a function's.
    """

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index, call_id, origin)
        self._builtin = BUILTINS[origin.name]
        kind = f"{origin.name}_call"
        self._head = {"id": item_id(kind, job_id, "o", index), "type": kind, "call_id": call_id}
        self._item: Json | None = None

    def whole(self) -> Json:
        return self._item or super().whole()

    def open(self) -> list[Json]:
        return []

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return []

    def close(self, complete: bool) -> list[Json]:
        written = "".join(self._texts)
        if not complete or (fields := self._builtin.read(written)) is None:
            self._texts.clear()
            return [*super().open(), *super().add(written), *OutputItem.close(self, complete)]
        self._item = self._head | {"status": "completed"} | fields
        opening = self._item | {"status": "in_progress"}
        return [self._item_step("added", opening), self._item_step("done", self._item)]


class ResponseReply(BlocksReply):
    """A response, whole or as a stream of numbered events."""

    def __init__(self, meta: ReplyMeta, view: ResponseView) -> None:
        self._job_id = meta.id
        self._view = view
        self._items: list[OutputItem] = []
        self._sent = 0
        self._empty: Json = {
            "id": ID_PREFIX + meta.id,
            "object": "response",
            "created_at": meta.created,
            "model": meta.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        } | view.echo

    def encode(self, step: Json) -> bytes:
        self._sent += 1
        return frame(step | {"sequence_number": self._sent - 1})

    def ping(self) -> bytes:
        """A ping repeats the last sequence number, so that numbers depend on the events alone."""
        return frame(self._progress("in_progress") | {"sequence_number": self._sent - 1})

    def interruption(self, failure: Failed) -> Sequence[bytes]:
        """Like a ping, it repeats the last number, which a client resumes from."""
        step = {"type": "error", "code": failure.code, "message": failure.message, "param": None}
        return [frame(step | openai_error(failure) | {"sequence_number": self._sent - 1})]

    def unfinished(self, status: str) -> Json:
        return complete(self._empty | {"status": status})

    def begin(self, accepted: Accepted) -> list[Json]:
        for name in _SAMPLING:
            if self._empty.get(name) is None:
                self._empty[name] = getattr(accepted.sampling, name)
        if self._view.echo["background"]:
            queued = [self._progress(name, "queued") for name in ("created", "queued")]
            return [*queued, self._progress("in_progress")]
        return [self._progress("created"), self._progress("in_progress")]

    def new_block(self, opener: Opener) -> ReplyBlock:
        place = (self._job_id, len(self._items))
        if isinstance(opener, Text):
            prose = CompactionItem if self._view.compacts else MessageItem
            self._items.append(prose(*place))
        elif isinstance(opener, Reasoning):
            self._items.append(ReasoningItem(*place, self._view.seals_reasoning))
        else:
            origin = self._view.origins.get(opener.name) or ToolOrigin(opener.name)
            kind = CustomCall if origin.is_custom else FunctionCall
            kind = BuiltinCall if origin.is_builtin else kind
            self._items.append(kind(*place, opener.id, origin))
        return self._items[-1]

    def end(self, done: Done) -> list[Json]:
        if self.finish.reason != "length":
            return [self._conclude("completed", usage=_usage(done))]
        details = {"reason": "max_output_tokens"}
        return [self._conclude("incomplete", usage=_usage(done), incomplete_details=details)]

    def fail(self, failure: Failed) -> list[Json]:
        """An open item gets no `output_item.done`, on which Codex would run half a call."""
        opening = [] if self._sent else [self._progress("created")]
        problem = {"code": _code(failure), "message": failure.message}
        ending = self._conclude("failed", error=problem)
        if failure.code == "cancelled":  # The API has this status, but no event for it.
            self.body["status"] = "cancelled"
        return [*opening, ending]

    def _progress(self, name: str, status: str = "in_progress") -> Json:
        return {"type": f"response.{name}", "response": self.unfinished(status)}

    def _conclude(self, status: str, **fields: Json) -> Json:
        items = [item.whole() for item in self._items]
        self.body = self.unfinished(status) | {"output": items} | fields
        return {"type": f"response.{status}", "response": self.body}


def unfinished(meta: ReplyMeta, view: ResponseView, status: str = "queued") -> Json:
    return ResponseReply(meta, view).unfinished(status)


def complete(response: Json) -> Json:
    """The response with every required field, which one that an older release stored lacks."""
    unknown = {name: usual for name, usual in _SAMPLING.items() if response.get(name) is None}
    absent = {name: value for name, value in _REQUIRED.items() if name not in response}
    return response | unknown | absent


def counted(meta: ReplyMeta, view: None, events: Sequence[Event]) -> Json:
    answer = events[-1]
    assert isinstance(answer, Tokenized)
    return {"object": "response.input_tokens", "input_tokens": len(answer.ids)}


def compacted(meta: ReplyMeta, retained: list[Json], events: Sequence[Event]) -> Json:
    """The client puts this in place of its history, so no summary is better than half of one."""
    response = ResponseReply.fold(meta, ResponseView({"background": False}, compacts=True), events)
    if response["status"] != "completed":
        message = "The summary was cut off for lack of room; compact fewer items at a time"
        raise RequestError(message, param="input", code="context_length_exceeded")
    if not (summary := [item for item in response["output"] if item["type"] == "compaction"]):
        raise RequestError(
            "The model wrote no summary; try again", code="empty_summary", status=500
        )
    items = [listed(item, meta.id, index) for index, item in enumerate(retained)]
    kept = {name: response[name] for name in ("id", "created_at", "usage")}
    return kept | {"object": "response.compaction", "output": items + summary}


def error(failure: Failed) -> Json:
    """A worker's errors name the field `messages`, which is `input` here."""
    if failure.param == "messages":
        failure = structs.replace(failure, param="input")
    return openai_error(failure)


def _code(failure: Failed) -> str:
    """A failed response has few codes, and clients decide by them whether to retry."""
    if failure.code == "context_length_exceeded":
        return failure.code
    if failure.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if failure.status < 500 else "server_error"


def _usage(done: Done) -> Json:
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": done.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
        "total_tokens": done.prompt_tokens + done.completion_tokens,
    }
