"""In float32, the engine's greedy output is that of transformers, however it is scheduled."""

import functools
import random

import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import Oracle
from tests.worker.engine.support import Bench, finish, sequence

ANSWER = 18
TEXTS = [
    "The mill stood where the river narrows, and its wheel turned all through the year. Below it",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1) + fibonacci(",
    "Paris is",
]


@functools.cache
def expectation(folder, is_real):
    oracle = Oracle(folder)
    if is_real:
        prompts = [oracle.tokenizer.encode(text) for text in TEXTS]
    else:
        prompts = [random.Random(length).choices(range(256), k=length) for length in (20, 29, 2)]
    return prompts, [oracle.greedy(prompt, ANSWER) for prompt in prompts]


@pytest.fixture(scope="module", params=["smol", "qwen2", "qwen3"])
def folder(request, tmp_path_factory, smol):
    if request.param == "smol":
        return smol
    return tiny_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module", params=["reference", "native"])
def bench(request, folder, smol):
    bench = Bench(folder, request.param)
    bench.prompts, bench.answers = expectation(folder, folder == smol)
    bench.requests = lambda: [sequence(prompt, ANSWER) for prompt in bench.prompts]
    return bench


def test_alone_and_after_a_cache_hit(bench):
    engine = bench.engine()
    first, again = bench.requests()[0], bench.requests()[0]
    assert finish(engine, first) == finish(engine, again) == bench.answers[:1]
    assert (first.cached, again.cached) == (0, 16)


def test_in_a_mixed_batch_with_chunked_prefill(bench):
    engine = bench.engine(tokens=7)
    *late, early = requests = bench.requests()
    engine.add(early)
    engine.step()
    finish(engine, *late)
    assert [request.controller.tokens for request in requests] == bench.answers


def test_after_preemption(bench):
    engine = bench.engine(pool_tokens=80)
    assert finish(engine, *bench.requests()) == bench.answers
    assert engine.counters()["preemptions"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def small(tiny):
    return Bench(tiny, "auto")


def test_seeded_sampling_depends_on_neither_batch_nor_preemption(small):
    def requests():
        sampling = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "presence_penalty": 0.5}
        return [sequence([1, 2, 3], 40, sampling=sampling, choice=choice) for choice in range(3)]

    alone = [finish(small.engine(), request)[0] for request in requests()]
    crowded = small.engine(pool_tokens=64)
    assert finish(crowded, *requests()) == alone
    assert crowded.counters()["preemptions"]
    assert len(set(map(tuple, alone))) == 3


def test_scoring_a_prompt_in_chunks_gives_the_logprobs_of_transformers(small, tiny):
    prompt = list(range(50, 90))
    scoring = sequence(prompt, 39, scores_prompt=True, logprobs=1)
    engine = small.engine(tokens=11)
    finish(engine, sequence(prompt))
    assert finish(engine, sequence([1], 9), scoring)[1] == prompt[1:]
    expected = Oracle(tiny).logprobs(prompt)[range(39), prompt[1:]]
    found = torch.tensor([score.chosen.logprob for score in scoring.controller.scores])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def raise_on_99(execute, step):
    if 99 in step.tokens:
        raise RuntimeError("99")
    return execute(step)


def nan_on_99(execute, step):
    logits = execute(step)
    logits[[step.tokens[row] == 99 for row in step.rows]] = torch.nan
    return logits


@pytest.mark.parametrize("fault", [raise_on_99, nan_on_99])
def test_fault_in_one_sequence_fails_it_alone(small, fault):
    (expected,) = finish(small.engine(), sequence([1, 2], 3))
    engine = small.engine(execute=functools.partial(fault, small.execute))
    good, bad = sequence([1, 2], 3), sequence([99] * 20, 3)
    assert finish(engine, bad, good) == [[], expected]
    assert bad.controller.error
    assert not good.controller.error


def test_exception_in_a_controller_fails_its_sequence_alone(small):
    good, bad = sequence([1, 2], 3), sequence([3], 3)
    bad.controller.accept = lambda token, score: 1 / 0
    assert len(finish(small.engine(), bad, good)[1]) == 3
    assert isinstance(bad.controller.error, ZeroDivisionError)


def test_broken_device_stops_the_engine_and_blames_no_sequence(small):
    def broken(step):
        raise RuntimeError("device lost")

    request = sequence([1])
    with pytest.raises(RuntimeError, match="device lost"):
        finish(small.engine(execute=broken), request)
    assert not request.controller.error
