"""OpenAI's `POST /v1/responses`."""

from __future__ import annotations

from tailrace.gateway.apis.base import Api
from tailrace.gateway.apis.responses.reply import ResponseReply, error, unfinished, whole
from tailrace.gateway.apis.responses.request import Body, View, parse

API = Api(
    parse=parse,
    reads=(Body,),
    whole=whole,
    stream=ResponseReply,
    error=error,
    view_type=View,
    receipt=unfinished,
    # Codex compacts its history on this event, and ignores the status.
    streamed_refusals=frozenset({"context_length_exceeded"}),
)
