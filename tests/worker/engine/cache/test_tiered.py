"""The tiers' bookkeeping. The simulation fails any step that reads another prefix's state."""

import random
from collections import Counter

import pytest

from tailrace.protocol.jobs import Priority
from tailrace.worker.models.offload.interface import Action, Group
from tests.worker.engine.cache.simulated_tiers import TOKEN_TIME, TieredWorld
from tests.worker.engine.simulation import MIXES, NAN, PAGE, POISONS, RAISES, Seer, successor

MOVABLE = [mix for mix in MIXES if "private" not in mix]
ALL = "full window slots"
SMALL = {"pages": 12, "window_pages": 10, "slots": 6}
LARGE = {"pages": 600, "window_pages": 64, "tokens": 50}


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    monkeypatch.setattr("tailrace.worker.engine.cache.tiered._NAP", 0)


def text(length, seed=0):
    return random.Random(seed).choices(range(2, 90), k=length)


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(successor(tokens))
    return tokens[len(prompt) :]


def disk_with(prompt, mix="full", **options):
    TieredWorld(mix, disk=(disk := {}), **options).ask(prompt)
    return disk


def stress(mix, seed, hits):
    """Three lives of a worker, with faults of steps, NaN, aborts, drafts and a decaying disk."""
    rng, disk = random.Random(seed), {}
    stems = [text(30, stem) for stem in range(4)]
    for life in range(3):
        world = TieredWorld(
            mix,
            host=rng.choice([0, 4, 40, 40]),
            disk=rng.choice([disk, disk, None]),
            seed=seed,
            eagerness=rng.choice([0.2, 0.6, 1.0]),
            runs_ahead=rng.random() < 0.5,
            proposer=rng.choice([None, Seer(0.3, wrong=(7, POISONS), seed=seed)]),
            **SMALL,
        )
        added = []
        for _ in range(60):
            roll, live = rng.random(), world.simulation.scheduler.sequences
            if roll < 0.3:
                prompt = rng.choice(stems)[: rng.choice([9, 18, 30])]
                prompt += rng.choices([0, 1] * 9 + [RAISES, POISONS], k=rng.randrange(4))
                priority = rng.choice(list(Priority))
                added.append(world.add(prompt, rng.randint(1, 12), priority=priority))
            elif roll < 0.33 and live:
                added.remove(aborted := rng.choice(live))
                world.engine.abort(aborted)
            elif roll < 0.36:
                world.simulation.fault = True
            elif roll < 0.38 and not any(s.pending is None for s in live):
                world.simulation.late_fault = True
            elif roll < 0.42 and disk:
                disk[rng.choice(list(disk))] = None
            elif roll < 0.46 and disk:
                del disk[rng.choice(list(disk))]
            world.step()
        world.settle()
        for done in added:
            prompt = done.tokens[: done.prompt_length]
            if RAISES in prompt or POISONS in prompt:
                assert done.controller.error, (seed, life)
            else:
                assert done.controller.tokens == answer(prompt, done.controller.count), (seed, life)
        for tier, stats in world.engine.tier_stats().items():
            hits.update({tier: stats.hit_tokens, "failures": stats.failures})
        hits.update(preemptions=world.engine.counters()["preemptions"])


@pytest.mark.parametrize("mix", MOVABLE)
def test_every_step_reads_its_own_state_whatever_happens(mix):
    hits = Counter()
    for seed in range(8, 12):
        stress(mix, seed, hits)
    assert min(hits["host"], hits["disk"], hits["failures"]) > 0


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("mix", ["full", ALL])
def test_a_preempted_sequence_computes_no_page_twice(mix, tier):
    tiers = {"host": 40} if tier == "host" else {"disk": {}}
    world = TieredWorld(mix, **tiers, **SMALL)
    first = world.add(text(33), 10)
    while first.generated < 5:
        world.step()
    world.add(text(41, 1), 4, priority=Priority.HIGH)
    world.finish()
    assert world.engine.counters()["preemptions"] == 1
    assert world.simulation.computed < 42 + 44 + PAGE
    assert world.stats(tier).hit_tokens >= 28
    assert first.cached == 0


@pytest.mark.parametrize("mix", ["full", "slots", ALL])
@pytest.mark.parametrize(
    ("prompt", "steps", "runs_ahead"), [(2000, 33, False), (2000, 33, True), (200, 580, True)]
)
def test_a_takeover_computes_little_again(mix, runs_ahead, prompt, steps):
    dead = TieredWorld(mix, disk=(disk := {}), staging=64, runs_ahead=runs_ahead, **LARGE)
    stream = dead.add(text(prompt), 2000)
    for _ in range(steps):
        dead.step()
    heir = TieredWorld(mix, disk=disk, **LARGE)
    resumed = heir.add(stream.tokens)
    while resumed.cached is None:
        heir.step()
    assert stream.computed - resumed.cached <= (2 * 50 if mix == "full" else 512 + 2 * 50)
    assert sum(group is Group.SLOTS for group, _ in disk) <= 4


def test_choices_of_one_prompt_load_it_once():
    world = TieredWorld(ALL, disk=disk_with(text(41), ALL), eagerness=0.5)
    choices = [world.add(text(41), 2, choice=choice) for choice in range(3)]
    world.finish()
    assert [choice.cached for choice in choices] == [40] * 3
    assert world.stats("disk").hit_tokens == 40


