"""Whose job is next, and which worker may take it."""

import time

import pytest
from msgspec.structs import replace

from tailrace.protocol.events import Failed, Text
from tailrace.protocol.jobs import Priority, Stopping
from tailrace.protocol.queue.consumer import FreeCapacity, Occupancy
from tailrace.protocol.queue.producer import DetachOptions
from tailrace.protocol.tenants import unnamed
from tests.protocol.support import ACCEPTED, CARD, IMAGE_DATA, ROOMY, events_of, job, with_images
from tests.support.processes import RedisServer

KEPT = DetachOptions(view=b"view", retention=60)
FULL = [FreeCapacity(0, 0)] * 3
TOO_LONG = Failed(400, "context_length_exceeded", "Too long.")


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    """Of its own, as some tests count its commands."""
    with RedisServer(tmp_path_factory.mktemp("lanes")) as server:
        yield server


@pytest.fixture
def leave(producer):
    async def leave(owner="", count=1, **fields):
        jobs = [job(**fields) for _ in range(count)]
        for each in jobs:
            async with producer.submit(each, CARD, tenant=unnamed(owner), detached=KEPT):
                pass
        return [each.id for each in jobs]

    return leave


@pytest.fixture
def live(hands):
    def live(**options):
        (worker := hands(lease=600, **options)).heartbeat(8)
        return worker

    return live


@pytest.fixture
def wait(producer, redis_server):
    """Winds the clock of leases on, between two sweeps."""

    def wait(seconds, worker):
        worker.heartbeat(8)
        redis_server.client.hincrby(f"{producer.keys.prefix}clock", "now", 1000 * seconds)
        worker.heartbeat(8)

    return wait


def ids(claims):
    return [claim.job_id for claim in claims]


def owners(claims):
    return "".join(claim.owner for claim in claims)


def calls(server, action, command=None):
    server.client.config_resetstat()
    action()
    counts = server.client.info("commandstats")
    return sum(c["calls"] for name, c in counts.items() if command in (None, name[8:]))


async def last_event(producer, job_id):
    async with producer.attach(job_id) as feed:
        return (await events_of(feed))[-1]


async def test_owners_take_turns_to_be_prepared_whatever_their_backlog(leave, hands):
    await leave("a", 300)
    await leave("b", 2)
    worker = hands()
    assert owners(worker.take()[0] for _ in range(6)) == "ababaa"


async def test_owner_that_is_passed_over_blocks_nobody_and_keeps_its_order(leave, hands):
    backlog = await leave("a", 2)
    await leave("b")
    worker = hands()
    assert worker.take({"a"})[0].owner == "b"
    assert worker.take({"a"}) is None
    assert ids(worker.take()[0] for _ in backlog) == backlog


@pytest.mark.parametrize("priority", [Priority.HIGH, Priority.NORMAL])
async def test_room_goes_to_the_owner_that_holds_least_whatever_the_others_priority(
    leave, hands, priority
):
    await leave("a", 9, priority=priority)
    await leave("b", 9)
    (worker := hands()).prepare_all()
    held = Occupancy(8, 10**6, [("a", priority, 2, 100)])
    assert sorted(owners(worker.claim([FreeCapacity(6, 10**6)] * 3, held))) == [*"aabbbb"]


async def test_owners_take_turns_at_a_single_slot(leave, hands):
    await leave("a", 5)
    await leave("b", 2)
    worker, one = hands(), [FreeCapacity(1, 10**6)] * 3
    assert "".join(owners(worker.claim_all(one)) for _ in range(6)) == "ababaa"


@pytest.mark.parametrize(
    ("owner", "priority", "holder", "claimed"),
    [
        ("b", Priority.NORMAL, Priority.NORMAL, 4),
        ("b", Priority.HIGH, Priority.NORMAL, 4),
        ("b", Priority.NORMAL, Priority.HIGH, 4),
        ("b", Priority.BATCH, Priority.BATCH, 4),
        ("b", Priority.BATCH, Priority.NORMAL, 0),
        ("a", Priority.NORMAL, Priority.NORMAL, 0),
        ("a", Priority.HIGH, Priority.NORMAL, 8),
    ],
)
async def test_full_worker_takes_what_displaces_another_owners_excess_or_its_own_lower_priority(
    leave, hands, owner, priority, holder, claimed
):
    await leave(owner, 10, priority=priority)
    (worker := hands()).prepare_all()
    assert len(worker.claim(FULL, Occupancy(8, 10**6, [("a", holder, 8, 800)]))) == claimed


