"""What the scripts know of a fleet, whom they wake, and that neither costs more in a larger one."""

import pytest
from msgspec.structs import replace

from benchmarks.fleet_size import measure
from tailrace.protocol.events import Done, Failed
from tailrace.protocol.jobs import Adapter, Stopping
from tailrace.protocol.queue.cell import SWEEP_ARGUMENTS, Keys, Scripts
from tailrace.protocol.queue.consumer import AdapterOffer, FreeCapacity, TierOffer
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.queue.summary import summaries
from tailrace.protocol.tenants import unnamed
from tests.protocol.support import ACCEPTED, CARD, IMAGE_DATA, ROOMY, Hands, job, with_images
from tests.support.processes import RedisServer

KEPT = DetachOptions(view=b"", retention=60)
FULL = [FreeCapacity(0, 0)] * 3
SHORT = replace(ACCEPTED, prompts=(tuple(range(1024)),), stopping=Stopping(max_tokens=8))


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    """Of its own, as some tests count its commands."""
    with RedisServer(tmp_path_factory.mktemp("roster")) as server:
        yield server


class Shard:
    """A cell whose clock a test sets, and whose gateway does nothing unasked."""

    def __init__(self, server, cell):
        self.url, self.cell, self.redis, self.keys = server.url, cell, server.client, Keys(cell)
        self.producer, self.scripts = Producer(server.url, cell), Scripts(server.client, self.keys)
        self.channel = self.redis.pubsub()
        self.channel.psubscribe(*(f"{self.keys.prefix}{x}:*" for x in ("wake", "queue", "ready")))

    def worker(self, slots=8, **options):
        worker = Hands(self.url, self.cell, lease=600, **options)
        if slots is not None:
            worker.heartbeat(slots)
        return worker

    def crowd(self, count, context=4096):
        """One consumer under many ids, each with a context of its own, and eight to a folder."""
        worker = self.worker(None)
        for number in range(count):
            self.become(worker, number, context)
            worker.heartbeat(8)
        return worker

    def become(self, worker, number, context=4096):
        worker.id, worker._max_model_len = f"{number:016}", context + number
        worker.tiers = TierOffer(2**30, 0, f"folder{number // 8}")

    def stranger(self, pool, slots):
        """What a heartbeat of release 63162d4 leaves, for a worker with the id 'old'."""
        self.redis.zadd(self.keys.workers, {"old": 10**9})
        self.redis.hset(f"{self.keys.prefix}pool:{pool}", "old", slots)

    def elsewhere(self, worker, seconds=3):
        self.scripts.run("elsewhere", worker._offer(), 1000 * seconds)

    async def send(self, sent=None, owner="", **terms):
        sent = sent or job()
        async with self.producer.submit(sent, CARD, tenant=unnamed(owner), detached=KEPT, **terms):
            return sent.id

    def field(self, job_id, name):
        return self.redis.hget(self.keys.job(job_id), name).decode()

    def set_clock(self, milliseconds):
        self.redis.hset(f"{self.keys.prefix}clock", mapping={"now": milliseconds, "wall": 2**50})

    def sweep(self):
        self.scripts.run("sweep", *SWEEP_ARGUMENTS)

    def summary(self):
        return summaries(self.scripts.run("summary", "m"))[0]

    def woken(self, reason):
        """Since the last call: the ids of workers, and 'all' for a channel that all hear."""
        self.channel.ping()
        heard = set()
        while (message := self.channel.get_message(timeout=20))["type"] != "pong":
            if message["data"] == b"":
                heard.add("all")
            elif message["data"] == reason.encode():
                heard.add(message["channel"].decode().rpartition(":")[2])
        return heard

    def commands(self, action):
        self.set_clock(0)
        self.redis.config_resetstat()
        action()
        return self.redis.info("stats")["total_commands_processed"]

    async def close(self):
        self.channel.close()
        await self.producer.__aexit__()


@pytest.fixture
async def shard(redis_server, cell):
    yield (shard := Shard(redis_server, cell))
    await shard.close()


