"""Real processes export their spans over OTLP, and log what ties a request to its client."""

import itertools
import secrets
import signal

import openai
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import wait_until

pytest.importorskip("opentelemetry.sdk")

from tests.support.otlp import Receiver

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CLIENT_SPAN = "b" * 16
PROMPT, SECRET = "Marmalade", "sk-quince"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server, smol):
    folder = tmp_path_factory.mktemp("tracing")
    (folder / "keys.toml").write_text(f'[search]\nkey = "{SECRET}"\n')
    model = tiny_checkpoint(folder / "model", tokenizer=smol)
    with Receiver() as receiver, Deployment(folder, redis_server.url, "tracing") as fleet:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url())
            patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
            fleet.front = fleet.gateway("--key-file", folder / "keys.toml")
            fleet.workers = [fleet.worker(model, "--lease", 1.5) for _ in range(2)]
        fleet.receiver = receiver
        for process in (fleet.front, *fleet.workers):
            process.wait_ready()
        yield fleet


def complete(fleet, headers, prompt=PROMPT, max_tokens=2, **options):
    client = fleet.front.client.with_options(api_key=SECRET, default_headers=headers)
    options = {"extra_body": {"ignore_eos": True}} | options
    return client.completions.create(model=MODEL, prompt=prompt, max_tokens=max_tokens, **options)


def new_trace(flags="01"):
    trace = secrets.token_hex(16)
    return trace, {"traceparent": f"00-{trace}-{CLIENT_SPAN}-{flags}", "X-Request-Id": "order 7"}


def lines(process, event, **fields):
    return [line for line in process.logged(event) if fields.items() <= line.items()]


def test_request_with_no_traceparent_starts_the_trace_that_its_logs_name(fleet):
    complete(fleet, {"X-Request-Id": "first"})
    (line,) = wait_until(lambda: lines(fleet.front, "request", client_request_id="first"))
    root, *stages = fleet.receiver.wait_for(line["trace_id"], 5)
    assert (root.name, root.parent) == ("POST /v1/completions", "")
    assert [span.name for span in stages] == ["queue", "prepare", "queue", "run"]


def test_request_that_its_client_does_not_sample_is_only_logged(fleet):
    (unsampled, headers), (sampled, later) = new_trace("00"), new_trace()
    complete(fleet, headers)
    complete(fleet, later)
    fleet.receiver.wait_for(sampled, 5)
    assert fleet.receiver.spans(unsampled) == []
    names = {"traceparent": headers["traceparent"], "client_request_id": "order 7"}
    assert lines(fleet.front, "request", **names)
    wait_until(lambda: any(lines(worker, "job ended", **names) for worker in fleet.workers))


def test_refusal_exports_its_code_and_nothing_that_the_client_wrote(fleet):
    trace, headers = new_trace()
    with pytest.raises(openai.BadRequestError, match=PROMPT):
        complete(fleet, headers, extra_body={"structured_outputs": {"regex": f"({PROMPT}"}})
    root, _, prepare = fleet.receiver.wait_for(trace, 3)
    assert (root.about["http.response.status_code"], root.failed) == (400, False)
    assert root.about["error.type"]
    assert prepare.about["tailrace.outcome"] == "rejected"
    assert PROMPT not in str(fleet.receiver.exports)


def test_repeat_in_another_trace_joins_the_job_and_a_new_one_shares_its_prefix(fleet):
    prompt = list(range(100, 140))
    first, repeat = (
        complete(fleet, new_trace()[1] | {"Idempotency-Key": "once"}, prompt) for _ in range(2)
    )
    assert repeat == first
    # Of two more, one at least meets a worker that has run the prompt.
    usages = [complete(fleet, new_trace()[1], prompt).usage for _ in range(2)]
    assert max(usage.prompt_tokens_details.cached_tokens for usage in usages) == 32


def test_takeover_is_one_trace_with_no_orphan(fleet):
    """It comes last, because it leaves one worker."""
    trace, headers = new_trace()
    usage = {"stream_options": {"include_usage": True}}
    chunks = complete(fleet, headers, max_tokens=1000, stream=True, **usage)
    next(chunks)
    killed = fleet.holder(chunks.response.headers["X-Request-Id"], fleet.workers)
    fleet.receiver.wait_for(trace, 3)
    killed.signal(signal.SIGKILL)
    *_, last = chunks

    root, *stages = fleet.receiver.wait_for(trace, 7)
    assert [(span.name, span.about.get("tailrace.outcome")) for span in stages] == [
        *(("queue", None), ("prepare", "accepted")),
        *(("queue", None), ("run", "worker_lost")),
        *(("queue", None), ("run", "completed")),
    ]
    assert root.parent == CLIENT_SPAN
    assert {span.parent for span in stages} == {root.id}
    assert all(a.end == b.start for a, b in itertools.pairwise(stages[2:]))
    assert root.start < stages[0].start < stages[-1].start < root.end
    assert [span for span in (root, *stages) if span.failed] == [stages[3]]
    for span in (root, *stages):
        assert (span.about["tailrace.key"], span.about["gen_ai.request.model"]) == ("search", MODEL)
        service = "tailrace-gateway" if span is root else "tailrace-worker"
        assert span.resource["service.name"] == service
    assert root.about["gen_ai.usage.input_tokens"] == last.usage.prompt_tokens
    assert root.about["gen_ai.usage.output_tokens"] == 1000
    assert 0 < stages[5].about["tailrace.replayed_tokens"] < 1000

    (successor,) = (worker for worker in fleet.workers if worker is not killed)
    assert lines(killed, "worker ready", worker=stages[3].about["tailrace.worker"])
    assert lines(successor, "worker ready", worker=stages[5].about["tailrace.worker"])
    assert lines(successor, "job resumed", trace_id=trace, client_request_id="order 7")
    exported = str(fleet.receiver.exports)
    assert PROMPT not in exported
    assert SECRET not in exported
