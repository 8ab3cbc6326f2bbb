import asyncio
import json

import pytest
from msgspec.structs import replace

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.problems import find_problems
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Memory, Waiting
from tailrace.protocol.jobs import Priority
from tailrace.protocol.queue.consumer import FreeCapacity
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.reports import ModelCard
from tests.protocol.admin.support import admins_of, beat, bury_as_released
from tests.protocol.support import CARD, Hands, eventually, job, report
from tests.support.processes import RedisServer

RELEASED_REPORT = """{"model": "m", "host": "alpha", "pid": 7, "version": "0.1.0", "uptime": 1.0,
"device": "cpu", "kernels": "native", "hears_drain": true, "ranks": 1, "draining": false, "jobs": 0,
"sequences": 0, "max_sequences": 8, "pages": 100, "free_pages": 75, "preemptions": 0}"""
FIRST_RELEASED_REPORT = """{"model": "m", "host": "alpha", "pid": 7, "draining": false, "jobs": 0,
"sequences": 0, "max_sequences": 8, "pages": 100, "free_pages": 75, "preemptions": 0}"""


async def queue_up(producer, *priorities, card=CARD):
    for priority in priorities:
        detached = DetachOptions(view=b"", retention=60)
        async with producer.submit(job(priority=priority), card, detached=detached):
            pass


def codes(fleet):
    return [problem.code for problem in fleet.problems]


@pytest.fixture(scope="module")
def own_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("own-redis")) as server:
        yield server


async def test_each_job_is_counted_once_as_waiting_or_running(producer, hands, admins):
    worker = beat(hands(lease=60))
    await queue_up(producer, *[Priority.HIGH] * 2, *[Priority.NORMAL] * 3, *[Priority.BATCH] * 4)
    assert len(worker.claim_all([FreeCapacity(1, 10**6)] * 3)) == 1
    await queue_up(producer, Priority.NORMAL, Priority.HIGH)
    fleet = await read_snapshot(admins)
    (queue,) = fleet.queues
    assert (queue.waiting, queue.running, queue.workers) == (Waiting(1, 3, 4, 2), 1, 1)
    assert 0 < queue.oldest_wait == queue.oldest_online_wait < 60
    assert queue.bytes > 0
    assert not fleet.problems


async def test_oldest_wait_is_of_no_running_job_and_tells_batch_jobs_apart(producer, hands, admins):
    worker = beat(hands(lease=60))
    await queue_up(producer, Priority.NORMAL)
    worker.claim_all()
    assert (await read_snapshot(admins)).queues[0].oldest_wait is None
    await queue_up(producer, Priority.BATCH)
    worker.prepare_all()
    (queue,) = (await read_snapshot(admins)).queues
    assert queue.oldest_wait is not None
    assert queue.oldest_online_wait is None


async def test_jobs_of_a_worker_that_has_gone_wait_and_that_is_a_problem(producer, hands, admins):
    worker = beat(hands(lease=60))
    await queue_up(producer, Priority.NORMAL, Priority.HIGH)
    await queue_up(producer, Priority.NORMAL, card=ModelCard("a b", "a b", 0))
    worker.claim_all()
    worker.heartbeat(0, alive=False)
    fleet = await read_snapshot(admins)
    assert not fleet.workers
    assert [(each.model, each.waiting, each.running) for each in fleet.queues] == [
        ("a b", Waiting(unprepared=1), 0),
        ("m", Waiting(high=1, normal=1), 0),
    ]
    assert "No worker serves m, which has 2 requests waiting" in fleet.problems[1].message


def serving(hands, fingerprint="f", max_model_len=4096):
    worker = hands(lease=60, fingerprint=fingerprint, max_model_len=max_model_len)
    return beat(worker, fingerprint=fingerprint, max_model_len=max_model_len, pool=worker.pool)


@pytest.mark.parametrize(
    ("successor", "counts", "remedy"),
    [
        ({"max_model_len": 8}, (2, 0), "a larger --max-model-len"),
        ({"fingerprint": "new"}, (0, 2), "the earlier weights"),
    ],
)
async def test_jobs_that_no_worker_can_take_are_a_problem_until_one_can(
    producer, hands, admins, successor, counts, remedy
):
    first = serving(hands)
    async with producer.submit(job(), CARD), producer.submit(job(), CARD):
        first.prepare_all()
        first.heartbeat(0, alive=False)
        serving(hands, **successor).claim_all()
        fleet = await read_snapshot(admins)
        assert (fleet.queues[0].too_long, fleet.queues[0].other_weights) == counts
        (problem,) = (each for each in fleet.problems if each.code == "no_suitable_worker")
        assert remedy in problem.message
        serving(hands)
        assert "no_suitable_worker" not in codes(await read_snapshot(admins))


async def test_two_sets_of_weights_are_named_only_under_one_name(hands, admins):
    serving(hands, "a"), serving(hands, "a"), beat(hands(lease=60))
    beat(hands(names=["n"], lease=60), model="n", fingerprint="b")
    assert "mixed_weights" not in codes(await read_snapshot(admins))
    serving(hands, "b")
    message = (await read_snapshot(admins)).problems[-1].message
    assert "m has 2 sets of weights (fp_a on 2 workers, fp_b on 1 worker)" in message


async def test_released_report_is_read_and_an_unreadable_one_left_out(hands, admins, redis_server):
    released = beat(hands(lease=60))
    redis_server.client.set(admins[0].keys.worker(released.id), RELEASED_REPORT)
    hands(lease=60).heartbeat(8, report(host="beta", draining=True), {"from_the_future": 1})
    hands(lease=60).heartbeat(8)
    fleet = await read_snapshot(admins)
    first, second = fleet.workers
    assert (first.id, first.state, first.kv_pages_used) == (released.id, "idle", 25)
    assert (second.state, second.hears_drain) == ("draining", True)
    assert fleet.queues[0].workers == 1


