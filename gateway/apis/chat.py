"""`POST /v1/chat/completions`."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tailrace.gateway.apis.base import Api, ParsedRequest
from tailrace.gateway.apis.choices import (
    CallBuffer,
    ChoiceBuffer,
    ChoicesReply,
    ChoicesView,
    make_choice,
)
from tailrace.gateway.apis.constraints import ConstraintFields, parse_constraint
from tailrace.gateway.apis.conversation import ChatPrompt, parse_chat
from tailrace.gateway.apis.errors import openai_error
from tailrace.gateway.apis.logprobs import chat_logprobs
from tailrace.gateway.apis.options import Alternatives, ChoicesOptions
from tailrace.gateway.apis.prompting import PromptOptions
from tailrace.gateway.apis.steering import Mode, steer
from tailrace.gateway.apis.unsupported import refuse_unsupported
from tailrace.gateway.bodies import Json, convert, invalid, load, missing


class _FunctionName(Struct):
    name: str


class _NamedTool(Struct):
    function: _FunctionName


class _AllowedTools(Struct):
    tools: list[_NamedTool]
    mode: Literal["auto", "required"] = "auto"


class _ChatToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: _FunctionName | None = None
    allowed_tools: _AllowedTools | None = None


class _ChatBody(ChoicesOptions, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Mode | _ChatToolChoice = "auto"
    parallel_tool_calls: bool = True


def parse(data: bytes) -> ParsedRequest[ChoicesView]:
    fields = load(data)
    body = convert(fields, _ChatBody)
    refuse_unsupported(fields)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    mode, chosen = _choose(body.tool_choice)
    chat = parse_chat(fields, chosen)
    is_named = isinstance(body.tool_choice, _ChatToolChoice) and body.tool_choice.type == "function"
    steering = steer(
        chat.tools,
        mode,
        chosen,
        parallel=body.parallel_tool_calls and not is_named,
        constraint=parse_constraint(fields),
        budget=convert(fields, PromptOptions).budget,
    )
    return body.call(
        (chat,),
        steering,
        max_tokens=body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
    )


def _choose(choice: Mode | _ChatToolChoice) -> tuple[Mode, list[str]]:
    if isinstance(choice, str):
        return choice, []
    if choice.type == "function" and choice.function:
        return "required", [choice.function.name]
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names = [tool.function.name for tool in allowed.tools]
        return allowed.mode if names else "none", names
    raise missing(f"tool_choice.{choice.type}")


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    _opened = False

    def deltas(self, draft: ChoiceBuffer) -> list[Json]:
        # A stream empties its draft at every event, so a delta holds one thing.
        delta: Json = {}
        if draft.texts:
            delta["content"] = draft.take_text()
        elif draft.reasoning:
            delta["reasoning_content"] = draft.take_reasoning()
        elif draft.calls:
            delta["tool_calls"] = [{"index": c.index} | _call_json(c) for c in draft.take_calls()]
        logprobs = chat_logprobs(draft.take_scores()) if draft.scores else None
        choice = make_choice(draft, "delta", delta, logprobs)
        if self._opened:
            return [choice]
        # The SDK needs choices to open in order. They open with the first output and no sooner,
        # because benchmarks take the first chunk for the first token.
        self._opened = True
        role = {"role": "assistant", "content": ""}
        return [
            *(make_choice(ChoiceBuffer(d.index), "delta", role, None) for d in self.drafts),
            choice,
        ]

    def choice(self, draft: ChoiceBuffer) -> Json:
        message: Json = {"role": "assistant", "content": draft.take_text(), "refusal": None}
        if draft.reasoning:
            message["reasoning_content"] = draft.take_reasoning()
        if draft.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call_json(call) for call in draft.take_calls()]
        scored = self.accepted.reporting.logprobs is not None
        logprobs = chat_logprobs(draft.take_scores()) if scored else None
        return make_choice(draft, "message", message, logprobs)

    def whole(self) -> Json:
        return super().whole() | self.prompt_logprobs(0)


def _call_json(call: CallBuffer) -> Json:
    function = {"arguments": "".join(call.arguments)}
    if call.start is None:
        return {"function": function}
    function = {"name": call.start.name} | function
    return {"id": call.start.id, "type": "function", "function": function}


API = Api(
    parse=parse,
    reads=(_ChatBody, ChatPrompt, ConstraintFields),
    whole=ChatReply.fold,
    stream=ChatReply,
    error=openai_error,
    view_type=ChoicesView,
)
