"""From a request to a job in the queue of the model that it names."""

from __future__ import annotations

import contextlib
import hashlib
import time
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from tailrace.gateway.apis.common.api import ParsedRequest, ReplyMeta
from tailrace.gateway.apis.table import APIS, RESPONSES
from tailrace.gateway.http.bodies import dump, invalid, quote
from tailrace.gateway.http.connection import (
    IDEMPOTENCY_KEY,
    OUTCOME,
    REQUEST_ID,
    RESUMABLE,
    adopt_id,
    is_set,
    json_response,
)
from tailrace.gateway.http.intake import reading_body
from tailrace.gateway.http.keys import RATE_HEADERS, TENANT, shows_workers
from tailrace.gateway.http.limits import MAX_IDEMPOTENCY_KEY
from tailrace.gateway.http.sharing import Budget, Hold, compute
from tailrace.gateway.http.tracing import TRACE
from tailrace.gateway.serving.images import ImageResolver, ResolvedTask, has_links
from tailrace.gateway.serving.relay import Relay, ReplySpec, decode_spec, encode_spec
from tailrace.gateway.serving.store import ResponseStore
from tailrace.protocol.errors import RequestError, check_task
from tailrace.protocol.jobs import ImageData, Task, images_in, model_task
from tailrace.protocol.queue.log_reader import LogReader
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.reports import ModelCard
from tailrace.protocol.tenants import ANONYMOUS, Tenant


class ModelResolver:
    """Finds the served model that a request means."""

    def __init__(self, producer: Producer, default: str | None) -> None:
        self._producer = producer
        self._default = default

    async def resolve(
        self, name: str | None, tenant: Tenant = ANONYMOUS, task: Task | None = None
    ) -> ModelCard:
        """The model of that name, or else the default. With neither, the only one for the task.

        To a tenant, the models that it may not use do not exist.
        """
        card = await self._producer.find_model(name) if name else None
        card = card or await self._default_for(tenant, task)
        if not card or not tenant.may_use(card.name, card.queue):
            if name is not None:
                raise _not_found(f"The model {quote(name)} does not exist; see /v1/models")
            card = await self._only_one(tenant, task)
        if task:
            check_task(card.name, card.task, task)
        return card

    async def _default_for(self, tenant: Tenant, task: Task | None) -> ModelCard | None:
        """It stands in for its own task only: two models' vectors must never mix by a typo."""
        if not self._default:
            return None
        card = await self._producer.find_model(self._default)
        if not card and tenant.may_use(self._default):
            raise _not_found(f"The default model {quote(self._default)} is not served yet")
        return card if card and can_do(card, task) else None

    async def _only_one(self, tenant: Tenant, task: Task | None) -> ModelCard:
        cards = [c for c in await self._producer.models() if tenant.may_use(c.name, c.queue)]
        if not cards:
            raise _not_found("No model is served yet; start a worker")
        if not (able := [card for card in cards if can_do(card, task)]):
            return cards[0]  # Its refusal names both tasks.
        # Any model can tokenize, but a client that names none means the one that it chats with.
        if not task or not model_task(task):
            able = [card for card in able if card.task in ("generate", None)] or able
        able = [card for card in able if not card.adapter] or able
        if len({(card.queue, card.adapter) for card in able}) > 1:
            reason = "it is required while several models could serve the request"
            raise invalid("model", reason, code="missing_required_parameter")
        return able[0]


def can_do(card: ModelCard, task: Task | None) -> bool:
    """A model that no worker has loaded yet may be for any task."""
    return not task or not card.task or model_task(task) in (card.task, None)


def _not_found(message: str) -> RequestError:
    return RequestError(message, param="model", code="model_not_found", status=404)


