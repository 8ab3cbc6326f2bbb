"""Drafts, for every mix of state, with no model."""

import gc
import weakref
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.worker.engine.cache.groups import pages_per_window
from tests.worker.engine.simulation import (
    EVENT,
    MIXES,
    PAGE,
    POISONS,
    RAISES,
    Seer,
    Simulation,
    simulate,
    successor,
)

LONGEST = 33  # Of the sequences that `EVENT` adds.


class Braggart(Seer):
    def odds(self, sequence):
        return [1.0] * len(super().odds(sequence))


def steps_to_finish(world):
    steps = 0
    while world.engine.has_sequences:
        world.step()
        steps += 1
    return steps


@pytest.mark.parametrize("mix", MIXES[:-1])
@settings(max_examples=30)
@given(
    pages=st.integers(9, 20),
    window=st.integers(1, 14),
    spare_window_pages=st.integers(0, 14),
    slots=st.integers(2, 14),
    sequences=st.integers(1, 5),
    spare=st.integers(1, 12),
    errors=st.sampled_from([0.0, 0.2, 0.6]),
    runs_ahead=st.booleans(),
    events=st.lists(EVENT, min_size=8, max_size=30),
)
def test_no_draft_changes_an_answer_or_leaves_a_trace_in_the_state(
    mix, pages, window, spare_window_pages, slots, sequences, spare, errors, runs_ahead, events
):
    seer = Braggart(errors, wrong=[0, 1, 7, 7, RAISES, POISONS], seed=pages)
    window_pages = pages_per_window(window, PAGE) + spare_window_pages
    options = {"sequences": sequences, "tokens": sequences + spare, "scored_tokens": 9}
    options["runs_ahead"] = runs_ahead
    world = simulate(
        mix, pages, window_pages, window, slots, proposer=seer, max_length=LONGEST, **options
    )
    added = world.play(events)
    for s in added:
        if {RAISES, POISONS}.isdisjoint(s.tokens[: s.prompt_length]):
            assert len(s.controller.tokens) == s.controller.count
            answer = range(s.prompt_length, len(s.tokens))
            assert all(s.tokens[at] == successor(s.tokens[:at]) for at in answer)
    assert not seer.known
    for pool in world.cache.pools:
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))


@pytest.mark.parametrize(
    ("mix", "fewest"), [("full", 4), ("window", 4), ("full slots", 8), ("private slots", 32)]
)
def test_right_drafts_save_steps_as_far_as_the_state_allows(mix, fewest):
    world = simulate(mix, proposer=Seer(length=7), scored_tokens=64)
    world.add([1], 32)
    steps = steps_to_finish(world)
    assert fewest <= steps <= fewest + 1  # One may try a shorter draft.
    counters = world.engine.counters()
    assert counters["drafted_tokens"] == counters["accepted_tokens"] == 32 - steps


@pytest.mark.parametrize("mix", MIXES[:-1])
def test_next_turn_finds_all_that_it_would_without_drafts(mix):
    world = simulate(mix, proposer=Braggart(0.3), scored_tokens=64)
    first = world.ask([1] * 6, 21)
    assert world.ask([*first.tokens, 5]).cached == 24


def test_rejected_tokens_are_not_in_the_prefix_cache():
    world = Simulation(proposer=Braggart(1.0), scored_tokens=64)
    world.ask([1] * 4, 2)
    counters = world.engine.counters()
    assert (counters["drafted_tokens"], counters["accepted_tokens"]) == (16, 0)
    assert world.ask([1] * 4 + [7] * 9).cached == 4


@pytest.mark.parametrize("mix", ["full", "window", "slots"])
def test_drafts_preempt_nobody_from_pools_that_just_suffice(mix):
    world = simulate(mix, 6, 7, 9, 5, tokens=4, proposer=Braggart(0.5))
    added = [world.add([token], 11) for token in (1, 2)]
    world.finish()
    assert [s.generated for s in added] == [11, 11]
    assert world.engine.counters()["accepted_tokens"]
    assert not world.engine.counters()["preemptions"]


def test_draft_stops_short_of_the_end_of_the_context():
    world = Simulation(proposer=Seer(), scored_tokens=64, max_length=6)
    world.ask([1, 2], 4)
    assert [span.length for span in world.spans] == [5]


def test_proposer_that_keeps_raising_harms_no_request_and_is_switched_off(monkeypatch):
    monkeypatch.setattr("tailrace.worker.engine.speculation.speculator.log", log := Mock())
    seer = Seer()
    seer.propose = Mock(side_effect=ZeroDivisionError)
    world = Simulation(proposer=seer)
    assert world.ask([1], 40).generated == 40
    assert seer.propose.call_count == 8

    held = weakref.ref(seer)  # A draft model's memory goes with it.
    del seer
    log.reset_mock()
    gc.collect()
    assert held() is None


def cpu(rows):
    return max(rows, 4) / 4


def gpu(rows):
    return max(rows, 200) / 200


def seconds(cost, streams, proposer, tokens=400):
    """To write so many tokens in each stream."""
    world = Simulation(2048, 32, 512, page=16, proposer=proposer, cost=cost, scored_tokens=256)
    world.forward = world.forward_without_state
    for _ in range(streams):
        world.add([0], tokens)
    while world.engine.has_sequences:
        world.engine.step()
    return world.time


@pytest.mark.parametrize(
    ("cost", "streams", "errors", "least"),
    [
        (cpu, 1, 0.1, 2.5),  # The best length gives 3.4.
        (cpu, 1, 0.6, 1.4),  # 1.6
        (cpu, 8, 0.3, 0.96),  # No row is free.
        (gpu, 8, 0.3, 2.4),  # 3.2
    ],
)
def test_length_of_drafts_follows_what_rows_turn_out_to_cost(cost, streams, errors, least):
    assert seconds(cost, streams, None) / seconds(cost, streams, Seer(errors)) > least


def test_proposer_that_takes_as_long_as_the_model_is_soon_left_alone():
    class Slow(Seer):
        def propose(self, wanted):
            world.time += max(wanted.values())
            return super().propose(wanted)

    world = Simulation(128, proposer=Slow(0.3), scored_tokens=64)
    world.ask([1], 300)
    assert world.time < 300 * 1.1
