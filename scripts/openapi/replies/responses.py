"""Replies of the Responses API."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from scripts.openapi.replies.common import CachedTokens, Page, Problem, ReasoningTokens
from tailrace.gateway.http.bodies import Json


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class _Item(Struct):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item, tag="message"):
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: list[Any]
    encrypted_content: str | UnsetType = UNSET


class CompactionItem(_Item, tag="compaction"):
    encrypted_content: str


class _CallItem(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallItem(_CallItem, tag="function_call"):
    arguments: str


class CustomCallItem(_CallItem, tag="custom_tool_call"):
    input: str


class ShellCallItem(_Item, tag="shell_call"):
    call_id: str
    action: Json


class LocalShellCallItem(ShellCallItem, tag="local_shell_call"):
    pass


class ApplyPatchCallItem(_Item, tag="apply_patch_call"):
    call_id: str
    operation: Json


class ToolSearchCallItem(_Item, tag="tool_search_call"):
    call_id: str
    arguments: Json
    execution: Literal["client"]


_BuiltinCall = ShellCallItem | LocalShellCallItem | ApplyPatchCallItem | ToolSearchCallItem
_Call = FunctionCallItem | CustomCallItem | _BuiltinCall
_Output = MessageItem | ReasoningItem | CompactionItem | _Call


class InputTokens(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseFailure(Struct):
    code: Literal[
        "context_length_exceeded", "invalid_prompt", "rate_limit_exceeded", "server_error"
    ]
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"]


class Response(Struct, tag_field="object", tag="response"):
    """The fields from `background` on repeat the request."""

    id: str
    created_at: int
    completed_at: None
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    error: ResponseFailure | None
    incomplete_details: IncompleteDetails | None
    output: list[_Output]
    usage: ResponseUsage | None
    service_tier: Literal["default"]
    background: bool
    frequency_penalty: float
    instructions: str | None
    max_output_tokens: int | None
    max_tool_calls: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    presence_penalty: float
    previous_response_id: str | None
    prompt_cache_key: str | None
    reasoning: Json
    safety_identifier: str | None
    store: bool
    temperature: float
    text: Json
    tool_choice: str | Json
    tools: list[Json]
    top_logprobs: int
    top_p: float
    truncation: Literal["disabled"]


class InputTokenCount(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int


class CompactedResponse(Struct, tag_field="object", tag="response.compaction"):
    """`output` has the items that are kept, and then one of the type `compaction`."""

    id: str
    created_at: int
    output: list[Json]
    usage: ResponseUsage


class InputItemList(Page, tag_field="object", tag="list"):
    data: list[Json]


class _Event(Struct):
    sequence_number: int


class ResponseEvent(_Event):
    type: Literal[
        "response.created",
        "response.queued",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: _Output


class _InItem(_Event):
    item_id: str
    output_index: int


class PartEvent(_InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class _InText(_InItem, kw_only=True):
    content_index: int
    logprobs: list[Any] | UnsetType = UNSET


class TextDeltaEvent(_InText):
    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    delta: str


class TextDoneEvent(_InText):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str


class CallDeltaEvent(_InItem):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class ArgumentsDoneEvent(_InItem, tag="response.function_call_arguments.done"):
    arguments: str


class InputDoneEvent(_InItem, tag="response.custom_tool_call_input.done"):
    input: str


class InterruptionEvent(_Event, tag="error"):
    """Ends this connection alone. The response goes on, and can be resumed."""

    code: str
    message: str
    param: None
    error: Problem


EVENTS = (
    ResponseEvent,
    ItemEvent,
    PartEvent,
    TextDeltaEvent,
    TextDoneEvent,
    CallDeltaEvent,
    ArgumentsDoneEvent,
    InputDoneEvent,
    InterruptionEvent,
)