async def test_worker_of_the_first_release_is_listed_and_its_slots_count(hands, producer, admins):
    old = beat(hands(lease=60))
    await producer.client.set(producer.keys.worker(old.id), FIRST_RELEASED_REPORT)
    (worker,) = (await read_snapshot(admins)).workers
    assert (worker.id, worker.version, worker.ranks, worker.hears_drain) == (old.id, None, 1, False)
    assert [each.max_sequences for each in await producer.reports()] == [8]


async def test_counters_are_stored_beside_the_fields_of_a_report(hands, producer, redis_server):
    (worker := hands(lease=60)).heartbeat(8, report(), {"preemptions": 0})
    stored = redis_server.client.get(producer.keys.worker(worker.id))
    assert json.loads(stored).items() >= json.loads(RELEASED_REPORT).items()


async def test_last_gateway_is_missed_although_nobody_winds_the_clock(redis_server, cell):
    async with Producer(redis_server.url, cell, lease=0.2) as producer:
        await eventually(lambda: redis_server.client.exists(f"{producer.keys.prefix}gateways"))
    await asyncio.sleep(0.25)
    home = producer.home.shard
    async with home.connect_async() as client:
        assert codes(await read_snapshot([AdminClient(client, home)])) == ["no_gateway"]


async def test_thresholds_of_problems(producer, hands, admins):
    beat(hands(lease=60))
    await queue_up(producer, Priority.NORMAL)
    fleet = await read_snapshot(admins)

    def said(used=0, waited=0):
        queue = replace(fleet.queues[0], oldest_online_wait=waited)
        shard = replace(fleet.shards[0], memory=Memory(used=used, limit=100))
        changed = replace(fleet, shards=(shard,), queues=(queue,))
        return " ".join(problem.message for problem in find_problems(changed))

    assert not said(89, 29)
    assert "nearly full (93%)" in said(used=93)
    assert "has waited 31 s" in said(waited=31)


async def test_work_of_a_reading_does_not_grow_with_the_queue(own_redis, cell):
    async def commands():
        own_redis.client.config_resetstat()
        fleet = await read_snapshot(admins)
        used = own_redis.client.info("commandstats")
        assert not [name for name in used if "scan" in name or name == "cmdstat_keys"]
        return fleet.queues[0].waiting.total, sum(each["calls"] for each in used.values())

    async with Producer(own_redis.url, cell) as producer:
        admins = admins_of(producer)
        await queue_up(producer, *[Priority.NORMAL] * 600)
        beat(Hands(own_redis.url, cell, lease=60)).claim_all([FreeCapacity(0, 0)] * 3)
        waiting, calls = await commands()
    assert waiting == 600
    assert calls < 250


async def test_reader_makes_redis_copy_a_job_once_yet_misses_no_change(own_redis, cell):
    async def reading():
        own_redis.client.config_resetstat()
        fleet = await read_snapshot(admins)
        copies = {"cmdstat_xrange", "cmdstat_xrevrange"} & own_redis.client.info(
            "commandstats"
        ).keys()
        arrival = fleet.time - fleet.queues[0].oldest_wait
        return bool(copies), round(arrival, 3), [letter.id for letter in fleet.dead_letters]

    def bury(dead, lifetime):
        bury_as_released(own_redis.client, cell, dead)
        own_redis.client.xtrim(producer.keys.dead_letters, 1, approximate=False)
        own_redis.client.expire(producer.keys.dead_letters, lifetime)

    async with Producer(own_redis.url, cell) as producer:
        admins, jobs = admins_of(producer), [job() for _ in range(3)]
        for each in jobs:
            async with producer.submit(each, CARD, detached=DetachOptions(view=b"", retention=60)):
                await asyncio.sleep(0.01)
        entries = own_redis.client.xrange(producer.keys.queue("m"))
        first, second, third = (
            pytest.approx(int(entry.split(b"-")[0]) / 1000, rel=0, abs=0.002)
            for entry, _ in entries
        )
        bury(jobs[0], 100)
        assert await reading() == (True, first, [jobs[0].id])
        assert await reading() == (False, first, [jobs[0].id])
        await producer.cancel(jobs[0].id)
        bury(jobs[1], 200)
        assert await reading() == (True, second, [jobs[1].id])
        Hands(own_redis.url, cell, lease=60).take()
        own_redis.client.delete(producer.keys.dead_letters)
        assert await reading() == (True, third, [])


async def test_full_redis_is_read_and_named(own_redis, cell):
    async with Producer(own_redis.url, cell) as producer:
        await queue_up(producer, Priority.NORMAL)
        bury_as_released(own_redis.client, cell, job())
        own_redis.client.script_flush()
        own_redis.client.config_set("maxmemory", 1)
        try:
            fleet = await read_snapshot(admins_of(producer))
        finally:
            own_redis.client.config_set("maxmemory", 0)
    assert codes(fleet) == ["redis_memory", "storage_full", "no_worker", "dead_letters"]
    assert fleet.problems[0].message.startswith("Redis is full")


async def test_user_who_may_not_run_info_sees_all_but_memory(own_redis, cell):
    rights = "on >secret ~tailrace:* &tailrace:* +@all -@dangerous"
    own_redis.client.execute_command(f"ACL SETUSER narrow {rights}")
    async with Producer(own_redis.url.replace("//", "//narrow:secret@"), cell) as producer:
        await queue_up(producer, Priority.NORMAL)
        fleet = await read_snapshot(admins_of(producer))
    assert (fleet.memory, fleet.queues[0].waiting.total) == (None, 1)
