import socket
import subprocess
import sys

import pytest
from structlog.testing import capture_logs

from tailrace.gateway.http.tracing import RequestTrace
from tailrace.protocol.tracing import spans
from tailrace.protocol.tracing.export import exporting_spans
from tests.support.processes import clean_env

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
SERVES_A_REQUEST = """
import sys
import tailrace.gateway.server
from tailrace.gateway.http.tracing import RequestTrace
from tailrace.protocol.tracing.export import exporting_spans

{before}
with exporting_spans("gateway", "1"):
    RequestTrace({{}}, "POST", "/").end("id", 200, {{}})
print([name for name, module in sys.modules.items() if module and "opentelemetry" in name])
"""


def serve_in_new_process(before="", **variables):
    command = [sys.executable, "-c", SERVES_A_REQUEST.format(before=before)]
    return subprocess.check_output(command, env=clean_env(**variables), text=True, timeout=20)


def serve(monkeypatch, variables, headers=None):
    """The lines that were logged."""
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with capture_logs() as lines, exporting_spans("gateway", "1"):
        RequestTrace(headers or {}, "POST", "/").end("id", 200, {})
    return lines


def test_without_the_variables_nothing_of_opentelemetry_is_imported():
    assert serve_in_new_process() == "[]\n"


def test_variables_without_the_extra_name_the_remedy_and_stop_nothing():
    missing = "sys.modules['opentelemetry'] = None"
    assert "`tracing` extra" in serve_in_new_process(missing, OTEL_TRACES_EXPORTER="otlp")


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, "[]"),
        ({"OTEL_TRACES_EXPORTER": "none"}, "[]"),
        ({ENDPOINT: ""}, "[]"),
        ({ENDPOINT: "", "OTEL_SERVICE_NAME": "llm"}, f"set {ENDPOINT}"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "'zipkin' is not installed"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "choose http/protobuf or grpc"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, "tracing is on"),
    ],
)
def test_variables_that_export_nothing(monkeypatch, receiver, variables, said):
    assert said in str(serve(monkeypatch, {ENDPOINT: receiver.url()} | variables))
    assert receiver.exports == []


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_last_spans_are_exported_at_exit(monkeypatch, receiver, protocol):
    variables = {
        ENDPOINT: receiver.url(protocol),
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_SERVICE_NAME": "llm",
        "OTEL_RESOURCE_ATTRIBUTES": "team=search",
    }
    serve(monkeypatch, variables, {"traceparent": TRACEPARENT, "tracestate": "vendor=1"})
    (span,) = receiver.spans()
    assert (span.trace, span.parent, span.state) == ("a" * 32, "b" * 16, "vendor=1")
    assert (span.resource["service.name"], span.resource["team"]) == ("llm", "search")
    assert spans.recorder is None


def test_warnings_of_the_sdk_quote_no_credential_and_no_client(monkeypatch, receiver, caplog):
    variables = {ENDPOINT: receiver.url(), "OTEL_EXPORTER_OTLP_HEADERS": "Authorization: hunter2"}
    serve(monkeypatch, variables, {"traceparent": TRACEPARENT, "tracestate": "hunter2"})
    assert caplog.text.count("(withheld)") == 2
    assert "hunter2" not in caplog.text
    assert len(receiver.spans()) == 1


@pytest.mark.usefixtures("receiver")
def test_collector_that_never_answers_holds_up_no_exit():
    """The SDK alone would wait for 30 s, which is more than the process is given."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        serve_in_new_process(**{ENDPOINT: url, "OTEL_EXPORTER_OTLP_TIMEOUT": "600"})
        with silent.accept()[0] as connection:
            assert connection.recv(15) == b"POST /v1/traces"
