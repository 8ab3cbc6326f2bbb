"""The two shapes of an error. OpenAI's is also that of routes with none of their own."""

from __future__ import annotations

from tailrace.gateway.bodies import Json
from tailrace.protocol.events import Failed

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def openai_error(failure: Failed) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "server_error"
    return {
        "error": {
            "message": failure.message,
            "type": _TYPES.get(failure.status, usual),
            "param": failure.param,
            "code": failure.code,
        }
    }


def anthropic_error(failure: Failed) -> Json:
    """With `param` and `code` added, which Anthropic's lacks."""
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(failure.status, usual)
    return {"type": "error", "error": openai_error(failure)["error"] | {"type": kind}}
