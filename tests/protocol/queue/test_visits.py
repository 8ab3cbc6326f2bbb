"""Workers of a real cluster, worked by hand: where they settle, and when they visit."""

import contextlib
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tailrace.protocol.events import Done, Failed, Tokens
from tailrace.protocol.jobs import Adapter, Priority, decode_job, to_stored
from tailrace.protocol.queue import cluster_consumer
from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.queue.cluster_consumer import ClusterConsumer
from tailrace.protocol.queue.consumer import AdapterOffer, Occupancy
from tailrace.protocol.queue.errands import wait_for_all
from tailrace.protocol.queue.shards import Shards
from tailrace.protocol.queue.summary import Need, Offer, Summary
from tailrace.protocol.queue.visits import LOOKS, is_wanted, look_interval
from tests.protocol.support import ACCEPTED, IMAGE_DATA, ROOMY, job, report, with_images
from tests.support.processes import wait_until

ADAPTER = Adapter("a", "weights")
TOKEN = [Tokens(0, (5,))]


class ClusterHands(ClusterConsumer):
    def beat(self, **options):
        self.heartbeat(8, report(), **options)
        wait_for_all([consumer.upkeep.start(int) for consumer in self._all], 10)

    def prepare_all(self):
        while taken := self.take():
            asked = decode_job(taken[1])
            self.offer(taken[0], replace(ACCEPTED, priority=asked.priority, adapter=asked.adapter))

    def get(self, count=1):
        """Works until it has claimed so many jobs."""
        claims = []

        def has_all():
            self.beat()
            self.prepare_all()
            claims.extend(self.claim(ROOMY, Occupancy()))
            return len(claims) >= count

        wait_until(has_all, 10)
        for claim in claims:
            claim.replay()
        return claims

    def step(self, claims, events=TOKEN):
        for claim in claims:
            claim.add(events)
        self.start_commit(claims)
        self.settle()

    def flush(self, claims):
        def is_written():
            self.start_commit(claims)
            self.settle()
            return all(claim.committed == len(claim.log) for claim in claims)

        wait_until(is_written, 10)

    @property
    def attended(self):
        return {consumer.shard.name for consumer in self._all if consumer.is_present}


@pytest.fixture
def shards(redis_cluster, cell):
    shards = Shards(redis_cluster.url, cell)
    shards.refresh()
    return shards


@pytest.fixture
def start(redis_cluster, cell, shards, monkeypatch):
    monkeypatch.setattr("tailrace.protocol.queue.visits.LOOKS", math.inf)  # One at each beat.
    started = []

    def start(**terms):
        terms = {"names": ["m"], "fingerprint": "f", "max_model_len": 4096, "lease": 60} | terms
        started.append(worker := ClusterHands(redis_cluster.url, cell, shards, **terms))
        worker.beat()
        return worker

    yield start
    for worker in started:
        worker.give_up()


def put(shard, job, batch=""):
    with shard.connect() as client:
        scripts = Scripts(client, shard.keys, __package__)
        scripts.run("put", job.id, *to_stored(job, IMAGE_DATA), batch)
    return job.id


def ask(shard, *command):
    with shard.connect() as client:
        return client.execute_command(*command)


def other_than(shards, *workers):
    return next(s for s in shards.all if all(s is not w.own.shard for w in workers))


def spread(workers):
    for worker in workers:
        worker.beat()
    return sorted(Counter(worker.own.shard.master for worker in workers).values())


@contextlib.contextmanager
def paused(cluster, shard):
    node = cluster.master_of(shard.slot).client
    node.client_pause(30_000, all=False)
    try:
        yield
    finally:
        node.client_unpause()


def test_workers_that_start_at_once_spread_evenly_and_even_out_after_a_loss(start, monkeypatch):
    monkeypatch.setattr(cluster_consumer, "_ARRIVALS", 0.1)
    with ThreadPoolExecutor(6) as threads:
        workers = list(threads.map(lambda _: start(), range(6)))
    wait_until(lambda: spread(workers) == [2, 2, 2], 10)
    lost = [worker for worker in workers if worker.own.shard.is_home]
    for worker in lost:
        worker.beat(alive=False)
    wait_until(lambda: spread([w for w in workers if w not in lost]) == [1, 1, 2], 10)


def test_workers_leave_a_master_that_a_resharding_gave_two_shards(
    start, shards, redis_cluster, monkeypatch
):
    monkeypatch.setattr(cluster_consumer, "_INTRODUCTIONS", 0)
    workers = [start() for _ in range(3)]
    assert spread(workers) == [1, 1, 1]
    redis_cluster.move_slot(shards.all[1].slot, redis_cluster.master_of(shards.home.slot))
    for worker in workers:
        worker._refresh()
    assert len(shards.all) == 4
    wait_until(lambda: spread(workers) == [1, 1, 1], 10)


