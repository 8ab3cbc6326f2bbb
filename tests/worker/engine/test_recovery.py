"""Steps that run out of memory, for every mix of state, with no model."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from tailrace.protocol.jobs import Priority
from tailrace.worker.engine import recovery
from tailrace.worker.utils.devices import is_out_of_memory
from tests.worker.engine.simulation import MIXES, Seer, SlowMedia, simulate, successor

CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def size(batch):
    return sum(end - start for _, start, end in batch)


def world_of(mix="full window slots", largest=None, **options):
    world = simulate(mix, **options)
    if largest is not None:
        world.fits = lambda batch: size(batch) <= largest
    return world


def count(world):
    return world.engine.counters()["out_of_memory"]


def check(*sequences):
    for done in sequences:
        assert done.controller.error is None
        assert len(done.controller.tokens) == done.controller.count
        for position in range(done.prompt_length, len(done.tokens)):
            assert done.tokens[position] == successor(done.tokens[:position])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), CUBLAS])
def test_each_allocators_failure_is_recognised(error):
    assert is_out_of_memory(error)
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


@pytest.mark.parametrize("mix", MIXES)
@settings(max_examples=8)
@given(
    largest=st.integers(1, 12),
    prompts=st.lists(st.integers(14, 30), min_size=1, max_size=6),
    drafts=st.booleans(),
    runs_ahead=st.booleans(),
)
def test_whatever_size_fits_nobody_fails_and_no_token_changes(
    mix, largest, prompts, drafts, runs_ahead
):
    world = world_of(mix, largest, proposer=Seer(0.3) if drafts else None, runs_ahead=runs_ahead)
    added = [world.add([index % 2] * length, 9) for index, length in enumerate(prompts)]
    added.append(scoring := world.add([1, 0] * 6, scores_prompt=True))
    world.finish()
    check(*added)
    assert scoring.controller.tokens == scoring.tokens[1:]


def test_worker_says_so_claims_less_and_grows_back():
    world = world_of("full", 20, pages=256, sequences=16, tokens=64)
    with capture_logs() as logs:
        check(world.ask([1] * 200))
    assert count(world) == 2
    assert [(line["max_step_tokens"], line["max_sequences"]) for line in logs] == [(32, 8), (16, 4)]
    assert world.engine.free_capacity(Priority.NORMAL)[0] == 4

    world.fits = lambda batch: True
    sizes = []
    for _ in range(150):
        world.step()
        sizes.append(world.engine.budget.tokens)
    assert sorted(set(sizes)) == [16, 25, 38, 58, 64]
    assert world.engine.free_capacity(Priority.NORMAL)[0] == 16


def test_streams_keep_their_places_when_a_prompt_was_the_cause():
    world = world_of("full", 20, pages=256, sequences=4, tokens=64)
    streams = [world.add([index], 30) for index in range(3)]
    world.step()
    prompt = world.add([1] * 100)
    world.finish()
    check(prompt, *streams)
    assert count(world)
    assert not world.engine.counters()["preemptions"]


def test_growth_that_keeps_failing_is_tried_ever_more_seldom():
    world = world_of("full", 3, pages=256, sequences=8, tokens=8)
    for index in range(8):
        world.add([index], 90)
    failed = [step for step in range(260) if size(world.step()) > 3]
    gaps = [after - before for before, after in pairwise(failed[1:])]
    assert gaps == [33, 65, 129]


def test_sequence_whose_single_token_never_fits_fails_alone_and_leaves_steps_whole():
    world = world_of()
    world.fits = lambda batch: all(end <= 20 for _, _, end in batch)
    long, short = world.add([1] * 25), world.add([0] * 5, 9)
    world.finish()
    assert "no memory for a single token" in str(long.controller.error)
    check(short)
    assert world.engine.budget.tokens == 16


@pytest.mark.parametrize("steps", [30, 1000], ids=["for a while", "for good"])
def test_device_that_others_have_filled_is_waited_for_and_blames_nobody(monkeypatch, steps):
    monkeypatch.setattr(recovery, "_PAUSE", 0)
    monkeypatch.setattr("tailrace.worker.engine.scheduler.log", Mock())
    world = world_of()
    world.fits = lambda batch: count(world) >= steps
    world.dummy_step = Mock(side_effect=torch.OutOfMemoryError)
    waiting = world.add([1] * 9, 3)
    if steps < recovery._MAX_PAUSES:
        world.finish()
        check(waiting)
    else:
        with pytest.raises(torch.OutOfMemoryError):
            world.finish()
        assert waiting.controller.error is None


@pytest.mark.parametrize(("failures", "is_answered"), [(3, True), (99, False)])
def test_image_is_tried_again_with_fewer_sequences_beside_it(failures, is_answered):
    world = world_of()
    media = SlowMedia()
    encode = Mock(side_effect=[CUBLAS] * failures + [None] * 99)
    media.reach = lambda start, end, deadline: encode() or end
    seeing, others = world.add([1] * 9, media=media), [world.add([i], 9) for i in range(3)]
    while world.engine.has_sequences:
        world.step()
    check(*others, *[seeing] * is_answered)
    assert ("no memory for an image" in str(seeing.controller.error)) != is_answered
    assert count(world) == min(failures, 4)


def test_proposer_that_runs_out_rests_and_comes_back():
    world = world_of("full", pages=64, proposer=(seer := Seer()))
    seer.propose = Mock(side_effect=torch.OutOfMemoryError)
    check(world.ask([1], 40))
    assert 1 < count(world) < 8
    del seer.propose
    check(world.ask([0], 60))
    assert world.engine.counters()["accepted_tokens"]
