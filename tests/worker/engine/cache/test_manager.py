"""What each kind of state keeps for later requests, and what it costs."""

import random

import pytest

from tailrace.protocol.jobs import Priority
from tests.worker.engine.simulation import PAGE, POISONS, Simulation

HYBRID = {"pages": 64, "slots": 8}
WINDOWED = {"pages": 64, "window_pages": 16, "window": 6}


def test_long_prompt_needs_only_a_window_and_a_step_of_pages():
    world = Simulation(0, tokens=16, window_pages=3 + 4, window=8)
    assert world.ask(list(range(100, 500)), 20).generated == 20
    assert max(span.length for span in world.spans) == 16
    assert not world.engine.counters()["preemptions"]


def test_long_prefill_takes_no_window_page_from_a_running_sequence():
    world = Simulation(0, tokens=16, window_pages=2 * 3 + 4, window=8)
    world.add([1], 40)
    world.step()
    world.add(list(range(100, 500)), priority=Priority.HIGH)
    world.finish()
    assert not world.engine.counters()["preemptions"]


@pytest.mark.parametrize("state", [HYBRID, WINDOWED | {"pages": 128}])
def test_long_request_does_not_flush_what_a_conversation_left(state):
    world = Simulation(**state)
    first = world.ask([1] * 18, 9)
    world.ask([2] * 100, 80)
    assert world.ask([*first.tokens, 5]).cached == 24


@pytest.mark.parametrize("state", [HYBRID, WINDOWED])
def test_next_turn_starts_from_the_prompt_if_the_answer_has_changed(state):
    world = Simulation(**state)
    world.ask([1] * 18, 60)
    assert world.ask([1] * 18 + [5] * 60).cached == 16


def test_second_request_with_a_prefix_leaves_a_snapshot_where_it_diverges():
    world = Simulation(**HYBRID)
    asked = [world.ask([1] * 22 + [tail] * 9) for tail in (2, 3, 4)]
    assert [s.cached for s in asked] == [0, 0, 20]


def test_requests_wait_for_the_one_that_is_making_their_snapshot():
    world = Simulation(**HYBRID, tokens=7)
    world.ask([1] * 22 + [2] * 9)
    asked = [world.add([1] * 22 + [tail] * 9) for tail in (3, 4, 5)]
    world.finish()
    assert [s.cached for s in asked] == [0, 20, 20]


def test_decoding_works_in_place_between_page_boundaries_and_touches_few_slots():
    world = Simulation(64, slots=50)
    world.ask([1], 100)
    assert all((span.source == span.target) == bool(span.start % PAGE) for span in world.spans)
    assert len({span.target for span in world.spans}) == 2


def test_slots_bound_the_batch_and_the_free_capacity():
    world = Simulation(64, sequences=8, slots=5)
    assert world.engine.free_capacity(Priority.NORMAL) == (2, 64 * PAGE)
    for token in range(3):
        world.add([token], 20)
    assert len(world.step()) == 2
    assert world.engine.free_capacity(Priority.NORMAL)[0] == 0
    world.finish()
    assert not world.engine.counters()["preemptions"]


def test_each_sequence_pays_for_a_shared_prefix_in_private_pages():
    world = Simulation(25, slots=12, private=True)
    added = [world.add([1] * 40 + [tail], 5) for tail in (2, 3, 4)]
    assert max(len(world.step()) for _ in range(12)) == 2
    world.finish()
    assert [s.cached for s in added] == [0, 40, 40]


def test_window_pages_bound_the_free_capacity_only_while_they_can_run_out():
    def room(window_pages):
        world = Simulation(64, 4, 16, window_pages=window_pages, window=8)
        return world.engine.free_capacity(Priority.NORMAL)[1]

    assert (room(4 * 3 + 4), room(4 * 3 + 3)) == (64 * PAGE, 11 * PAGE)


def test_step_that_raises_costs_the_others_less_than_a_page_each():
    world = Simulation(**HYBRID)
    added = [world.add([token], 30) for token in range(3)]
    for _ in range(22):
        world.step()
    world.fault = True
    world.finish()
    assert [s.generated for s in added] == [30] * 3
    assert world.computed == 3 * (30 + 3)


def test_failed_sequence_leaves_nothing_in_any_cache():
    world = Simulation(64, tokens=8, window_pages=16, window=6, slots=8)
    failed = world.ask([1] * 5 + [POISONS] + [1] * 25)
    assert failed.controller.error
    names = [failed.page_hash(index, PAGE) for index in range(7)]
    assert not any(pool.count_leading([name]) for pool in world.cache.pools for name in names)


def test_fault_outside_the_model_leaves_a_shared_prefix_in_the_cache():
    world = Simulation(**HYBRID)
    failed = world.add([1] * 18)
    failed.controller.accept = lambda token, score: 1 / 0
    world.finish()
    assert isinstance(failed.controller.error, ZeroDivisionError)
    assert world.ask([1] * 18).cached == 16


def reused_by_agents(retokenised, stagger, **state):
    """Four conversations of six turns on one prefix, which start `stagger` steps apart."""
    world = Simulation(2048, 16, 512, page=16, **state)
    world.forward = world.forward_without_state
    rng = random.Random(0)

    def words(count):
        return rng.choices(range(100, 1000), k=count)

    prefix, turns, step = words(1500), [[] for _ in range(4)], 0
    while world.engine.has_sequences or any(len(asked) < 6 for asked in turns):
        for index, asked in enumerate(turns):
            if not asked and step >= index * stagger:
                asked.append(world.add(prefix + words(100), 32))
            elif 0 < len(asked) < 6 and asked[-1].generated == 32:
                history = asked[-1].tokens.copy()
                if retokenised:
                    history[-rng.randint(1, 32)] += 1
                asked.append(world.add(history + words(100), 32))
        world.engine.step()
        step += 1
    return sum(s.cached for asked in turns for s in asked)


@pytest.mark.parametrize("stagger", [0, 1, 10])
@pytest.mark.parametrize("retokenised", [False, True])
def test_agents_reuse_nearly_as_much_with_any_state_as_with_full_pages(retokenised, stagger):
    llama = reused_by_agents(retokenised, stagger)
    assert llama > 40_000
    for state in ({"slots": 20}, {"window_pages": 160, "window": 128}):
        assert reused_by_agents(retokenised, stagger, **state) >= 0.95 * llama
