"""The one handler behind every API: turn a POST into a job, or join the job that it repeats."""

from __future__ import annotations

import hashlib
import time

from aiohttp import web
from msgspec.structs import replace

from tailrace.gateway.apis.base import ReplyMeta, ReplyStores
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.bodies import invalid
from tailrace.gateway.limits import MAX_IDEMPOTENCY_KEY
from tailrace.gateway.models import ModelResolver
from tailrace.gateway.pictures.gatherer import ImageResolver, ResolvedTask, has_links
from tailrace.gateway.relay import Relay
from tailrace.gateway.tickets import ReplySpec, decode_spec, encode_spec
from tailrace.gateway.wire import (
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
)
from tailrace.protocol.jobs import Task
from tailrace.protocol.submitter import DetachOptions, Producer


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
        """A repeat only joins its job, which has the pictures even if their links have expired."""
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
