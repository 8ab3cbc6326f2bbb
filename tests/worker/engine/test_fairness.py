"""Owners share an engine's slots, its cache and each step's prompt budget."""

from collections import Counter

import pytest

from tailrace.protocol.jobs import Priority
from tests.worker.engine.simulation import Simulation


def tokens_by_owner(batch):
    counts = Counter()
    for sequence, start, end in batch:
        counts[sequence.owner] += end - start
    return counts


@pytest.mark.parametrize("priority", [Priority.HIGH, Priority.NORMAL])
@pytest.mark.parametrize(
    "size",
    [{"pages": 64}, {"pages": 12, "sequences": 8}, {"pages": 64, "tokens": 4}],
    ids=["slots", "cache", "step"],
)
def test_engine_that_is_full_of_one_owner_starts_another_at_the_next_step(size, priority):
    world = Simulation(**size)
    for token in range(4):
        world.add([token] * 5, count=30, owner="a", priority=priority)
    for _ in range(6):
        world.step()
    newcomer = world.add([9], owner="b")
    world.step()
    assert newcomer.controller.tokens
    world.finish()


def test_owners_split_the_slots_however_many_sequences_each_has():
    world = Simulation(pages=64, sequences=6)
    for owner, count in {"a": 12, "b": 4, "c": 1}.items():
        for _ in range(count):
            world.add([1], count=9, owner=owner)
    assert tokens_by_owner(world.step()) == {"a": 3, "b": 2, "c": 1}


@pytest.mark.parametrize(("others", "rows"), [(0, 12), (1, 3), (2, 2), (3, 3)])
def test_owner_with_more_streams_gets_no_more_of_a_step_that_saturates_the_device(others, rows):
    world = Simulation(pages=128, sequences=16, saturating_sequences=4)
    many = [world.add([1], count=20, owner="a") for _ in range(12)]
    for _ in range(others):
        world.add([2], count=20, owner="b")
    world.step()
    for _ in range(12):
        assert tokens_by_owner(world.step()) == Counter(a=rows, b=others)
    assert {len(sequence.controller.tokens) for sequence in many} == {1 + rows}


def test_owner_of_long_sequences_gets_its_share_of_the_cache_and_not_of_the_slots():
    world = Simulation(pages=24, sequences=8, tokens=128)
    for token in range(4):
        world.add([token] * 23, count=2, owner="a")
    world.step()
    for _ in range(4):
        world.add([9] * 3, count=2, owner="b")
    assert tokens_by_owner(world.step()) == {"a": 3, "b": 12}


@pytest.mark.parametrize(("length", "shares"), [(3, (13, 3)), (40, (8, 8))])
def test_long_prompt_leaves_another_owner_up_to_half_of_each_step(length, shares):
    world = Simulation(pages=64)
    world.add([1] * 100, owner="a", priority=Priority.HIGH)
    world.add([2] * length, owner="b")
    assert tokens_by_owner(world.step()) == dict(zip("ab", shares, strict=True))


def test_owners_share_the_rows_for_scoring_prompts():
    world = Simulation(pages=64, scored_tokens=6)
    for token, owner in enumerate("ab"):
        world.add([token] * 30, owner=owner, scores_prompt=True)
    assert tokens_by_owner(world.step()) == {"a": 3, "b": 3}


def test_high_priority_displaces_only_its_own_owner():
    world = Simulation()
    for owner in "abab":
        world.add([1], count=9, owner=owner)
    world.step()
    urgent = {world.add([2], owner="a", priority=Priority.HIGH) for _ in range(2)}
    batch = world.step()
    assert {sequence for sequence, _, _ in batch if sequence.owner == "a"} == urgent
    assert tokens_by_owner(batch)["b"] == 2


def test_lowest_priority_makes_way_for_everyone_and_takes_only_its_share_once_starved():
    world = Simulation(pages=128, sequences=2, starvation_steps=3)
    world.add([1] * 200, owner="a", priority=Priority.BATCH)
    world.add([2] * 200, owner="b")
    steps = [tokens_by_owner(world.step()) for _ in range(6)]
    assert (steps[0], steps[-1]) == ({"b": 16}, {"a": 8, "b": 8})


def test_an_owners_slow_grammars_take_turns():
    world = Simulation(pages=64, sequences=8, tokens=64)
    world.add([1], count=99, owner="b")
    slow = [world.add([2 + index], count=99, owner="a") for index in range(3)]
    allowance = []
    for sequence in slow:
        sequence.must_rest = lambda: not (allowance and allowance.pop())
    for _ in range(30):
        allowance[:] = [True]
        world.step()
    assert [sequence.generated for sequence in slow] == [10] * 3
