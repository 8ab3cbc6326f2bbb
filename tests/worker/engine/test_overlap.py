"""An engine that runs a step ahead logs what a plain one does."""

import functools
import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.protocol.events import Done, Failed
from tailrace.protocol.jobs import Constraint, RawTokens
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.runtime.loop import Watchdog
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.engine.simulation import MIXES, Seer, simulate
from tests.worker.support import JSON, TASKS, Bench, Log, story, task

PROMPT = RawTokens(tuple(b"the wheel turns and the wheel "))
FEW = dict.fromkeys(b"the", 12.0)  # A random model then repeats itself now and again.
SAMPLED = {"temperature": 1.0, "top_p": 0.9, "logit_bias": FEW, "max_tokens": 14}
RAISES, POISONS = 1, 2  # Tokens that no answer has.
PATTERN = Constraint("regex", "[the]{3} and [the]{2,6}, so[.!]", "regex")
KINDS = {
    "greedy": task(PROMPT, max_tokens=9, logit_bias=FEW, logprobs=2),
    "one token": task(PROMPT, max_tokens=1, logit_bias=FEW),
    "choices": task(PROMPT, n=2, **SAMPLED),
    "penalties": task(PROMPT, frequency_penalty=0.3, repetition_penalty=1.2, **SAMPLED),
    "stop token": task(PROMPT, min_tokens=4, token_ids=(ord("h"),), **SAMPLED),
    "stop string": task(PROMPT, strings=("hh", "ee"), **SAMPLED),
    "schema": task(PROMPT, temperature=1.0, constraint=JSON, max_tokens=20),
    "pattern": task(PROMPT, temperature=1.0, top_k=2, constraint=PATTERN),
    "scored pattern": task(PROMPT, temperature=1.0, constraint=PATTERN, logprobs=1),
    "scored prompt": task(PROMPT, prompt_logprobs=0, max_tokens=2, logit_bias=FEW),
    "raises": task(RawTokens((*PROMPT.ids, RAISES))),
    "poisoned": task(RawTokens((*PROMPT.ids, POISONS))),
}


def faulty(forward):
    def run(runner, batch, in_flight=None):
        output = forward(runner, batch, in_flight)
        for (sequence, start, end), rows in zip(batch, output.rows, strict=True):
            if RAISES in sequence.tokens[start:end]:
                raise RuntimeError("a step failed")
            if POISONS in sequence.tokens[:end]:
                output.logits[rows.start : rows.stop] = torch.nan
        return output

    return run


@pytest.fixture(autouse=True, scope="module")
def faults():
    with patch.object(ModelRunner, "forward", faulty(ModelRunner.forward)), capture_logs():
        yield


def ahead(folder, **options):
    with patch.object(ReferenceBackend, "runs_ahead", True):
        return Bench(folder, kernels="reference", **options)


def outcome(log):
    return log.end if isinstance(log.end, Failed) else story(log)


