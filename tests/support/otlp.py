"""An OTLP receiver on loopback, over HTTP and gRPC, built on the official protobuf definitions."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.processes import wait_until


class Span(NamedTuple):
    start: int
    end: int
    name: str
    trace: str
    id: str
    parent: str
    state: str
    failed: bool
    about: dict
    resource: dict


class Receiver(contextlib.ExitStack):
    """Keeps all that it is sent."""

    def __init__(self):
        super().__init__()
        self.exports = exports = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                exports.append(ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._http = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        self.callback(self._http.shutdown)

    def url(self, protocol="http/protobuf"):
        if protocol != "grpc":
            return f"http://127.0.0.1:{self._http.server_port}"
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(lambda: server.stop(None).wait())
        return f"http://127.0.0.1:{port}"

    def Export(self, request, context):
        self.exports.append(request)
        return ExportTraceServiceResponse()

    def spans(self, trace=None):
        """In the order of their starts."""
        groups = (group for export in self.exports for group in export.resource_spans)
        spans = (_read(s, g.resource) for g in groups for n in g.scope_spans for s in n.spans)
        return sorted((s for s in spans if trace in (None, s.trace)), key=lambda s: s.start)

    def wait_for(self, trace, count):
        wait_until(lambda: len(self.spans(trace)) >= count)
        return self.spans(trace)


def _read(span, resource):
    return Span(
        *(span.start_time_unix_nano, span.end_time_unix_nano, span.name),
        *(span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex(), span.trace_state),
        span.status.code == Status.STATUS_CODE_ERROR,
        *(_attributes(span), _attributes(resource)),
    )


def _attributes(owner):
    pairs = owner.attributes
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