def test_a_prefix_is_used_up_to_its_first_damaged_page():
    disk = disk_with(text(41))
    disk[list(disk)[6]] = None
    world = TieredWorld("full", disk=disk)
    assert world.ask(text(41)).cached == world.stats("disk").hit_tokens == 6 * PAGE
    assert world.stats("disk").failures == 1


def test_pages_that_the_disk_has_lost_are_written_again():
    world = TieredWorld("full", disk=(disk := {}))
    world.ask(text(41))
    disk.clear()
    world.ask(text(41))
    assert TieredWorld("full", disk=disk).ask(text(41)).cached == 40


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("eagerness", [0.3, 1.0])
def test_nan_stays_in_no_tier(runs_ahead, eagerness):
    options = {"runs_ahead": runs_ahead, "eagerness": eagerness, "tokens": 8}
    world = TieredWorld(ALL, host=40, disk=(disk := {}), **options, **SMALL)
    poisoned = world.ask([*text(9), POISONS, *text(30)])
    assert isinstance(poisoned.controller.error, FloatingPointError)
    assert any(transfer.action is Action.TO_HOST for transfer in world.transfers.started)
    assert not any(NAN in cells for cells in disk.values())
    assert world.stats("host").used == 0


@pytest.mark.parametrize("action", [Action.FIND, Action.READ])
def test_a_disk_that_hangs_delays_one_prefix_and_no_step(action):
    world = TieredWorld("full", disk=disk_with(text(41)))
    stream = world.add(text(3), 60)
    world.step()
    world.transfers.hung.add(action)
    waiting = world.add(text(41))
    for _ in range(50):
        assert [part.sequence for part in world.step()] == [stream]
    world.finish()
    assert (waiting.cached, world.stats("disk").restores) == (0, False)
    assert world.now < 3

    world.add(text(41, 1))
    assert world.step()
    world.transfers.hung.clear()
    world.settle()
    assert world.stats("disk").restores


def test_writes_that_hang_are_dropped():
    world = TieredWorld("full", disk=disk_with(text(41)), **SMALL)
    world.transfers.hung.add(Action.WRITE)
    for seed in range(1, 4):
        world.ask(text(41, seed))
    assert world.stats("disk").dropped
    assert world.ask(text(41)).cached == 40


def test_a_slow_disk_is_given_up_on_and_tried_again_later():
    prompts = [text(801, seed) for seed in range(3)]
    disk = {name: cells for each in prompts for name, cells in disk_with(each, **LARGE).items()}
    world = TieredWorld("full", disk=disk, **LARGE)
    world.transfers.seconds[Action.READ] = 30 * PAGE * TOKEN_TIME
    assert world.ask(prompts[0]).cached < 100
    assert world.stats("disk").failures
    world.transfers.seconds[Action.READ] = 0.5 * PAGE * TOKEN_TIME
    assert not world.stats("disk").restores
    assert world.ask(prompts[1]).cached == 0
    world.now += 300
    assert world.ask(prompts[2]).cached == 800
    assert world.stats("disk").restores


def test_a_slow_host_tier_is_not_used():
    world = TieredWorld("full", host=40, **SMALL)
    world.transfers.seconds[Action.TO_DEVICE] = 100 * PAGE * TOKEN_TIME
    assert [world.ask(text(45, seed)).cached for seed in (0, 1, 0, 1)] == [0, 0, 44, 0]


def test_blocks_are_copied_before_a_step_needs_their_room():
    world = TieredWorld("full", host=400, pages=40, tokens=16, runs_ahead=True)
    for seed in range(6):
        world.ask(text(33, seed))
    fences = world.transfers.fences
    for seed in range(6, 20):
        world.ask(text(33, seed))
    assert world.transfers.fences == fences
    assert world.ask(text(33, 7)).cached == 32


def test_the_host_tier_adds_to_the_device():
    world = TieredWorld("full", host=32, pages=17)
    for _ in range(3):
        cached = [world.ask(text(33, seed)).cached for seed in range(5)]
    assert cached == [32] * 5
    assert (world.stats("host").evictions, world.stats("host").dropped) == (0, 0)


def test_steps_longer_than_the_wait_for_the_disk_cost_no_prefix():
    world = TieredWorld(ALL, disk=disk_with(text(41), ALL), staging=64)
    world.transfers.delay = 3  # Polls, as for a rank that answers after its step.
    world.add(text(3), 60)
    world.step()
    waiting = world.add(text(41))
    while waiting.cached is None:
        world.step()
        world.now += 5
    assert waiting.cached == 40


def test_no_step_waits_for_the_room_that_a_long_prompt_takes():
    world = TieredWorld("full", host=400, pages=100, tokens=16, runs_ahead=True)
    for seed in range(4):
        world.ask(text(129, seed))
    fences = world.transfers.fences
    world.ask(text(390, 4))
    assert world.transfers.fences == fences
    assert world.ask(text(129, 3)).cached == 128


def test_a_host_tier_too_small_for_a_prefix_keeps_its_beginning():
    world = TieredWorld("full", host=6, pages=11)
    assert [world.ask(text(41, seed)).cached for seed in (0, 1, 0)] == [0, 0, 6 * PAGE]