@pytest.fixture(scope="module", params=["llama", "qwen3_next"])
def family(request, tmp_path_factory, reciter):
    """Each kind of job's log from plain steps, and engines that run ahead."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny"), request.param, tokenizer=reciter)
    plain = Bench(folder)
    expected = dict(zip(KINDS, plain.finish(*map(plain.start, KINDS.values())), strict=True))
    tight = 2 * CacheSizing(plain.engine.model.footprint, 16).bytes_for(64)

    @functools.cache
    def engine(speculate, is_crowded):
        limits = {"kv_cache_size": tight, "max_step_tokens": 16} if is_crowded else {}
        return ahead(folder, max_model_len=64, speculate=speculate, **limits)

    return expected, engine


@settings(max_examples=12)
@given(
    speculate=st.sampled_from(["off", "ngram"]),
    is_crowded=st.booleans(),
    events=st.lists(st.sampled_from(sorted(KINDS)) | st.integers(0, 5), min_size=4, max_size=10),
)
def test_logs_are_those_of_plain_steps(family, speculate, is_crowded, events):
    """An event starts a job of that kind, or cancels the one of that number."""
    expected, engines = family
    bench, jobs, cancelled = engines(speculate, is_crowded), [], {}
    for event in events:
        if event in KINDS:
            jobs.append((event, bench.start(KINDS[event])))
        elif event < len(jobs) and not (run := jobs[event][1]).claim.complete:
            run.stop()
            cancelled[run] = bytes(run.claim.log)
        for _ in range(2):
            bench.step([run for _, run in jobs])
    bench.finish(*(run for _, run in jobs if run not in cancelled))

    for kind, run in jobs:
        if run in cancelled:
            assert bytes(run.claim.log) == cancelled[run]
            tokens = Log(run.claim).tokens()
            assert tokens == expected[kind].tokens()[: len(tokens)]
        else:
            assert outcome(Log(run.claim)) == outcome(expected[kind])
    assert bench.engine.stats().free_pages == bench.engine.stats().pages


def test_all_kinds_at_once_are_preempted_and_drafted_for(family):
    expected, engines = family
    bench = engines("ngram", is_crowded=True)
    logs = bench.finish(*map(bench.start, KINDS.values()))
    assert list(map(outcome, logs)) == list(map(outcome, expected.values()))
    assert sum(isinstance(log.end, Failed) for log in logs) == 2
    assert bench.engine.counters()["drafted_tokens"]
    # A recurrent model's slots admit so few that its pages never run out.
    assert bench.engine.counters()["preemptions"] or bench.engine.model.footprint.slot


@pytest.mark.parametrize("drafts", [False, True])
def test_reasoning_budgets_and_calls_are_the_same(bench, reciter, drafts):
    engine = ahead(reciter, draft_model=str(reciter) if drafts else None)
    steps = itertools.count()
    engine.engine._speculator._clock = steps.__next__  # On which rows are free.
    logs = [each.finish(*map(each.start, TASKS.values())) for each in (engine, bench)]
    assert list(map(story, logs[0])) == list(map(story, logs[1]))
    assert not drafts or engine.engine.counters()["accepted_tokens"] > 10


@pytest.mark.parametrize("mix", MIXES)
def test_step_is_enqueued_before_the_tokens_of_the_last_are_read(mix):
    world = simulate(mix, runs_ahead=True)
    asked = world.add([1, 0], 9)
    progress = [(world.step()[0].end, len(asked.tokens)) for _ in range(4)]
    assert progress == [(2, 2), (3, 3), (4, 4), (5, 5)]  # The token of each step is yet to come.


@pytest.mark.parametrize(("max_length", "computed"), [(99, 7), (7, 6)])
def test_row_is_wasted_only_on_an_end_that_cannot_be_foreseen(max_length, computed):
    world = simulate("full", runs_ahead=True)
    assert world.ask([1, 0], 5, max_length=max_length).generated == 5
    assert world.computed == computed


@pytest.mark.parametrize("mix", MIXES)
def test_next_turn_finds_all_that_it_would_after_plain_steps(mix):
    world = simulate(mix, runs_ahead=True)
    first = world.ask([1] * 6, 19)
    assert world.ask([*first.tokens, 5]).cached == 24


def test_draft_follows_a_token_that_is_still_being_drawn():
    world = simulate("full", runs_ahead=True, proposer=(seer := Seer(length=0)), scored_tokens=64)
    asked = world.add([1], 20)
    world.step()
    seer.length = 8
    world.step()
    assert asked.generated == 1 + 8


@pytest.fixture(scope="module")
def poisonous(tmp_path_factory, reciter):
    """One token's embedding is NaN, which spreads to the earlier positions of its step."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("nan"), "llama", tokenizer=reciter)
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
    weights["model.embed_tokens.weight"][3] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("step_tokens", [512, 36], ids=["whole", "in chunks"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_nan_in_a_shared_prefix_fails_only_its_source(poisonous, step_tokens, is_cancelled):
    bench, prefix = ahead(poisonous, max_step_tokens=step_tokens), b"shared, " * 4
    bad = bench.start(task(RawTokens((*prefix, 3, *prefix)), max_tokens=3))
    if is_cancelled:
        bench.step([bad])
        bad.stop()
    good = bench.start(task(RawTokens((*prefix, 66)), max_tokens=3, logit_bias=FEW))
    logs = bench.finish(good, *[bad] * (not is_cancelled))
    assert [type(log.end) for log in logs] == [Done, Failed][: len(logs)]


def test_watchdog_allows_a_first_prompt_its_time():
    world = simulate("full", runs_ahead=True, cost=lambda rows: 4.0 if rows > 1 else 0.02)
    watchdog = Watchdog(world.engine)
    watchdog._now = lambda: world.time
    asked = world.add([1] * 40, 3)
    while world.engine.has_sequences:
        with watchdog:
            world.engine.step()
            assert not watchdog.overrun
    assert asked.generated == 3
