"""From a job's events to a response and its stream."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from tailrace.gateway.apis.common.api import ReplyMeta
from tailrace.gateway.apis.common.blocks import BlocksReply, Opener, ReplyBlock, frame
from tailrace.gateway.apis.responses import output
from tailrace.gateway.apis.responses.items import listed
from tailrace.gateway.apis.responses.request import ResponseView
from tailrace.gateway.apis.responses.tools import ToolOrigin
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


class ResponseReply(BlocksReply):
    def __init__(self, stamp: ReplyMeta, view: ResponseView) -> None:
        self._job_id = stamp.id
        self._view = view
        self._items: list[output.OutputItem] = []
        self._sent = 0
        self._empty: Json = {
            "id": ID_PREFIX + stamp.id,
            "object": "response",
            "created_at": stamp.created,
            "model": stamp.model,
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
        """It repeats the last number, so that numbers depend on the events alone."""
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
            prose = output.CompactionItem if self._view.compacts else output.MessageItem
            self._items.append(prose(*place))
        elif isinstance(opener, Reasoning):
            self._items.append(output.ReasoningItem(*place, self._view.seals_reasoning))
        else:
            origin = self._view.origins.get(opener.name) or ToolOrigin(opener.name)
            kind = output.CustomCall if origin.is_custom else output.FunctionCall
            kind = output.BuiltinCall if origin.is_builtin else kind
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


def whole(stamp: ReplyMeta, view: ResponseView, events: Sequence[Event]) -> Json:
    return ResponseReply(stamp, view).fold(events)


def unfinished(stamp: ReplyMeta, view: ResponseView, status: str = "queued") -> Json:
    return ResponseReply(stamp, view).unfinished(status)


def complete(response: Json) -> Json:
    """The response with every required field, which one that an older release stored lacks."""
    unknown = {name: usual for name, usual in _SAMPLING.items() if response.get(name) is None}
    absent = {name: value for name, value in _REQUIRED.items() if name not in response}
    return response | unknown | absent


def counted(stamp: ReplyMeta, view: None, events: Sequence[Event]) -> Json:
    answer = events[-1]
    assert isinstance(answer, Tokenized)
    return {"object": "response.input_tokens", "input_tokens": len(answer.ids)}


def compacted(stamp: ReplyMeta, retained: list[Json], events: Sequence[Event]) -> Json:
    """The client puts this in place of its history, so no summary is better than half of one."""
    response = whole(stamp, ResponseView({"background": False}, compacts=True), events)
    if response["status"] != "completed":
        message = "The summary was cut off for lack of room; compact fewer items at a time"
        raise RequestError(message, param="input", code="context_length_exceeded")
    if not (summary := [item for item in response["output"] if item["type"] == "compaction"]):
        raise RequestError(
            "The model wrote no summary; try again", code="empty_summary", status=500
        )
    items = [listed(item, stamp.id, index) for index, item in enumerate(retained)]
    kept = {name: response[name] for name in ("id", "created_at", "usage")}
    return kept | {"object": "response.compaction", "output": items + summary}


def error(failure: Failed) -> Json:
    """A worker calls any conversation `messages`."""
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
