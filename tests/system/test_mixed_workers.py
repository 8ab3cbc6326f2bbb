"""One model's workers differ in their contexts, or in their weights."""

import signal

import openai
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import wait_until


@pytest.fixture
def fleet(tmp_path, redis_server, cell, smol):
    with Deployment(tmp_path, redis_server.url, cell) as fleet:
        fleet.old, fleet.new = (
            tiny_checkpoint(tmp_path / str(seed), seed=seed, tokenizer=smol) for seed in (0, 1)
        )
        fleet.front = fleet.gateway()
        yield fleet


def complete(fleet, length, max_tokens, **options):
    return fleet.front.client.completions.create(
        model=MODEL,
        prompt=[7] * length,
        max_tokens=max_tokens,
        extra_body={"ignore_eos": True},
        **options,
    )


def test_request_gets_the_largest_context_that_any_worker_has(fleet):
    workers = [fleet.worker(fleet.old, "--max-model-len", length) for length in (64, 128)]
    for process in (fleet.front, *workers):
        process.wait_ready()
    chat = {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"ignore_eos": True}}
    for _ in range(8):
        assert complete(fleet, 100, 2).usage.total_tokens == 102
        with pytest.raises(openai.BadRequestError, match="maximum context length is 128"):
            complete(fleet, 200, 2)
    for _ in range(3):
        reply = fleet.front.client.chat.completions.create(model=MODEL, **chat)
        assert reply.usage.total_tokens == 128


def test_drain_beside_new_weights_finishes_running_and_waiting_streams(fleet):
    old = fleet.worker(fleet.old, "--grace-period", 0, "--max-sequences", 1, "--lease", 60)
    old.wait_ready()
    fleet.front.wait_ready()
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    streams = [complete(fleet, 1, 200, **usage) for _ in range(2)]
    old.signal(signal.SIGSTOP)
    fleet.worker(fleet.new).wait_ready()
    old.signal(signal.SIGTERM)
    old.signal(signal.SIGCONT)
    assert fleet.redis.xlen(fleet.keys.queue(MODEL)) == 2
    assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [200, 200]
    wait_until(lambda: old.logged("worker stopped"))
    assert complete(fleet, 1, 2).usage.completion_tokens == 2
