"""With real weights in float32, a stream outlives its worker and says what it would have said."""

import signal
from collections import defaultdict

import pytest

from tests.support.deployment import MODEL, Deployment
from tests.support.processes import wait_until

REQUEST = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "Write a poem about 🌊 with many emoji."}],
    "n": 2,
    "seed": 11,
    "temperature": 0.9,
    "frequency_penalty": 0.3,
    "max_tokens": 40,
    "stream": True,
    "stream_options": {"include_usage": True},
    "extra_body": {"ignore_eos": True},
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server, smol):
    with Deployment(tmp_path_factory.mktemp("takeover"), redis_server.url, "takeover") as fleet:
        options = ["--dtype", "float32", "--lease", 1.5, "--grace-period", 0]
        fleet.front = fleet.gateway()
        # Two interpreters, so that a takeover cannot rest on a hash seed that they share.
        fleet.workers = [
            fleet.worker(smol, *options, restarting=True, fresh=fresh) for fresh in (True, False)
        ]
        for process in (fleet.front, *fleet.workers):
            process.wait_ready()
        yield fleet


def stream(fleet, midway=None):
    """Each choice's deltas, and the usage. `midway` is called with the worker that has the job."""
    chunks = fleet.front.client.chat.completions.create(**REQUEST)
    job_id = chunks.response.headers["X-Request-Id"]
    deltas = defaultdict(list)
    for number, chunk in enumerate(chunks):
        for choice in chunk.choices:
            deltas[choice.index].append((choice.delta.content, choice.finish_reason))
        if number == 10 and midway:
            midway(fleet.holder(job_id, fleet.workers))
    if midway:
        resumed = [line for worker in fleet.workers for line in worker.logged("job resumed")]
        assert job_id in [line["request_id"] for line in resumed]
    return deltas, chunk.usage.prompt_tokens, chunk.usage.completion_tokens


@pytest.fixture(scope="module")
def uninterrupted(fleet):
    return stream(fleet)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_stream_survives_the_end_of_its_worker(fleet, uninterrupted, number):
    starts = sum(worker.starts for worker in fleet.workers)
    assert stream(fleet, lambda worker: worker.signal(number)) == uninterrupted
    wait_until(lambda: sum(worker.starts for worker in fleet.workers) > starts)


def test_frozen_worker_that_wakes_in_mid_stream_writes_nothing(fleet, uninterrupted):
    def freeze_until_replaced(worker):
        (other,) = (each for each in fleet.workers if each is not worker)
        resumed = len(other.logged("job resumed"))
        worker.signal(signal.SIGSTOP)
        wait_until(lambda: len(other.logged("job resumed")) > resumed)
        worker.signal(signal.SIGCONT)
        wait_until(lambda: worker.logged("job cancelled or moved"))

    assert stream(fleet, freeze_until_replaced) == uninterrupted
    wait_until(lambda: len(fleet.reports()) == 2 and fleet.is_idle())