class RequestSubmitter:
    """The one handler of every API. It makes a request's job, or joins the job that it repeats."""

    def __init__(
        self,
        producer: Producer,
        models: ModelResolver,
        relay: Relay,
        responses: ResponseStore,
        images: ImageResolver,
        retention: float,
    ) -> None:
        self._producer = producer
        self._models = models
        self._relay = relay
        self._responses = responses
        self._images = images
        self._retention = retention
        # A short request may stand for long stored responses, so few are read at a time.
        message = "This API key has too many requests that wait for stored responses."
        self._readings = Budget(16, 16, message, "concurrency")

    async def handle(self, path: str, request: web.Request) -> web.StreamResponse:
        api = APIS[path]
        is_resumable = api.generates and is_set(request, RESUMABLE)
        tracks_workers = api.generates and shows_workers(request)
        # A client that disconnects cancels this task, and so a job that is not detached.
        async with contextlib.AsyncExitStack() as following:
            spec, job_log, is_background = await self._submit(
                path, request, is_resumable, following
            )
            if spec.stream:
                if tracks_workers:
                    self._producer.track_workers(job_log)
                return await self._relay.stream(request, spec, job_log, with_ids=is_resumable)
            if is_background and api.queued:
                return json_response(api.queued(spec.meta, spec.view))
            return await self._relay.whole(request, spec, job_log)

    async def _submit(
        self,
        path: str,
        request: web.Request,
        is_resumable: bool,
        following: contextlib.AsyncExitStack,
    ) -> tuple[ReplySpec, LogReader, bool]:
        """Queue the job, and say if it runs in the background. Its body and images end here."""
        api, tenant = APIS[path], request[TENANT]
        async with contextlib.AsyncExitStack() as memory:
            body = await memory.enter_async_context(reading_body(request))
            if api.method == "GET":
                body = dump(dict(request.query))
            digest = ""
            if api.generates and (job_id := idempotent_id(request)):
                adopt_id(request, job_id)
                digest = await compute(len(body), _digest, path, body)
            parsed: ParsedRequest[Any] = await compute(len(body), api.parse, body)

            card = await self._models.resolve(parsed.model, tenant, parsed.task)
            request[OUTCOME]["model"] = card.name
            if digest and path == RESPONSES:
                await self._responses.check_id(request[REQUEST_ID], tenant.owner)
            if parsed.refers_to:
                await memory.enter_async_context(self._readings.reserving(1))
                parsed = await self._responses.resolve(parsed, tenant.owner)
            image_data: ImageData = {}
            if images_in(parsed.task):
                hold = memory.enter_context(self._images.holding())
                task, image_data = await self._resolve_images(
                    parsed.task, request, hold, may_repeat=bool(digest)
                )
                parsed = replace(parsed, task=task)
            job = parsed.job(request[REQUEST_ID], tenant.owner, card.adapter)
            meta = ReplyMeta(job.id, int(time.time()), parsed.model or card.name)
            spec = ReplySpec(path, meta, parsed.view, parsed.stream and api.generates)
            detached = None
            if is_resumable or digest or parsed.background:
                detached = self._detach(spec, digest)

            submission = self._producer.submit(
                job,
                card,
                image_data=image_data,
                tenant=tenant,
                detached=detached,
                trace=request[TRACE].stored(tenant.name),
                note=lambda admission: request.setdefault(RATE_HEADERS, admission.headers),
            )
            job_log = await following.enter_async_context(submission)
        if detached and job_log.view != detached.view:  # An earlier request made the job.
            spec = decode_spec(job_log.view)
        return spec, job_log, parsed.background

    async def _resolve_images(
        self, task: Task, request: web.Request, hold: Hold, *, may_repeat: bool
    ) -> ResolvedTask:
        """A repeat only joins its job, which has the images even if their links have expired."""
        job_id, owner = request[REQUEST_ID], request[TENANT].owner
        with contextlib.suppress(RequestError):  # A shard that is away may well not be this job's.
            if may_repeat and has_links(task) and await self._producer.status(job_id, owner=owner):
                return task, {}
        return await self._images.resolve(task, hold)

    def _detach(self, spec: ReplySpec, digest: str) -> DetachOptions:
        retention = self._retention
        if spec.is_stored:  # No gateway may be there to store the reply.
            retention = max(retention, self._responses.expiry)
        return DetachOptions(view=encode_spec(spec), retention=retention, digest=digest)


def _digest(path: str, body: bytes) -> str:
    return hashlib.sha256(b"%b %b" % (path.encode(), body)).hexdigest()


def idempotent_id(request: web.Request) -> str | None:
    """The id of the job that this caller's `Idempotency-Key` stands for, on every gateway."""
    if (key := request.headers.get(IDEMPOTENCY_KEY)) is None:
        return None
    if not 0 < len(key) <= MAX_IDEMPOTENCY_KEY:
        raise invalid(IDEMPOTENCY_KEY, f"expected 1 to {MAX_IDEMPOTENCY_KEY} characters")
    named = f"tailrace idempotency key:{request[TENANT].owner}:{key}"
    return hashlib.sha256(named.encode(errors="surrogateescape")).hexdigest()[:32]