async def test_worker_whose_cache_is_full_of_one_owner_takes_anothers_job(leave, hands):
    await leave("a")
    await leave("b")
    (worker := hands()).prepare_all()
    held = Occupancy(8, 4000, [("a", Priority.NORMAL, 2, 4000)])
    assert owners(worker.claim([FreeCapacity(6, 0)] * 3, held)) == "b"


async def test_job_too_large_for_the_room_holds_up_only_its_owner(leave, hands):
    await leave("a", ids=range(500))
    await leave("a")
    await leave("b")
    assert owners(hands().claim_all([FreeCapacity(9, 400)] * 3)) == "b"


async def test_scripts_do_no_more_work_for_a_longer_queue(leave, hands, redis_server):
    worker, costs = hands(), []
    for backlog in (10, 400):
        await leave("a", backlog)
        worker.prepare_all()
        await leave("a", backlog)
        worker.take()
        claim = calls(redis_server, lambda: worker.claim([FreeCapacity(1, 10**6)] * 3))
        costs.append(claim + calls(redis_server, worker.take))
    assert costs[1] < 1.5 * costs[0]


async def test_restart_with_a_smaller_context_serves_what_it_can(leave, hands):
    long = await leave(count=300)
    hands().prepare_all()
    short, small = await leave(), hands(max_model_len=512)
    assert ids(small.claim_all() + small.claim_all()) == short
    assert ids(hands().claim_all()) == long[:100]


@pytest.mark.parametrize(
    ("first", "moves"),
    [
        (TOO_LONG, True),
        (replace(ACCEPTED, max_model_len=512), True),
        (replace(ACCEPTED, max_model_len=512, stopping=Stopping(max_tokens=600)), True),
        (replace(ACCEPTED, max_model_len=512, stopping=Stopping(max_tokens=60)), False),
        (Failed(400, "invalid_schema", "No."), False),
    ],
)
async def test_job_that_outgrows_a_context_goes_to_a_larger_worker(leave, live, first, moves):
    small, large = live(max_model_len=512), live(fingerprint="other")
    queued = await leave()
    assert small.pass_on(small.take()[0], first) == moves
    if moves:
        assert small.take() is None
        claim, _ = large.take()
        assert ([claim.job_id], large.pass_on(claim, first)) == (queued, False)


async def test_largest_worker_that_is_left_answers_a_job_that_outgrows_it(leave, live):
    small, large = live(max_model_len=512), live()
    await leave()
    assert small.pass_on(small.take()[0], TOO_LONG)
    large.heartbeat(0, alive=False)
    assert not small.pass_on(small.take()[0], TOO_LONG)


async def test_long_jobs_are_not_kept_for_a_worker_that_is_too_small(leave, live):
    live(max_model_len=512)
    queued = await leave(count=4)
    assert ids(live().claim_all()) == queued


async def test_worker_without_vision_runs_a_job_whose_images_it_left_out(producer, hands):
    async with producer.submit(with_images(), CARD, image_data=IMAGE_DATA) as feed:
        blind = hands()
        blind.offer(blind.take()[0], ACCEPTED)
        assert ids(blind.claim(ROOMY)) == [feed.job_id]


async def test_card_shows_the_largest_context(producer, live):
    live()
    live(max_model_len=512).announce()
    assert (await producer.models())[0].max_model_len == 4096


async def test_job_that_no_worker_can_continue_fails_once_each_has_tried(producer, leave, live):
    (job_id,), first = await leave(), live()
    (claim,), second = first.claim_all(), live()
    first.refuse(claim, failure := Failed(500, "generation_failed", "No."))
    assert first.claim_all() == []
    second.refuse(*second.claim_all(), failure)
    assert await last_event(producer, job_id) == failure


@pytest.mark.parametrize(
    ("other", "is_needed"),
    [(None, False), ({}, False), ({"fingerprint": "new"}, True), ({"max_model_len": 512}, True)],
)
async def test_draining_worker_stays_for_a_job_that_no_other_can_run(leave, live, other, is_needed):
    await leave()
    (old := live()).claim_all()
    if other is not None:
        live(**other)
    old.draining = True
    assert old.is_needed() == is_needed


