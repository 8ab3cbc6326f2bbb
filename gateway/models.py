"""Which models are served: `/v1/models`, and the model that a request means."""

from __future__ import annotations

from datetime import UTC, datetime

from aiohttp import web

from tailrace.gateway.bodies import Json, invalid, quote
from tailrace.gateway.wire import json_response, speaks_anthropic
from tailrace.protocol.catalog import ModelCard
from tailrace.protocol.errors import RequestError
from tailrace.protocol.submitter import Producer


class ModelResolver:
    def __init__(self, producer: Producer, default: str | None = None) -> None:
        self._producer = producer
        self._default = default

    async def resolve(self, name: str | None) -> ModelCard:
        """The model of that name, or else the default. Failing that, `None` is the only model."""
        for wanted in (name, self._default):
            if wanted and (card := await self._producer.find_model(wanted)):
                return card
        if self._default:
            raise _not_found(f"The default model {quote(self._default)} is not served yet")
        if name is not None:
            raise _not_found(f"The model {quote(name)} does not exist; see /v1/models")
        cards = await self._producer.models()
        if not cards:
            raise _not_found("No model is served yet; start a worker")
        if len({card.queue for card in cards}) > 1:
            reason = "it is required while several models are served"
            raise invalid("model", reason, code="missing_required_parameter")
        return cards[0]

    async def index(self, request: web.Request) -> web.Response:
        cards = sorted(await self._producer.models(), key=lambda card: card.name)
        if not speaks_anthropic(request):
            return json_response({"object": "list", "data": [_describe(card) for card in cards]})
        first, last = (cards[0].name, cards[-1].name) if cards else (None, None)
        data = [_describe_to_anthropic(card) for card in cards]
        return json_response({"data": data, "has_more": False, "first_id": first, "last_id": last})

    async def retrieve(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        card = await self.resolve(name)
        describe = _describe_to_anthropic if speaks_anthropic(request) else _describe
        return json_response(describe(card) | ({"id": name} if name.isprintable() else {}))


def _not_found(message: str) -> RequestError:
    return RequestError(message, param="model", code="model_not_found", status=404)


def _describe(card: ModelCard) -> Json:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "tailrace",
        "max_model_len": card.max_model_len,
        "implementation": card.implementation,
    }


def _describe_to_anthropic(card: ModelCard) -> Json:
    return _describe(card) | {
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(card.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card.max_model_len,
    }