def test_new_shard_gives_out_no_job_before_it_can_have_heard_of_every_worker(
    start, shards, monkeypatch
):
    monkeypatch.setattr(cluster_consumer, "_REFRESH_EVERY", math.inf)
    monkeypatch.setattr(cluster_consumer, "_INTRODUCTIONS", math.inf)
    lacking, having = start(), start(adapters=lambda: AdapterOffer([ADAPTER]))
    ask(shards.home, "SADD", shards.home.keys.shards, 1)
    lacking._refresh()
    new = shards.all[1]
    job_id = put(new, job(adapter=ADAPTER))
    lacking.beat()
    assert new.name not in lacking.attended
    monkeypatch.setattr(cluster_consumer, "_INTRODUCTIONS", 0)
    having._refresh()
    assert having.get()[0].job_id == job_id


def test_jobs_that_came_late_are_handed_back_while_another_runs_alone(start):
    worker = start()
    own = worker.own
    job_id = put(own.shard, job())
    own.offer(wait_until(worker.take, 10)[0], ACCEPTED)
    wait_until(lambda: own.ask_for_claims(ROOMY, Occupancy()) or own._claimed, 10)
    own.heartbeat(0)
    assert ask(own.shard, "HGET", own.shard.keys.job(job_id), "state") == b"ready"


def test_visit_lasts_until_its_last_job_has_ended(start, shards, monkeypatch):
    monkeypatch.setattr(cluster_consumer, "_LINGER", 1e-9)
    worker = start()
    empty = other_than(shards, worker)
    job_id = put(empty, job())
    (claim,) = worker.get()
    assert (claim.job_id, worker.attended) == (job_id, {worker.own.shard.name, empty.name})
    assert b'"visiting":true' in ask(empty, "GET", empty.keys.worker(worker.id))
    claim.add([Done(3, 0, 0)])
    worker.flush([claim])
    worker.beat()
    assert worker.attended == {worker.own.shard.name}
    assert ask(empty, "GET", empty.keys.log(job_id)) == claim.log


def test_job_of_a_shards_last_worker_goes_on_elsewhere_when_its_lease_ends(start):
    dying, heir = start(), start()
    put(dying.own.shard, job())
    (first,) = dying.get()
    first.add(TOKEN)
    dying.flush([first])
    dying.own.lease = 0.01
    dying.beat()
    assert heir.get()[0].log == first.log


@pytest.mark.parametrize(
    ("terms", "asked"),
    [
        ({"has_vision": True, "fingerprint": "v"}, with_images),
        ({"adapters": lambda: AdapterOffer([ADAPTER])}, lambda: job(adapter=ADAPTER)),
    ],
)
def test_job_waits_for_what_only_a_worker_of_another_shard_has(start, terms, asked):
    lacking, having = start(), start(**terms)
    job_id = put(lacking.own.shard, asked())
    assert not any(lacking.take() or time.sleep(0.02) for _ in range(3))
    assert having.get()[0].job_id == job_id


def test_long_job_is_passed_on_to_the_larger_context_of_another_shard(start):
    small, large = start(max_model_len=64), start()
    job_id = put(small.own.shard, job())
    claim, _ = wait_until(small.take, 10)
    assert small.pass_on(claim, Failed(400, "context_length_exceeded", ""))
    assert large.get()[0].job_id == job_id


def test_job_is_not_ended_as_replaced_while_another_shard_has_its_pool(start):
    old, new, like_old = start(), start(fingerprint="new"), start()
    shard = new.own.shard
    job_id = put(shard, job())
    old._consumers[shard.name].wanted_at = math.inf
    old.release(old.get())
    old.beat(alive=False)
    for _ in range(2):  # The pool is long gone from this shard.
        like_old._introduce(like_old._consumers[shard.name])
        ask(shard, "HINCRBY", f"{shard.keys.prefix}clock", "now", 6000)
        new.beat()
    assert like_old.get()[0].job_id == job_id


def test_draining_worker_is_needed_only_for_what_no_shard_has_an_heir_for(start, shards):
    first, second, _ = start(), start(), start(fingerprint="new")
    put(first.own.shard, job())
    claims = first.get()
    second.beat()
    first.draining = True
    assert first.is_needed() is False
    first.release(claims)
    first.beat(alive=False)
    second.draining = True
    assert second.is_needed() is True
    assert second.get()[0].job_id == claims[0].job_id


