import contextlib

import pytest

from tests.support.chaos.checker import SeenBatch, SeenStream, batch_flaws, stream_flaws
from tests.support.chaos.faults import FAILOVER, RESHARD
from tests.support.chaos.sandbox import NEEDS, Sandbox, is_possible


@pytest.mark.timeout(900)
def test_streams_and_batches_come_through_one_fault_of_each_kind_unchanged(tmp_path):
    if not is_possible():
        pytest.skip(NEEDS)
    with contextlib.ExitStack() as trials:
        one = trials.enter_context(Sandbox(tmp_path / "one", "one", 150, 300))
        cluster = trials.enter_context(
            Sandbox(tmp_path / "cluster", "cluster", 48, 150, kinds=[RESHARD, FAILOVER])
        )
        reports = one.report(), cluster.report()
    for report, size in zip(reports, [(150, 300, 25), (48, 150, 2)], strict=True):
        assert not report["flaws"], report["first flaws"]
        assert (report["streams"], report["lines"], len(report["faults"])) == size
        assert report["unplanned failovers"]
    assert all(reports[0][count] for count in ("takeovers", "reconnections", "usage checked"))


def chunks(text, job="a"):
    """Each letter is a token, and a capital is one of the second choice."""
    return [
        {"id": job, "choices": [{"index": int(token.isupper()), "delta": {"content": token}}]}
        for token in text
    ]


@pytest.mark.parametrize(
    ("text", "error", "met_failover", "flaws"),
    [
        ("abXcYd", None, False, []),
        ("XYabcd", None, False, []),
        ("aXcYd", None, False, ["lost"]),
        ("abXcY", None, True, ["lost"]),
        ("abcd", None, False, ["lost"]),
        ("abbXcYd", None, False, ["repeated"]),
        ("abXcYdd", None, False, ["repeated"]),
        ("abXeYd", None, False, ["changed"]),
        ("baXcYd", None, False, ["changed"]),
        ("abX", "stream_lost", True, []),
        ("abX", "stream_lost", False, ["ended with an error"]),
        ("abX", "internal_error", True, ["ended with an error"]),
        ("acX", "stream_lost", True, ["lost"]),
    ],
)
def test_checker_catches_a_planted_token(text, error, met_failover, flaws):
    seen = SeenStream(0, chunks(text, job="b"), error, met_failover)
    assert [kind for kind, _ in stream_flaws(SeenStream(0, chunks("abXcYd")), seen)] == flaws


@pytest.mark.parametrize(
    ("answers", "flaws"),
    [
        (["b:two", "a:one"], set()),
        (["a:one"], {"never answered"}),
        (["a:one", "b:two", "a:one"], {"answered twice"}),
        (["a:one", "a:one"], {"answered twice", "never answered"}),
        (["a:two", "b:two"], {"answered wrongly"}),
        (["a:one", "b:"], {"answered wrongly"}),
        (["a:one", "b:two", "c:one"], {"never asked"}),
    ],
)
def test_checker_catches_a_planted_line(answers, flaws):
    def response(text):
        return {"status_code": 200, "body": {"choices": [{"text": text}]}} if text else None

    pairs = (answer.split(":") for answer in answers)
    results = [{"custom_id": name, "response": response(text)} for name, text in pairs]
    seen = SeenBatch({"a": 0, "b": 1}, results)
    assert {kind for kind, _ in batch_flaws([response("one"), response("two")], seen)} == flaws
