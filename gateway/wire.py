"""Reading bodies from HTTP requests, and writing JSON and errors back."""

from __future__ import annotations

import structlog
from aiohttp import web

from tailrace.gateway.bodies import Json, dump, invalid, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Failed

log = structlog.get_logger()

REQUEST_ID = web.RequestKey("request_id", str)  # Also the id of the request's job.
TENANT = web.RequestKey("tenant", str)
OUTCOME = web.RequestKey("outcome", Json)  # Fields for the request's line in the log.
API_PATH = web.RequestKey("api_path", str)  # The API that shapes errors, if the route does not say.

IDEMPOTENCY_KEY = "Idempotency-Key"
RESUMABLE = "X-Resumable"
SHOW_WORKERS = "X-Show-Workers"

ENCODINGS = ("gzip", "deflate", "br", "zstd")  # aiohttp decodes these, and passes any other on.
_UNENCODED = ("", "identity", "utf-8")  # Some clients put the charset in this header.


def adopt_id(request: web.Request, job_id: str) -> None:
    """Let a request go by the id of a job that others may share."""
    request[REQUEST_ID] = job_id
    structlog.contextvars.bind_contextvars(request_id=job_id)


def is_set(request: web.Request, header: str) -> bool:
    value = request.headers.get(header, "false").lower()
    if value not in ("true", "false"):
        raise invalid(header, "expected true or false")
    return value == "true"


def check_encoding(request: web.Request) -> None:
    encoding = ", ".join(request.headers.getall("Content-Encoding", ()))
    if encoding.lower() not in ENCODINGS + _UNENCODED:
        raise RequestError(
            f"Cannot decode Content-Encoding {quote(encoding)}; use one of {', '.join(ENCODINGS)}",
            code="unsupported_encoding",
            status=415,
        )


async def read_body(request: web.Request) -> bytes:
    limit = request.client_max_size
    try:
        if (request.content_length or 0) <= limit:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError:
        raise RequestError("The request body does not match its encoding headers") from None
    raise RequestError(
        f"The request body is larger than the limit of {limit} bytes",
        code="request_too_large",
        status=413,
    )


def speaks_anthropic(request: web.Request) -> bool:
    """Only its header tells Anthropic's SDK from OpenAI's on the routes that they share."""
    return f"{request.path}/".startswith("/v1/messages/") or "anthropic-version" in request.headers


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=dump(body), status=status, content_type="application/json")


def explain(error: Exception) -> Failed:
    """What to tell the client. The details of a fault of ours go to the log alone."""
    if isinstance(error, RequestError):
        return error.event
    log.error("request failed unexpectedly", exc_info=error)
    return Failed(status=500, code="internal_error", message="The gateway failed; see its log")
