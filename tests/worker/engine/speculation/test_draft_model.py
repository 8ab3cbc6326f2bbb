import random

import pytest
import torch

from tailrace.worker.engine.speculation.draft_model import DraftModelProposer
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.engine.support import Bench, finish, sampler_of, sequence

SAMPLING = {"temperature": 1.0, "top_p": 0.9, "seed": 5}


@pytest.fixture(scope="module", params=["llama", "mistral", "zaya", "glm_moe_dsa"])
def bench(request, tmp_path_factory):
    return Bench(tiny_checkpoint(tmp_path_factory.mktemp("draft"), request.param), "native")


def drafter(bench, scheduler, served_vocab_size=256):
    execute = bench.model.executor(bench.capacity, 4)
    return DraftModelProposer(scheduler, execute, sampler_of(bench.backend), 256, served_vocab_size)


def test_guesses_are_the_models_own_draws_whatever_became_of_earlier_ones(bench):
    scheduler = bench.scheduler(32)
    proposer, rng, checked = drafter(bench, scheduler), random.Random(0), 0
    both = [sequence(rng.choices(range(256), k=k), sampling=SAMPLING) for k in (3, 45)]
    for _ in range(16):
        wanted = {asked: 5 for asked in both if proposer.odds(asked) and rng.random() < 0.9}
        drafts = proposer.propose(wanted)
        for asked in both:
            if guesses := drafts.get(asked, []):
                plain = sequence(asked.tokens, len(guesses), sampling=SAMPLING)
                plain.prompt_length = asked.prompt_length
                assert finish(bench.engine(), plain) == [guesses]
                checked += len(guesses)
            asked.tokens += [*guesses[: rng.randrange(7)], rng.randrange(256)]
    assert checked > 60
    for asked in both:
        proposer.forget(asked)
    assert scheduler.cache.available == scheduler.cache.size


def test_draft_model_that_runs_out_of_memory_reads_in_smaller_steps(bench):
    def execute(step):
        logits = bench.execute(step)
        if len(step.tokens) > 20:
            raise torch.OutOfMemoryError
        return logits

    proposer = DraftModelProposer(bench.scheduler(32), execute, sampler_of(bench.backend), 256, 256)
    asked = sequence(range(45), sampling=SAMPLING)
    with pytest.raises(torch.OutOfMemoryError):
        proposer.propose({asked: 4})
    *_, guesses = (proposer.propose({asked: 4})[asked] for _ in range(3))
    assert [guesses] == finish(bench.engine(), sequence(range(45), 4, sampling=SAMPLING))


@pytest.mark.parametrize("served", [100, 300])
def test_vocabularies_may_be_padded_to_different_sizes(bench, served):
    proposer = drafter(bench, bench.scheduler(32), served)
    asked = sequence([1, served - 1], sampling=SAMPLING | {"repetition_penalty": 1.1})
    proposer.odds(asked)
    guesses = proposer.propose({asked: 12})[asked]
    assert len(guesses) == 12
    assert max(guesses) < min(served, 256)
