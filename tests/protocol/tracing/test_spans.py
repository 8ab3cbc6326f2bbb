import contextlib

import msgspec
import pytest

from tailrace.protocol.events import Done, Failed, Tokens
from tailrace.protocol.tracing.export import exporting_spans
from tailrace.protocol.tracing.spans import Origin
from tests.protocol.support import CARD, job

TRACE, PARENT = "a" * 32, "b" * 16
SAMPLED = f"00-{TRACE}-{PARENT}-01"
STORED = msgspec.json.encode(Origin.of({"traceparent": SAMPLED, "X-Request-Id": "a\nb"}))


@pytest.mark.parametrize(
    ("header", "kept"),
    [
        (SAMPLED, SAMPLED),
        (f"00-{TRACE}-{PARENT}-00", f"00-{TRACE}-{PARENT}-00"),
        (f"01-{TRACE}-{PARENT}-01-more", SAMPLED),
        (f"{SAMPLED}-more", None),
        (f"{SAMPLED}\n", None),
        (SAMPLED.upper(), None),
        (f"ff-{TRACE}-{PARENT}-01", None),
        (f"00-{'0' * 32}-{PARENT}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        ("\udcff", None),
    ],
)
def test_only_a_valid_traceparent_is_logged(header, kept):
    expected = {"traceparent": kept, "trace_id": TRACE} if kept else {}
    assert Origin.of({"traceparent": header}).log_fields == expected


@pytest.mark.parametrize(
    ("given", "kept"),
    [('"é" {%s}', '"é" {%s}'), ("x" * 8000, "x" * 128), ("\x1b[2J\n\udcff\u202e", "�[2J���")],
    ids=["text", "long", "controls"],
)
def test_request_id_is_bounded_text(given, kept):
    origin = Origin.of({"X-Request-Id": given, "traceparent": SAMPLED, "tracestate": given})
    assert origin.log_fields["client_request_id"] == kept
    assert len(msgspec.json.encode(origin)) < 1000


@pytest.fixture
def exported(monkeypatch, receiver):
    """Ends the export, and returns all spans."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url())
    receiver.enter_context(export := contextlib.ExitStack())
    export.enter_context(exporting_spans("worker", "1"))

    def spans():
        export.close()
        return receiver.spans()

    return spans


def story(spans):
    return [(s.name, s.about.get("tailrace.outcome"), s.failed) for s in spans]


def die(worker):
    """Nothing more is heard of it, and its leases end."""
    worker.heartbeat(0, alive=False)


WAIT = "queue", None, False
PREPARED = [WAIT, ("prepare", "accepted", False), WAIT]


async def test_each_stage_of_a_job_that_loses_two_workers_has_one_span(producer, hands, exported):
    workers = [hands() for _ in range(4)]
    async with producer.submit(job(), CARD, trace=STORED):
        preparer, drained, killed, last = workers
        preparer.take()
        die(preparer)
        (claim,) = drained.claim_all()
        drained.say(claim, Tokens(0, (1,)))
        drained.release([claim])
        (claim,) = killed.claim_all()
        killed.say(claim, Tokens(0, (2,)))
        die(killed)
        (claim,) = last.claim_all()
        last.say(claim, Tokens(0, (3,)), Done(3, 0, 3))
    spans = exported()
    assert story(spans) == [
        *(WAIT, ("prepare", "worker_lost", True), *PREPARED),
        *(("run", "handed_over", False), WAIT, ("run", "worker_lost", True), WAIT),
        ("run", "completed", False),
    ]
    holders = [span.about["tailrace.worker"] for span in spans if span.name != "queue"]
    assert holders == [worker.id for worker in (preparer, drained, drained, killed, last)]
    assert {(span.trace, span.parent) for span in spans} == {(TRACE, PARENT)}
    tokens = [spans[-1].about[f"tailrace.{kind}_tokens"] for kind in ("replayed", "completion")]
    assert tokens == [2, 3]


async def test_failure_is_exported_without_its_message(producer, hands, exported, receiver):
    worker = hands()
    async with producer.submit(job(), CARD, trace=STORED):
        (claim,) = worker.claim_all()
        worker.say(claim, Failed(500, "generation_failed", "It quotes the prompt."))
    assert story(exported()) == [*PREPARED, ("run", "failed", True)]
    assert "quotes" not in str(receiver.exports)


async def test_cancelled_job_ends_its_span(producer, hands, exported):
    worker = hands()
    async with producer.submit(job(), CARD, trace=STORED) as feed:
        worker.claim_all()
        await producer.cancel(feed.job_id)
        worker.heartbeat(1)
    assert story(exported()) == [*PREPARED, ("run", "cancelled_or_moved", False)]


async def test_job_without_a_trace_has_no_span_and_no_history(producer, hands, exported):
    worker = hands()
    async with producer.submit(job(), CARD) as feed:
        (claim,) = worker.claim_all()
        worker.say(claim, Done(3, 0, 0))
        assert not await producer.client.hexists(producer.keys.job(feed.job_id), "trace")
    assert exported() == []
