"""OpenAI's `POST /v1/responses`, `/v1/responses/input_tokens` and `/v1/responses/compact`."""

from __future__ import annotations

from tailrace.gateway.apis.common.api import Api
from tailrace.gateway.apis.common.options import ConstraintFields
from tailrace.gateway.apis.responses import reply, request
from tailrace.gateway.apis.responses.request import ResponsesBody, ResponsesPrompt, ResponseView

API = Api(
    parse=request.parse,
    reads=(ResponsesPrompt, ResponsesBody, ConstraintFields),
    whole=reply.ResponseReply.fold,
    stream=reply.ResponseReply,
    error=reply.error,
    view_type=ResponseView,
    queued=reply.unfinished,
    # Codex compacts its history on this event, and ignores the status.
    streamed_refusals=frozenset({"context_length_exceeded"}),
)
INPUT_TOKENS = Api(
    parse=request.parse_count, reads=(ResponsesPrompt,), whole=reply.counted, error=reply.error
)
COMPACT = Api(
    parse=request.parse_compact,
    reads=(ResponsesPrompt, ResponsesBody),
    whole=reply.compacted,
    error=reply.error,
)
