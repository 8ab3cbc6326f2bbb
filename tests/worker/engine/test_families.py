"""In float32, every family has the log-probabilities of transformers, however it is scheduled."""

import functools
import random

import pytest
import torch

from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Tokens
from tailrace.protocol.jobs import RawTokens
from tailrace.worker.engine.build import build_engine
from tailrace.worker.models.families import FAMILIES
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import Oracle
from tests.worker import support as worker
from tests.worker.engine.support import Bench, finish, open_model, sequence

# A model with a vision tower has the language model of one of these.
TEXT_FAMILIES = [f.model_type for f in FAMILIES if f.architecture.endswith("ForCausalLM")]
ANSWER = 20
LONG, MEDIUM, SHORT = (random.Random(k).choices(range(256), k=k) for k in (75, 41, 3))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module", params=TEXT_FAMILIES)
def bench(request, checkpoint):
    bench = Bench(checkpoint(request.param), "native")
    assert bench.model.implementation == "native"
    assert bench.model.footprint.window < len(MEDIUM)
    bench.expected = functools.cache(Oracle(checkpoint(request.param)).logprobs)
    return bench


def request(prompt, count=ANSWER, **fields):
    return sequence(prompt, count, logprobs=5, sampling={"temperature": 1.0, "seed": 3}, **fields)


def check(bench, *sequences):
    for done in sequences:
        scores = done.controller.scores
        assert len(scores) == done.controller.count, done.controller.error
        rows = bench.expected(tuple(done.tokens))[-len(scores) - 1 : -1]
        listed = [[score.chosen, *score.top] for score in scores]
        expected = rows.gather(1, torch.tensor([[one.token for one in row] for row in listed]))
        found = torch.tensor([[one.logprob for one in row] for row in listed])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_alone(bench):
    finish(bench.engine(), alone := request(LONG))
    check(bench, alone)


@pytest.mark.parametrize("step_tokens", [256, 13], ids=["whole", "chunked"])
def test_in_a_mixed_batch(bench, step_tokens):
    engine = bench.engine(tokens=step_tokens)
    engine.add(early := request(SHORT))
    engine.step()
    late = [request(LONG), request(MEDIUM), request(MEDIUM, len(MEDIUM) - 1, scores_prompt=True)]
    finish(engine, *late)
    check(bench, early, *late)


def test_on_a_partly_shared_prefix(bench):
    engine = bench.engine()
    together = [request(LONG), request(LONG, choice=1), request(LONG[:55] + MEDIUM)]
    finish(engine, *together)
    later = [request(LONG[:50] + SHORT), request(together[0].tokens + SHORT)]
    finish(engine, *later)
    check(bench, *together, *later)
    assert [done.cached for done in together + later] == [0, 64, 48, 48, 80]


def test_after_preemption(bench):
    engine = bench.engine(pool_tokens=96)
    finish(engine, *(crowd := [request(SHORT, 50), request(MEDIUM[:14], 50), request(LONG)]))
    check(bench, *crowd)
    assert engine.counters()["preemptions"]


def test_after_failover(bench):
    (answer,) = finish(bench.engine(), request(LONG))
    resumed = request(LONG, ANSWER - 9)
    resumed.tokens += answer[:9]
    assert finish(bench.engine(), resumed) == [answer[9:]]
    check(bench, resumed)


def test_after_a_step_that_wrote_its_state_and_then_raised(bench):
    steps = []

    def execute(step):
        logits = bench.execute(step)
        steps.append(step)
        if len(steps) == 6:
            raise RuntimeError
        return logits

    finish(bench.engine(execute=execute), *(both := [request(LONG), request(MEDIUM)]))
    check(bench, *both)


def test_when_only_small_steps_fit_in_memory(bench):
    def execute(step):
        logits = bench.execute(step)
        if len(step.tokens) > 9:
            raise torch.OutOfMemoryError
        return logits

    engine = bench.engine(execute=execute)
    engine.add(early := request(SHORT))
    engine.step()
    finish(engine, late := request(LONG))
    check(bench, early, late)
    assert engine.counters()["out_of_memory"]


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        "glm4_moe_lite",
        "deepseek_v4",
        "deepseek_v32",
        "glm_moe_dsa",
        "glm4_moe",
        "minimax_m2",
        "mistral",
        "qwen3_next",
        "nemotron_h",
        "zaya",
    ],
)
def test_another_worker_takes_over_from_the_log(family, tmp_path, reciter):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=reciter)
    options = {"max_tokens": ANSWER, "ignore_eos": True, "logprobs": 0, "temperature": 1.0}
    whole = worker.Bench(folder).run(RawTokens(tuple(LONG)), **options)
    heir = worker.Bench(folder)
    (resumed,) = heir.finish(heir.resume(whole.records[:10]))
    assert resumed.tokens() == whole.tokens()
    found = [score.token.logprob for event in resumed.of(Tokens) for score in event.scores]
    rows = Oracle(folder).logprobs(LONG + whole.tokens())[len(LONG) - 1 :]
    assert found == pytest.approx(rows[range(ANSWER), whole.tokens()].tolist(), abs=1e-3)


def test_cache_too_small_for_the_recurrent_state_of_one_sequence_is_refused(checkpoint):
    with pytest.raises(SetupError, match=r"holds 0 tokens; raise --kv-cache-size$"):
        build_engine(*open_model(checkpoint("qwen3_next"), "native"), kv_cache_size=2**15)


def test_windowed_model_keeps_its_whole_context_in_a_small_cache(checkpoint):
    engine, length = build_engine(*open_model(checkpoint("mistral"), "native"), kv_cache_size=2**16)
    assert length == 2048
    assert len(finish(engine, request(LONG * 26))[0]) == ANSWER
