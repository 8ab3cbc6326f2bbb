"""Which models are served: `/v1/models`, and the model that a request means.

The one handler behind every API: turn a POST into a job, or join the job that it repeats.
"""

from __future__ import annotations

import hashlib
import time
from datetime import UTC, datetime

from aiohttp import web
from msgspec.structs import replace

from tailrace.gateway.apis.common.api import ReplyMeta, ReplyStores
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.http.bodies import Json, invalid, quote
from tailrace.gateway.http.connection import (
    IDEMPOTENCY_KEY,
    OUTCOME,
    REQUEST_ID,
    RESUMABLE,
    SHOW_WORKERS,
    TENANT,
    adopt_id,
    is_set,
    json_response,
    read_body,
    speaks_anthropic,
)
from tailrace.gateway.http.limits import MAX_IDEMPOTENCY_KEY
from tailrace.gateway.serving.images import ImageResolver, ResolvedTask, has_links
from tailrace.gateway.serving.relay import Relay, ReplySpec, decode_spec, encode_spec
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Task
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.reports import ModelCard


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


class RequestSubmitter:
    def __init__(
        self,
        producer: Producer,
        models: ModelResolver,
        relay: Relay,
        memories: ReplyStores,
        gatherer: ImageResolver,
        retention: float,
    ) -> None:
        self._producer = producer
        self._models = models
        self._relay = relay
        self._memories = memories
        self._gatherer = gatherer
        self._retention = retention

    async def handle(self, path: str, request: web.Request) -> web.StreamResponse:
        api, memory, tenant = APIS[path], self._memories.get(path), request[TENANT]
        body = await read_body(request)
        is_resumable = api.generates and is_set(request, RESUMABLE)
        shows_workers = api.generates and is_set(request, SHOW_WORKERS)
        digest = ""
        if api.generates and (job_id := idempotent_id(request)):
            adopt_id(request, job_id)
            digest = hashlib.sha256(b"%b %b" % (path.encode(), body)).hexdigest()
        call = api.parse(body)
        del body  # It may be large, and this frame lasts as long as the stream.

        card = await self._models.resolve(call.model)
        request[OUTCOME]["model"] = card.name
        if memory and digest:
            await memory.check_id(request[REQUEST_ID], tenant)
        if memory and call.refers_to:
            call = await memory.recall(call, tenant)
        task, image_data = await self._gather(call.task, request, may_repeat=bool(digest))
        call = replace(call, task=task)
        job = call.job(request[REQUEST_ID], tenant)
        stamp = ReplyMeta(job.id, int(time.time()), call.model or card.name)
        ticket = ReplySpec(path, stamp, call.view, call.stream and api.generates)
        detached = None
        if is_resumable or digest or call.background:
            detached = self._detach(ticket, digest)

        # A client that disconnects cancels this task, and so a job that is not detached.
        submission = self._producer.submit(
            job, card, image_data=image_data, owner=tenant, detached=detached
        )
        async with submission as feed:
            if detached and feed.view != detached.view:  # An earlier request made the job.
                ticket = decode_spec(feed.view)
            if ticket.stream:
                if shows_workers:
                    self._producer.track_workers(feed)
                return await self._relay.stream(request, ticket, feed, with_ids=is_resumable)
            if call.background and api.receipt:
                return json_response(api.receipt(ticket.stamp, ticket.view))
            return await self._relay.whole(request, ticket, feed)

    async def _gather(self, task: Task, request: web.Request, *, may_repeat: bool) -> ResolvedTask:
        """A repeat only joins its job, which has the images even if their links have expired."""
        job_id, tenant = request[REQUEST_ID], request[TENANT]
        if may_repeat and has_links(task) and await self._producer.standing(job_id, owner=tenant):
            return task, {}
        return await self._gatherer.gather(task)

    def _detach(self, ticket: ReplySpec, digest: str) -> DetachOptions:
        retention, memory = self._retention, self._memories.get(ticket.path)
        if memory and memory.keeps(ticket.view):  # No gateway may be there to store the reply.
            retention = max(retention, memory.expiry)
        return DetachOptions(view=encode_spec(ticket), retention=retention, digest=digest)


def idempotent_id(request: web.Request) -> str | None:
    """The id of the job that this caller's `Idempotency-Key` stands for, on every gateway."""
    if (key := request.headers.get(IDEMPOTENCY_KEY)) is None:
        return None
    if not 0 < len(key) <= MAX_IDEMPOTENCY_KEY:
        raise invalid(IDEMPOTENCY_KEY, f"expected 1 to {MAX_IDEMPOTENCY_KEY} characters")
    named = f"tailrace idempotency key:{request[TENANT]}:{key}"
    return hashlib.sha256(named.encode(errors="surrogateescape")).hexdigest()[:32]
