import pytest

from tests.protocol.admin.support import beat


@pytest.fixture
def asked_to_drain(redis_server, cell):
    """The ids of the workers that have been told to drain."""

    def heard():
        messages = iter(lambda: channel.get_message(timeout=0.02), None)
        return {m["channel"].decode().rpartition(":")[2] for m in messages if m["pattern"]}

    with redis_server.client.pubsub() as channel:
        channel.psubscribe(f"tailrace:{{{cell}}}:drain:*")
        yield heard


def named(worker, worker_id):
    worker.id = worker_id
    return worker


@pytest.mark.parametrize(
    ("wanted", "error"), [("", "No live worker"), ("zz", "No live worker"), ("a", "Several")]
)
def test_unclear_name_drains_nobody(operate, hands, asked_to_drain, wanted, error):
    for worker_id in ("a1", "a2"):
        beat(named(hands(), worker_id))
    result = operate("drain", wanted)
    assert (result.exit_code, asked_to_drain()) == (1, set())
    assert error in result.stderr


def test_host_stands_for_its_workers(operate, hands, asked_to_drain):
    for worker_id in ("one", "two"):
        beat(named(hands(), worker_id), draining=True)
    beat(named(hands(), "elsewhere"), host="beta")
    result = operate("drain", "alpha")
    assert (result.exit_code, asked_to_drain()) == (0, {"one", "two"})
    assert "Worker one on alpha is draining" in result.stdout
    assert "No other worker" not in result.stdout


def test_weights_stand_for_their_workers_unless_several_models_have_them(
    operate, hands, asked_to_drain
):
    for worker_id in ("one", "two"):
        beat(named(hands(), worker_id), fingerprint="old", draining=True)
    beat(named(hands(), "three"), fingerprint="new")
    assert (operate("drain", "fp_old").exit_code, asked_to_drain()) == (0, {"one", "two"})
    beat(hands(names=["n"]), model="n", fingerprint="old")
    assert (operate("drain", "fp_old").exit_code, asked_to_drain()) == (1, set())


def test_worker_that_does_not_answer_is_not_called_draining(operate, hands, monkeypatch):
    monkeypatch.setattr("tailrace.cli.fleet.drain._TIMEOUT", 0)
    result = operate("drain", beat(hands()).id)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "has not answered" in result.stderr
    assert "kill -TERM 7" in result.stderr
