"""Switches tracing on, if the standard `OTEL_*` variables ask for it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import structlog

from tailrace.protocol.tracing import spans

if TYPE_CHECKING:
    from tailrace.protocol.tracing.sdk import SpanRecorder

_DESTINATIONS = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)
_OFF_SWITCHES = {"OTEL_SDK_DISABLED": "true", "OTEL_TRACES_EXPORTER": "none"}

log = structlog.get_logger()


@contextlib.contextmanager
def exporting_spans(service: str, version: str) -> Iterator[None]:
    """Whatever is wrong with the variables, the process runs: platforms set them for every pod."""
    spans.recorder = recorder = _start(service, version)
    try:
        yield
    finally:
        spans.recorder = None
        if recorder:
            recorder.close()


def _start(service: str, version: str) -> SpanRecorder | None:
    given = {name: value for name, value in os.environ.items() if name[:5] == "OTEL_" and value}
    if not given or any(given.get(name, "").lower() == off for name, off in _OFF_SWITCHES.items()):
        return None
    if given.keys().isdisjoint(_DESTINATIONS):
        log.info("tracing is off, as spans have nowhere to go; set OTEL_EXPORTER_OTLP_ENDPOINT")
        return None
    try:
        from tailrace.protocol.tracing.sdk import SpanRecorder

        recorder = SpanRecorder(service, version)
    except ImportError as error:
        log.error(
            "tracing is off: OTEL_* asks for it, but the OpenTelemetry SDK is not installed; "
            "install Tailrace with its `tracing` extra",
            missing=error.name,
        )
        return None
    except (ValueError, OSError) as error:
        log.error("tracing is off; correct the OTEL_* variables", cause=str(error))
        return None
    log.info("tracing is on")
    return recorder
