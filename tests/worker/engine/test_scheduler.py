"""Scheduling, for every mix of state, with no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.cache.groups import pages_per_window
from tests.worker.engine.simulation import (
    EVENT,
    MIXES,
    PAGE,
    POISONS,
    RAISES,
    Simulation,
    SlowMedia,
    simulate,
    successor,
)


@pytest.mark.parametrize("mix", MIXES)
@settings(max_examples=50)
@given(
    pages=st.integers(8, 20),
    window=st.integers(1, 14),
    spare_window_pages=st.integers(0, 14),
    slots=st.integers(2, 14),
    sequences=st.integers(1, 5),
    spare=st.integers(0, 12),
    runs_ahead=st.booleans(),
    events=st.lists(EVENT, min_size=8, max_size=40),
)
def test_no_order_of_events_leaks_state_corrupts_it_or_starves_a_sequence(
    mix, pages, window, spare_window_pages, slots, sequences, spare, runs_ahead, events
):
    window_pages = pages_per_window(window, PAGE) + spare_window_pages
    budget = {"sequences": sequences, "tokens": sequences + spare, "starvation_steps": 4}
    budget |= {"promoted_tokens": 2, "saturating_sequences": 2}
    world = simulate(mix, pages, window_pages, window, slots, runs_ahead=runs_ahead, **budget)
    added = world.play(events)
    for s in added:
        if {RAISES, POISONS}.isdisjoint(s.tokens):
            assert len(s.controller.tokens) == s.controller.count
            answer = range(s.prompt_length, len(s.tokens))
            assert all(s.tokens[at] == successor(s.tokens[:at]) for at in answer)
        elif not s.scores_prompt:
            assert s.controller.error
    for pool in world.cache.pools:
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))


@pytest.mark.parametrize("mix", MIXES)
def test_sequences_that_arrive_together_compute_their_prefix_once(mix):
    world = simulate(mix, pages=64, tokens=10)
    added = [world.add([7] * 24 + [tail] * 9) for tail in range(4)]
    world.finish()
    assert world.computed == 24 + 4 * 9
    assert [s.cached for s in added] == [0, 24, 24, 24]


def test_long_prefill_does_not_stall_a_later_decode():
    world = Simulation(pages=32, tokens=8)
    decoding = world.add([1], count=50)
    world.step()
    world.add([2] * 40, priority=Priority.HIGH)
    assert all(decoding in [part.sequence for part in world.step()] for _ in range(5))


def test_prompts_get_a_smaller_part_of_a_step_only_while_a_stream_waits_for_it():
    world = Simulation(pages=64, tokens=32, prompt_tokens=8)
    world.add([1], count=4)
    world.step()
    long = world.add([2] * 100)
    sizes = [sum(end - start for s, start, end in world.step() if s is long) for _ in range(5)]
    assert sizes == [8, 8, 8, 32, 32]


def test_answer_that_is_recomputed_alone_gets_whole_steps():
    world = Simulation(pages=64, tokens=32, prompt_tokens=8)
    world.add([1], count=4).tokens += [2] * 100
    assert [world.step()[0].end for _ in range(3)] == [32, 64, 96]


def test_eviction_takes_the_least_recently_used_prefix():
    world = Simulation(pages=5)
    for token in (1, 2, 1, 3):
        world.add([token] * 9)
        world.finish()
    kept = world.add([1] * 9)
    world.finish()
    evicted = world.add([2] * 9)
    world.finish()
    assert (kept.cached, evicted.cached) == (8, 0)


def test_higher_priority_preempts_at_the_next_step():
    world = Simulation(sequences=2)
    for token in (1, 2):
        world.add([token], count=20, priority=Priority.BATCH)
    world.step()
    assert world.engine.free_capacity(Priority.BATCH)[0] == 0
    assert world.engine.free_capacity(Priority.NORMAL) == (2, 16 * PAGE)

    urgent = world.add([3], count=5)
    assert world.step()[0].sequence is urgent
    assert world.engine.counters()["preemptions"] == 1


def test_low_priority_finishes_under_an_endless_stream_of_high():
    world = Simulation(sequences=1, starvation_steps=5, promoted_tokens=2)
    low = world.add([1], count=6, priority=Priority.BATCH)
    for _ in range(40):
        world.add([2], priority=Priority.HIGH)
        world.step()
    assert len(low.controller.tokens) == 6


def test_large_sequence_is_not_passed_for_ever_by_small_ones():
    world = Simulation(pages=8)
    world.add([1], count=3)
    world.step()
    large = world.add([2] * 32)
    for _ in range(8):
        world.add([3], count=3)
        world.step()
    assert large.controller.tokens


@pytest.mark.parametrize("mix", ["full", "full window slots"])
def test_sequence_sits_out_while_its_image_is_encoded_and_an_equal_one_waits(mix):
    world = simulate(mix)
    _, equal = (world.add([1] * 17, media=SlowMedia()) for _ in range(2))
    text = world.add([2], count=9)
    world.step()
    assert [part.sequence for part in world.step()] == [text]
    world.finish()
    assert equal.cached == 16


def test_image_that_cannot_be_encoded_fails_its_sequence_alone():
    world = Simulation()
    bad, good = world.add([1] * 9, media=SlowMedia(ValueError())), world.add([1] * 9)
    world.engine.step()
    world.finish()
    assert isinstance(bad.controller.error, ValueError)
    assert good.controller.tokens
