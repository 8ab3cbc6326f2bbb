"""The gateway's span of a request, from which all the spans of its job descend."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
from aiohttp import web
from msgspec.structs import replace

from tailrace.protocol.tracing import spans
from tailrace.protocol.tracing.spans import Origin

_OUTCOME_ATTRIBUTES = {  # No other field of a request's line in the log is exported.
    "key": "tailrace.key",
    "model": "gen_ai.request.model",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class RequestTrace:
    """The gateway's part of a trace. One that is never ended exports nothing."""

    def __init__(self, headers: Mapping[str, str], method: str, route: str | None) -> None:
        self.origin = origin = Origin.of(headers)
        self._span = None
        if recorder := spans.recorder:
            name = f"{method} {route}" if route else method
            about = {"http.request.method": method, "http.route": route}
            self._span = recorder.start(
                name, origin.traceparent, origin.tracestate, about, is_server=True
            )
            self.origin = replace(origin, parent=self._span.traceparent)

    def stored(self, key: str) -> bytes:
        """What goes with the job of the key that has this name. Empty if no worker needs any."""
        return msgspec.json.encode(replace(self.origin, key=key)) if self.origin.log_fields else b""

    def end(self, request_id: str, status: int, outcome: Mapping[str, object]) -> None:
        """`outcome` has the fields of the request's line in the log."""
        if self._span:
            about = {name: outcome.get(field) for field, name in _OUTCOME_ATTRIBUTES.items()}
            about["http.response.status_code"] = status
            about["tailrace.request_id"] = request_id
            about["tailrace.client_request_id"] = self.origin.client_request_id or None
            # A stream that fails has long since been given its status.
            self._span.end(about, failed=status >= 500 or (status < 400 and "error" in outcome))


TRACE = web.RequestKey("trace", RequestTrace)
