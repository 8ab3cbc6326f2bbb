"""The routes, and what happens around every request: its id, its key, its errors, its log line."""

from __future__ import annotations

import asyncio
import time
from functools import partial

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from tailrace.gateway.apis.table import APIS
from tailrace.gateway.batches.dispatcher import Dispatcher
from tailrace.gateway.batches.feeder import LineFeeder
from tailrace.gateway.batches.store import BatchStore
from tailrace.gateway.http.access import Cors, OriginGuard
from tailrace.gateway.http.bodies import anthropic_error, openai_error, quote
from tailrace.gateway.http.connection import (
    API_PATH,
    ENCODINGS,
    OUTCOME,
    REQUEST_ID,
    StallWatch,
    check_encoding,
    json_response,
    speaks_anthropic,
    to_failure,
)
from tailrace.gateway.http.intake import Intake
from tailrace.gateway.http.keys import RATE_HEADERS, TENANT, ApiKeys
from tailrace.gateway.http.processes import GatewayProcess, RequestCounts
from tailrace.gateway.http.tracing import TRACE, RequestTrace
from tailrace.gateway.routes import health, openapi, version
from tailrace.gateway.routes.batches import BatchRoutes
from tailrace.gateway.routes.console import page
from tailrace.gateway.routes.fleet import FleetRoutes
from tailrace.gateway.routes.metrics import MetricsRoute
from tailrace.gateway.routes.models import ModelRoutes
from tailrace.gateway.routes.responses import ResponseRoutes
from tailrace.gateway.routes.roles import check_role
from tailrace.gateway.routes.streams import StreamRoutes
from tailrace.gateway.serving.images import ImageResolver
from tailrace.gateway.serving.relay import Relay
from tailrace.gateway.serving.store import ResponseStore
from tailrace.gateway.serving.submit import ModelResolver, RequestSubmitter
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Failed
from tailrace.protocol.jobs import new_job_id
from tailrace.protocol.queue.producer import Producer

log = structlog.get_logger()

RELAY = web.AppKey("relay", Relay)
_COUNTS = web.AppKey("counts", RequestCounts)
_API_KEYS = web.AppKey("api_keys", ApiKeys)
_GUARD = web.AppKey("guard", OriginGuard)

_KEYLESS = page.PATHS | health.PATHS | {openapi.PATH, version.PATH}
_POLLED = frozenset({"/metrics", "/v1/fleet", "/v1/usage", "/v1/models"})
_UNKNOWN = "unknown"  # In place of a route, which is never a path of the client's.
_CLIENT_LEFT = 499  # As nginx logs it.
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": ", ".join(ENCODINGS)},
    503: {"Retry-After": "1"},
}


def create_app(
    settings: GatewaySettings, producer: Producer, process: GatewayProcess | None = None
) -> web.Application:
    app = web.Application(
        middlewares=[_record, _shape_errors, _admit], client_max_size=settings.max_body_size
    )
    app[_API_KEYS] = keys = ApiKeys(settings, producer)
    if not settings.has_keys:
        app[_GUARD] = OriginGuard(settings)
    app.on_response_prepare.append(_add_headers)
    Intake(settings).install(app)
    StallWatch(settings.send_timeout).install(app)
    if settings.cors_origins:
        Cors(settings.cors_origins).install(app, app.middlewares.index(_admit))

    models = ModelResolver(producer, settings.default_model)
    responses = ResponseStore(producer, settings)
    images = ImageResolver(settings)
    app[RELAY] = relay = Relay(settings, responses.save)
    submitter = RequestSubmitter(
        producer, models, relay, responses, images, settings.stream_retention
    )
    batches = BatchStore(producer)
    feeder = LineFeeder(settings, producer, batches, models, responses, images, keys.tenant_of)
    dispatcher = Dispatcher(settings, batches, feeder, responses)
    app.cleanup_ctx.extend([keys.running, images.running, dispatcher.running])

    for path, api in APIS.items():
        app.router.add_route(api.method, path, partial(submitter.handle, path))
    StreamRoutes(producer, relay).install(app)
    ResponseRoutes(responses, relay).install(app)
    BatchRoutes(settings, batches, dispatcher.wake).install(app)
    ModelRoutes(producer, models).install(app)
    fleet = FleetRoutes(settings, producer)
    fleet.install(app)
    MetricsRoute(settings.cell, fleet, lambda: app[_COUNTS].read(), process).install(app)
    openapi.install(app)
    version.install(app)
    page.install(app)
    health.install(app, producer)
    routes = [resource.canonical for resource in app.router.resources()]
    app[_COUNTS] = RequestCounts([*routes, _UNKNOWN], process)
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(RATE_HEADERS, {}))
    if REQUEST_ID in request:
        response.headers["X-Request-Id"] = request[REQUEST_ID]
        if speaks_anthropic(request):
            response.headers["Request-Id"] = request[REQUEST_ID]


@web.middleware
async def _record(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Give the request an id and one line in the log. Neither path nor body goes into it."""
    request[REQUEST_ID] = new_job_id()
    request[OUTCOME] = {}
    resource = request.match_info.route.resource
    route = resource.canonical if resource else None
    request[TRACE] = trace = RequestTrace(request.headers, request.method, route)
    names = {"request_id": request[REQUEST_ID], **trace.origin.log_fields}
    status, start = _CLIENT_LEFT, time.monotonic()
    with structlog.contextvars.bound_contextvars(**names):
        try:
            response = await handler(request)
            status = response.status
            return response
        finally:
            request.app[_COUNTS].add(route or _UNKNOWN, status)
            is_routine = request.path in _KEYLESS or (request.path in _POLLED and status == 200)
            if not is_routine:
                trace.end(request[REQUEST_ID], status, request[OUTCOME])
            (log.debug if is_routine else log.info)(
                "request",
                method=request.method,
                route=route,
                status=status,
                seconds=round(time.monotonic() - start, 3),
                **request[OUTCOME],
            )


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        message = f"{quote(request.path)} does not take {request.method}; use {allowed}"
        response = _error_response(request, Failed(405, "method_not_allowed", message))
        response.headers["Allow"] = allowed
        return response
    except web.HTTPNotFound:
        message = f"There is no route {quote(request.path)}"
        return _error_response(request, Failed(404, "unknown_route", message))
    except TooManyRequests as error:
        response = _error_response(request, error.event)
        response.headers["Retry-After"] = str(error.retry_after)
        return response
    except Exception as error:
        if isinstance(error, ConnectionError) and _client_left(request):
            # A write noticed before aiohttp did, which would have cancelled this task.
            raise asyncio.CancelledError from None
        return _error_response(request, to_failure(error))


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Load balancers probe under any host name.
    if _GUARD in request.app and request.path not in health.PATHS:
        request.app[_GUARD].check(request)
    if request.path not in _KEYLESS:
        # /metrics shows nothing that a key owns, and has to answer while Redis is away.
        keys, bind = request.app[_API_KEYS], request.path != "/metrics"
        request[TENANT] = tenant = await keys.authenticate(request.headers, bind=bind)
        request[OUTCOME]["key"] = tenant.name
        check_role(request, tenant)
    check_encoding(request)
    return await handler(request)


def _client_left(request: web.Request) -> bool:
    return request.transport is None or request.transport.is_closing()


def _error_response(request: web.Request, failure: Failed) -> web.Response:
    request[OUTCOME]["error"] = failure.code
    api = APIS.get(request.get(API_PATH, request.path))
    shape = anthropic_error if speaks_anthropic(request) else openai_error
    response = json_response((api.error if api else shape)(failure), failure.status)
    response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
    return response