async def costs_in_a_fleet(shard, size):
    worker = shard.crowd(size)
    for number in range(size // 10):  # Jobs that other workers have yet to come for.
        await shard.send(owner=str(number))
        worker.offer(worker.take()[0], replace(ACCEPTED, stopping=SHORT.stopping))
    for _ in range(2):  # The first turn loads the scripts, and leaves its prefix in the tiers.
        job_id, taken, claimed = await shard.send(), [], []
        costs = {"take": shard.commands(lambda to=taken: to.extend(worker.take()))}
        costs["offer"] = shard.commands(lambda of=taken: worker.offer(of[0], SHORT))
        shard.become(worker, int(shard.field(job_id, "worker")))
        shard.redis.delete(f"{shard.keys.prefix}roster:1:lookout:{worker.pool}")
        costs["claim"] = shard.commands(lambda to=claimed: to.extend(worker.claim(ROOMY)))
        costs["heartbeat"] = shard.commands(lambda: worker.heartbeat(8))
        costs["sweep"], costs["summary"] = map(shard.commands, (shard.sweep, shard.summary))
        assert [claim.job_id for claim in claimed] == [job_id]
        worker.say(claimed[0], Done(1, 0, 0))
    return costs


async def test_no_script_does_more_for_a_thousand_workers_than_for_a_hundred(redis_server, cell):
    costs = []
    for size in (100, 1000):
        costs.append(await costs_in_a_fleet(shard := Shard(redis_server, f"{cell}{size}"), size))
        await shard.close()
    assert costs[1] == costs[0]


async def test_job_and_idle_worker_cost_the_same_in_all_in_a_larger_fleet(tmp_path):
    results = []
    for size in (10, 40):
        with RedisServer(tmp_path) as server:
            results.append(await measure(server, size, jobs=20))
    small, large = results
    assert large["jobs_ended"] > 0.8 * large["jobs_sent"]
    for cost in ("job", "idle_worker_second"):
        assert large["commands"][cost] < 1.2 * small["commands"][cost]
    assert large["calls_per_job"]["sweep"] < small["calls_per_job"]["sweep"] / 2


async def test_job_wakes_two_workers_to_prepare_it_and_then_its_own_and_a_lookout(shard):
    worker = shard.crowd(20)
    job_id = await shard.send()
    assert len(shard.woken("queued")) == 2
    worker.offer(worker.take()[0], SHORT)
    woken = shard.woken("prepared")
    assert (len(woken), shard.field(job_id, "worker") in woken) == (2, True)


async def test_each_kind_of_worker_hears_of_a_job_unless_it_takes_none(shard):
    shard.crowd(20)
    rare, closed = shard.worker(has_vision=True), shard.worker(0)
    await shard.send()
    woken = shard.woken("queued")
    assert (rare.id in woken, closed.id in woken) == (True, False)


async def test_job_that_outgrows_a_context_wakes_the_one_worker_that_is_larger(shard):
    small, large = shard.crowd(20, context=512), shard.worker(None)
    shard.become(large, 20)
    large.heartbeat(8)
    await shard.send()
    claim, _ = small.take()
    shard.woken("queued")
    assert small.pass_on(claim, Failed(400, "context_length_exceeded", "Too long."))
    assert shard.woken("queued") == {large.id}


async def test_long_jobs_spread_over_the_few_workers_that_they_fit(shard):
    shard.crowd(50, context=512)
    large = [shard.worker() for _ in range(3)]
    ids = [await shard.send() for _ in range(6)]
    large[0].prepare_all()
    assert sorted(shard.field(each, "worker") for each in ids) == sorted(2 * [x.id for x in large])


async def test_one_worker_looks_out_for_a_job_whose_own_is_late(shard):
    late, others = shard.worker(16), [shard.worker(8) for _ in range(3)]
    await shard.send()
    late.prepare_all()
    (lookout,) = shard.woken("prepared") - {late.id}
    for worker in others:
        shard.set_clock(0)
        assert (worker.claim(ROOMY), worker.jobs_wait) == ([], worker.id == lookout)
    idle = shard.worker(64)
    shard.set_clock(5000)
    others[0].claim(FULL)
    assert idle.id in shard.woken("prepared")
    assert len(idle.claim(ROOMY)) == 1


@pytest.mark.parametrize("cause", ["no room", "death"])
async def test_job_that_its_worker_cannot_run_wakes_the_neighbour_on_its_folder(shard, cause):
    shard.crowd(20)
    first, neighbour = shard.worker(None), shard.worker(None)
    for each, slots in ((first, 9), (neighbour, 8)):
        each.tiers = TierOffer(folder="shared")
        each.heartbeat(slots)
    await shard.send(job(range(5000, 7000)))
    first.claim_all()
    if cause == "no room":
        await shard.send(job(range(5000, 7000)))
        first.prepare_all()
    shard.woken("prepared")
    if cause == "no room":
        first.claim(FULL)
    else:
        first.heartbeat(0, alive=False)
    assert neighbour.id in shard.woken("prepared")


@pytest.mark.parametrize("alive", [True, False], ids=["drains", "has gone"])
async def test_job_does_not_wait_for_a_worker_that_takes_no_more(shard, alive):
    chosen, other = shard.worker(16), shard.worker(8)
    shard.set_clock(0)
    await shard.send()
    chosen.prepare_all()
    assert other.claim(ROOMY) == []
    chosen.draining = True
    chosen.heartbeat(0, alive=alive)
    if alive:
        assert chosen.claim(ROOMY) == []
    shard.set_clock(0)
    assert len(other.claim(ROOMY)) == 1


async def test_worker_of_release_63162d4_is_woken_and_gets_its_share(shard):
    new = shard.worker()
    shard.stranger(new.pool, 24)
    ids = [await shard.send() for _ in range(8)]
    assert shard.woken("queued") == {new.id, "all"}
    new.prepare_all()
    assert "all" in shard.woken("prepared")
    assert [shard.field(each, "worker") for each in ids].count("old") == 6

    shard.redis.zrem(shard.keys.workers, "old")
    job_id = await shard.send()
    new.prepare_all()
    assert (shard.woken("prepared"), shard.field(job_id, "worker")) == ({new.id}, new.id)


async def test_worker_of_release_63162d4_is_given_no_job_that_it_cannot_run(shard):
    adapter = Adapter("a", "weights")
    new = shard.worker(adapters=lambda: AdapterOffer([adapter]))
    shard.stranger(new.pool, 24)
    await shard.send(job(adapter=adapter))
    assert len(new.claim_all()) == 1


async def test_job_that_release_63162d4_has_run_leaves_nothing_to_hide_another(shard):
    new, first = shard.worker(), await shard.send()
    shard.stranger(new.pool, 24)
    new.prepare_all()
    shard.redis.zrem(f"{shard.keys.ready(new.pool)}:1", first)
    shard.set_clock(0)
    assert new.claim(ROOMY) == []
    assert shard.redis.keys(f"{shard.keys.prefix}*kept:*") == []


async def test_kept_job_that_an_earlier_release_has_claimed_is_not_claimed_again(shard):
    worker, job_id = shard.worker(), await shard.send()
    await shard.send()
    worker.prepare_all()
    shard.redis.zrem(f"{shard.keys.ready(worker.pool)}:1", job_id)
    assert [claim.job_id == job_id for claim in worker.claim(ROOMY)] == [False]


async def test_lane_that_an_earlier_release_has_emptied_goes_with_the_next_claim(shard):
    worker = shard.worker()
    await shard.send()
    worker.claim_all(FULL)
    shard.redis.delete(f"{shard.keys.ready(worker.pool)}:1")
    assert worker.claim(ROOMY) == []
    assert shard.redis.keys(f"{shard.keys.prefix}lane*") == []


async def test_roster_goes_with_the_last_worker(shard):
    shard.crowd(20)
    shard.elsewhere(shard.worker(None))
    shard.set_clock(10**6)
    shard.sweep()
    assert shard.redis.keys(f"{shard.keys.prefix}roster:*") == []


async def test_summary_has_the_load_and_the_needs_that_no_resident_meets(shard):
    await shard.send()
    alone = shard.summary()
    assert (alone.jobs, alone.waiting, alone.workers, alone.needs[0].met) == (1, 1, 0, False)

    shard.crowd(3)
    shard.worker(0)
    shard.elsewhere(shard.worker(None, has_vision=True))
    await shard.send(with_images(), image_data=IMAGE_DATA)
    summary = shard.summary()
    assert (summary.online, summary.workers, summary.slots) == (2, 3, 24)
    sizes = sorted((x.workers, x.context, x.largest_workers) for x in summary.offers)
    assert sizes == [(1, 4096, 1), (3, 4098, 1)]
    assert sorted((x.images, x.met) for x in summary.needs) == [(False, True), (True, False)]
    for need in summary.needs:
        assert any(offer.meets(need) for offer in summary.offers) == need.met


async def test_job_waits_for_an_adapter_that_another_shard_has_until_that_offer_ends(shard):
    adapter, here = Adapter("a", "weights"), shard.worker()
    shard.elsewhere(there := shard.worker(None, adapters=lambda: AdapterOffer([adapter])))
    await shard.send(job(adapter=adapter))
    assert here.take() is None
    assert there.id not in shard.woken("queued")
    shard.elsewhere(there, 0)
    assert here.take()


async def test_workers_of_two_shards_that_drain_together_do_not_count_on_each_other(shard):
    await shard.send()
    (here := shard.worker()).claim_all()
    shard.worker(fingerprint="new")
    shard.elsewhere(there := shard.worker(None))
    here.draining = there.draining = True
    assert not here.is_needed()
    there.is_needed()
    assert here.is_needed()
