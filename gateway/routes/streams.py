"""`/v1/streams`: continue or cancel a detached job, whichever gateway took it."""

from __future__ import annotations

import re

from aiohttp import web

from tailrace.gateway.http.bodies import missing
from tailrace.gateway.http.connection import (
    API_PATH,
    IDEMPOTENCY_KEY,
    adopt_id,
    json_response,
)
from tailrace.gateway.http.keys import TENANT, shows_workers
from tailrace.gateway.serving.relay import LAST_EVENT_ID, Relay, decode_spec, read_position
from tailrace.gateway.serving.submit import idempotent_id
from tailrace.protocol.errors import RequestError
from tailrace.protocol.queue.producer import NO_SUCH_STREAM, Producer

_JOB_ID = re.compile("[0-9a-f]{32}")


class StreamRoutes:
    """The routes that resume and cancel a detached job."""

    def __init__(self, producer: Producer, relay: Relay) -> None:
        self._producer = producer
        self._relay = relay

    def install(self, app: web.Application) -> None:
        app.router.add_get("/v1/streams/{id}", self._resume, allow_head=False)
        app.router.add_delete("/v1/streams/{id}", self._cancel)
        app.router.add_delete("/v1/streams", self._cancel)

    async def _resume(self, request: web.Request) -> web.StreamResponse:
        job_id = _job_id(request)
        async with self._producer.attach(job_id, owner=request[TENANT].owner) as job_log:
            spec = decode_spec(job_log.view)
            request[API_PATH] = spec.path
            event_id = request.headers.get(LAST_EVENT_ID)
            after = read_position(event_id, job_id) if event_id else None
            if spec.stream or after or "text/event-stream" in request.headers.get("Accept", ""):
                if shows_workers(request):
                    self._producer.track_workers(job_log)
                return await self._relay.stream(request, spec, job_log, with_ids=True, after=after)
            return await self._relay.whole(request, spec, job_log)

    async def _cancel(self, request: web.Request) -> web.Response:
        job_id = _job_id(request)
        if not await self._producer.cancel(job_id, owner=request[TENANT].owner):
            raise RequestError.from_event(NO_SUCH_STREAM)
        return json_response({"id": job_id, "object": "stream", "ended": True})


def _job_id(request: web.Request) -> str:
    """A client that has had no headers yet knows its job only by its idempotency key."""
    job_id = request.match_info.get("id") or idempotent_id(request)
    if job_id is None:
        raise missing(IDEMPOTENCY_KEY)
    if not _JOB_ID.fullmatch(job_id):  # Only an id that a gateway could have made reaches Redis.
        raise RequestError.from_event(NO_SUCH_STREAM)
    adopt_id(request, job_id)
    return job_id