async def test_last_of_the_old_workers_runs_what_waits_for_their_weights(leave, live):
    queued, first, last = await leave(), live(), live()
    new = live(fingerprint="new")
    first.prepare_all()
    first.draining = True
    assert not first.is_needed()
    assert first.claim(ROOMY) == []
    last.draining = True
    assert last.is_needed()
    time.sleep(0.11)  # The job may be kept for the other.
    assert ids(last.claim(ROOMY)) == queued

    late = await leave()
    assert last.pass_on(last.take()[0], ACCEPTED)
    assert ids(new.claim_all()) == late


@pytest.mark.parametrize("weights", ["f", "new"])
async def test_dead_workers_job_waits_for_a_restart_but_not_beside_new_weights(
    producer, leave, live, wait, redis_server, weights
):
    (job_id,), old = await leave(), live()
    old.say(*old.claim_all(), Text(0, "a"))
    old.heartbeat(0, alive=False)
    wait(60, live(names=["another model"]))
    assert (await producer.status(job_id)).state == "ready"
    wait(6, successor := live(fingerprint=weights))
    if weights == "new":
        assert "different weights" in (await last_event(producer, job_id)).message
        assert not redis_server.client.keys(f"{producer.keys.prefix}lane*")
    else:
        assert ids(successor.claim_all()) == [job_id]


@pytest.mark.parametrize("is_listed", [True, False])
async def test_worker_with_vision_finishes_the_jobs_of_one_without_once_that_is_gone(
    producer, leave, live, wait, redis_server, is_listed
):
    (running,), old = await leave(), live()
    old.say(*old.claim_all(), Text(0, "a"))
    waiting = await leave()
    old.prepare_all()
    new = live(fingerprint="seeing", text_fingerprint="f")
    wait(6, new)
    assert new.claim(ROOMY) == []

    old.heartbeat(0, alive=False)
    wait(60, live(names=["another model"]))
    if not is_listed:  # As after release 63162d4.
        redis_server.client.delete(f"{producer.keys.prefix}pools")
    wait(6, new)
    assert ids(new.claim_all()) == [running, *waiting]
    assert not redis_server.client.keys(f"{producer.keys.prefix}*{old.pool}:[0-9]*")


async def test_lanes_follow_what_an_earlier_release_does_to_their_index(
    producer, leave, hands, redis_server
):
    redis, worker = redis_server.client, hands()
    unsorted = await leave(count=3)
    worker.prepare_all()
    redis.delete(*redis.keys(f"{producer.keys.prefix}lane*"))
    assert worker.claim(FULL) == []
    redis.zrem(f"{producer.keys.ready(worker.pool)}:1", unsorted[0])
    assert ids(worker.claim(ROOMY)) == unsorted[1:]


@pytest.mark.parametrize(("shared", "known"), [(0, 0), (130_000, 130_000), (4000, 2000)])
async def test_long_prompt_finds_its_prefix_in_a_few_reads(
    producer, leave, live, redis_server, shared, known
):
    worker = live(max_model_len=2**18)
    await leave(ids=range(130_000))
    worker.prepare_all()
    (job_id,) = await leave(ids=[*range(shared), *[0] * (130_100 - shared)])
    assert calls(redis_server, worker.prepare_all, "mget") == 1
    patience = int(redis_server.client.hget(producer.keys.job(job_id), "patience"))
    assert patience == min(100 + known, 2000)


@pytest.mark.parametrize(("max_tokens", "is_passed_on"), [(None, False), (30_010, True)])
async def test_slightly_larger_context_gets_only_jobs_that_need_it(
    leave, live, max_tokens, is_passed_on
):
    smaller, _ = (live(max_model_len=length) for length in (30_000, 30_048))
    await leave()
    accepted = replace(ACCEPTED, max_model_len=30_000, stopping=Stopping(max_tokens=max_tokens))
    assert smaller.pass_on(smaller.take()[0], accepted) == is_passed_on


async def test_high_priority_displaces_though_sequences_share_a_prefix(leave, live):
    await leave(priority=Priority.HIGH)
    (worker := live()).prepare_all()
    held = Occupancy(8, 8192, [("", Priority.HIGH, 3, 9000), ("", Priority.NORMAL, 5, 500)])
    assert worker.claim([FreeCapacity(0, 4600)] * 3, held)


async def test_draining_worker_is_needed_for_long_jobs_from_before_a_smaller_one(leave, live):
    larger = live()
    await leave(count=2)
    larger.prepare_all()
    live(max_model_len=512)
    larger.draining = True
    assert larger.is_needed()