def test_shard_that_is_away_holds_up_no_other_and_loses_nothing(start, shards, redis_cluster):
    worker = start()
    own, other = worker.own.shard, other_than(shards, worker)
    ids = put(own, job()), put(other, job())
    stalled, flowing = sorted(worker.get(2), key=lambda claim: ids.index(claim.job_id))
    with paused(redis_cluster, own):
        due = ask(other, "ZSCORE", f"{other.keys.prefix}due", flowing.job_id)
        for _ in range(3):
            worker.step([stalled, flowing])
            worker.flush([flowing])
            worker.heartbeat(8)
        wait_until(lambda: ask(other, "ZSCORE", f"{other.keys.prefix}due", flowing.job_id) > due, 2)
        put(other, job())
        assert wait_until(worker.take, 2)
        assert not worker._consumers[own.name]._away  # No call has had to time out.
        assert stalled.committed < len(stalled.log)
    worker.flush([stalled])
    assert ask(own, "GET", own.keys.log(stalled.job_id)) == stalled.log


def test_job_goes_on_through_the_migration_of_its_slot(start, shards, redis_cluster):
    worker = start()
    own = worker.own.shard
    put(own, job())
    claims = worker.get()
    with redis_cluster.moving_slot(
        own.slot, redis_cluster.master_of(other_than(shards, worker).slot)
    ):
        worker.step(claims)
        worker.beat()
    worker.flush(claims)
    assert not claims[0].lost
    assert ask(own, "GET", own.keys.log(claims[0].job_id)) == claims[0].log


def test_lines_call_every_worker_home_and_are_committed_rarely_but_whole(
    start, shards, monkeypatch
):
    monkeypatch.setattr("tailrace.protocol.queue.shard_consumer._LINES_EVERY", math.inf)
    workers = [start() for _ in range(3)]
    put(shards.home, job(priority=Priority.BATCH), batch="b")
    for worker in workers:
        worker.beat()
    assert all(shards.home.name in worker.attended for worker in workers)
    for worker in workers[1:]:
        worker.beat(alive=False)
    (line,) = workers[0].get()
    workers[0].flush([line])
    written = line.committed
    for _ in range(5):
        workers[0].step([line])
    assert ask(shards.home, "STRLEN", shards.home.keys.log(line.job_id)) == written
    workers[0].release([line])
    assert ask(shards.home, "GET", shards.home.keys.log(line.job_id)) == line.log


def summary(jobs, waiting, lines, offers, needs):
    sizes = {"jobs": jobs, "online": jobs - lines, "waiting": waiting, "lines": lines, "bytes": 0}
    return Summary(**sizes, offers=offers, needs=needs)


OWN = Offer("p", "p", 4, False, {}, draining=False, visiting=False, slots=8, context=100)
VISITOR, DRAINING = replace(OWN, visiting=True), replace(OWN, draining=True, slots=0)
UNPREPARED = Need("", 1, False, 0, "", batch=False, met=False, jobs=1)


@pytest.mark.parametrize(
    ("there", "own", "jobs", "is_visiting", "expected"),
    [
        (summary(0, 0, 0, [], []), OWN, 0, False, False),
        (summary(2, 0, 0, [OWN], []), OWN, 0, False, False),
        (summary(6, 0, 0, [OWN], []), OWN, 0, False, True),
        (summary(6, 0, 0, [OWN], []), OWN, 3, False, False),
        (summary(4, 0, 0, [OWN, VISITOR], []), OWN, 0, False, False),
        (summary(4, 0, 0, [OWN, VISITOR], []), OWN, 0, True, True),
        (summary(9, 1, 0, [OWN], []), OWN, 7, False, True),
        (summary(99, 91, 0, [OWN], []), OWN, 8, False, False),
        (summary(1, 1, 0, [OWN], [UNPREPARED._replace(images=True)]), OWN, 0, False, False),
        (summary(1, 1, 0, [], [UNPREPARED]), DRAINING, 0, False, False),
        (summary(1, 1, 0, [], [UNPREPARED._replace(pool="p")]), DRAINING, 0, False, True),
    ],
)
def test_worker_is_wanted_where_it_would_help(there, own, jobs, is_visiting, expected):
    assert is_wanted(there, own, jobs, is_visiting=is_visiting) is expected


@pytest.mark.parametrize("workers", [100, 1000])
def test_looks_at_a_master_do_not_grow_with_the_fleet_but_a_rare_worker_looks_often(workers):
    many, rare = workers // 4, replace(OWN, vision=True)
    here = summary(0, 0, 0, [replace(OWN, workers=many, largest_workers=many), rare], [])
    assert workers / look_interval(here, OWN, 4) == pytest.approx(LOOKS)
    assert look_interval(here, rare, 4) < 0.1

    large = replace(OWN, context=1000)
    here = summary(0, 0, 0, [replace(large, workers=many)], [])
    assert workers / look_interval(here, OWN, 4) == pytest.approx(LOOKS)
    assert look_interval(here, large, 4) < 0.1
