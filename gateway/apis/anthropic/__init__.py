"""Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`."""

from __future__ import annotations

from tailrace.gateway.apis.anthropic.reply import MessageReply, MessageView, counted
from tailrace.gateway.apis.anthropic.request import MessagesBody, MessagesPrompt, parse, parse_count
from tailrace.gateway.apis.common.api import Api
from tailrace.gateway.http.bodies import anthropic_error

API = Api(
    parse=parse,
    reads=(MessagesPrompt, MessagesBody),
    whole=MessageReply.fold,
    stream=MessageReply,
    view_type=MessageView | None,
    error=anthropic_error,
)
COUNT_TOKENS = Api(parse=parse_count, reads=(MessagesPrompt,), whole=counted, error=anthropic_error)
