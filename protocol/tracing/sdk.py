"""All that touches the OpenTelemetry SDK. It is imported only when spans are to be exported."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_EXPORT_DELAY = 500  # Milliseconds. A killed process loses this much, and would lose the SDK's 5 s.
_LAST_EXPORT_TIMEOUT = 2.0  # Seconds. The SDK would wait 30 for a collector that is down.
# Their warnings quote a client's `tracestate`, and the credentials for the collector.
_QUOTING_LOGGERS = "opentelemetry.trace.span", "opentelemetry.util.re"

_PROPAGATOR = TraceContextTextMapPropagator()


class OpenSpan:
    """A span that has started. Times are nanoseconds since the epoch, and now by default."""

    def __init__(self, span: Span) -> None:
        self._span = span

    @property
    def traceparent(self) -> str:
        """What makes another span its child. Empty if it is not sampled."""
        context = self._span.get_span_context()
        if not context.trace_flags.sampled:
            return ""
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def end(self, about: Mapping[str, Any], *, failed: bool = False, at: int | None = None) -> None:
        self._span.set_attributes(_known(about))
        if failed:
            self._span.set_status(StatusCode.ERROR)
        self._span.end(at)


class SpanRecorder:
    """Starts spans, and exports those that have ended from a bounded queue, on its own thread."""

    def __init__(self, service: str, version: str) -> None:
        for name in _QUOTING_LOGGERS:
            logging.getLogger(name).addFilter(_withhold_arguments)
        names = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(",")
        exporters = [_exporter(name.strip()) for name in names]
        defaults = {"service.name": service, "service.version": version}
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_DELAY
        for exporter in exporters:
            processor = BatchSpanProcessor(exporter, schedule_delay_millis=delay)
            self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("tailrace", version)

    def start(
        self,
        name: str,
        traceparent: str,
        tracestate: str,
        about: Mapping[str, Any],
        *,
        is_server: bool = False,
        at: int | None = None,
    ) -> OpenSpan:
        parent = _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": tracestate})
        kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
        return OpenSpan(self._tracer.start_span(name, parent, kind, _known(about), start_time=at))

    def close(self) -> None:
        last_export = threading.Thread(target=self._provider.shutdown, daemon=True)
        last_export.start()
        last_export.join(_LAST_EXPORT_TIMEOUT)


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = (
            os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
            or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
            or "http/protobuf"
        )
        if protocol not in _OTLP_EXPORTERS:
            raise ValueError(f"the OTLP protocol is {protocol!r}; choose http/protobuf or grpc")
        name = _OTLP_EXPORTERS[protocol]
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        raise ValueError(f"the exporter {name!r} is not installed; check OTEL_TRACES_EXPORTER")
    exporter: SpanExporter = installed[name].load()()
    return exporter


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _withhold_arguments(record: logging.LogRecord) -> bool:
    record.args = ("(withheld)",) * len(record.args or ())
    return True
