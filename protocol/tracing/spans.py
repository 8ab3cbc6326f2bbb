"""A request's trace: the gateway's span, and under it one for each stage of the request's job.

No span descends from a worker's, because a worker that is killed exports nothing. Redis notes each
stage, and so the next worker can report the one that was cut short.

A job's `trace` field in Redis is its `Origin` as a line of JSON. `note_stage` in common.lua adds a
line for each stage. Another layout would need a field of another name.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec
from msgspec import Struct

if TYPE_CHECKING:
    from tailrace.protocol.metrics.recording import JobUsage
    from tailrace.protocol.tracing.sdk import OpenSpan, SpanRecorder

recorder: SpanRecorder | None = None
"""Set while this process exports spans."""

_TRACEPARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?"
)
_LONGEST_REQUEST_ID = 128
_LONGEST_TRACESTATE = 512  # As much as W3C Trace Context asks everybody to pass on.

_SPAN_NAMES = {"preparing": "prepare", "running": "run"}  # In any other stage, the job waits.


class Origin(Struct, frozen=True, omit_defaults=True):
    """What ties a job to its client's logs and trace."""

    client_request_id: str = ""
    traceparent: str = ""  # The client's.
    parent: str = ""  # The `traceparent` of the workers' spans, if the request is sampled.
    tracestate: str = ""
    key: str = ""  # The key's name.

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        """A header that is malformed fails no request: W3C Trace Context has it ignored."""
        given = headers.get("X-Request-Id", "")[:_LONGEST_REQUEST_ID]
        request_id = "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in given)
        match = _TRACEPARENT.fullmatch(headers.get("traceparent", ""))
        if not match or (match[1] == "00" and match[3]):  # Only later versions may have more.
            return cls(request_id)
        traceparent, state = f"00-{match[2]}", headers.get("tracestate", "")
        if len(state) > _LONGEST_TRACESTATE or not state.isascii():
            state = ""
        is_sampled = int(traceparent[-2:], 16) & 1
        return cls(request_id, traceparent, traceparent if is_sampled else "", state)

    @property
    def log_fields(self) -> dict[str, str]:
        fields = {
            "client_request_id": self.client_request_id,
            "traceparent": self.traceparent,
            "trace_id": (self.traceparent or self.parent)[3:35],
        }
        return {name: value for name, value in fields.items() if value}


class _Stage(NamedTuple):
    start: int  # Nanoseconds, on Redis's clock.
    name: str  # `preparing`, `running`, `waiting`, or `expired` for a wait after a lease ran out.
    worker: str  # Empty for a wait.


class ClaimTrace:
    """A worker's part of a trace: its hold on a job, the wait before, and any hold cut short."""

    def __init__(self, stored: bytes = b"") -> None:
        head, *self._stages = stored.split(b"\n")
        self.origin = msgspec.json.decode(head, type=Origin) if head else Origin()
        self.replayed_tokens = 0  # Those that earlier workers generated.
        self._span: OpenSpan | None = None
        self._offset = 0  # From this process's clock to Redis's, which keeps all stages in order.

    def start(self, job_id: str, model: str) -> None:
        if not recorder or not self.origin.parent:
            return
        origin, start = self.origin, recorder.start
        job = {
            "tailrace.request_id": job_id,
            "tailrace.key": origin.key,
            "gen_ai.request.model": model,
        }
        *earlier, previous, own = map(_read_stage, self._stages)
        self._offset = own.start - time.monotonic_ns()

        def span_of(stage: _Stage) -> OpenSpan:
            about = job | {"tailrace.worker": stage.worker or None}
            name = _SPAN_NAMES.get(stage.name, "queue")
            return start(name, origin.parent, origin.tracestate, about, at=stage.start)

        if previous.name == "expired" and earlier[-1].worker:
            lost = {"tailrace.outcome": "worker_lost"}
            span_of(earlier[-1]).end(lost, failed=True, at=previous.start)
        if not previous.worker:
            span_of(previous).end({}, at=own.start)
        self._span = span_of(own)

    def end(self, usage: JobUsage, how: str = "") -> None:
        """`how` is for a job that goes on elsewhere. Only the first call counts."""
        span, self._span = self._span, None
        if span:
            outcome = how or usage.outcome or "cancelled_or_moved"
            about = {
                "tailrace.outcome": outcome,
                "tailrace.prompt_tokens": usage.prompt_tokens or None,
                "tailrace.cached_tokens": usage.cached_tokens or None,
                "tailrace.completion_tokens": usage.generated_tokens or None,
                "tailrace.replayed_tokens": self.replayed_tokens or None,
            }
            span.end(about, failed=outcome == "failed", at=time.monotonic_ns() + self._offset)


def _read_stage(line: bytes) -> _Stage:
    start, name, worker = line.decode().split(" ")
    return _Stage(1000 * int(start), name, worker)
