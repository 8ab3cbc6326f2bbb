"""Which worker gets a job whose prefix a tier has."""

import pytest

from tailrace.protocol.events import Done
from tailrace.protocol.queue.consumer import FreeCapacity, TierOffer
from tailrace.protocol.queue.producer import DetachOptions
from tests.protocol.support import CARD, job

KEPT = DetachOptions(view=b"", retention=60)
FULL = [FreeCapacity(0, 0)] * 3
FIRST_TURN, NEXT_TURN = range(3000), range(4000)


class Fleet:
    def __init__(self, producer, hands, redis):
        self.producer, self.hands, self.redis = producer, hands, redis
        self.prefix = producer.keys.prefix

    def start(self, slots=8, context=4096, **tiers):
        worker = self.hands(lease=600, max_model_len=context)
        worker.tiers = TierOffer(**tiers)
        worker.heartbeat(slots)
        return worker

    async def send(self, ids, **fields):
        async with self.producer.submit(sent := job(ids, **fields), CARD, detached=KEPT):
            return sent.id

    async def run(self, worker, ids=FIRST_TURN):
        await self.send(ids)
        (claim,) = worker.claim_all()
        return claim

    async def answer(self, worker, ids=FIRST_TURN):
        worker.say(await self.run(worker, ids), Done(1, 0, 0))

    async def route(self, preparer, ids=NEXT_TURN, **fields):
        """The id of the worker that is chosen."""
        job_id = await self.send(ids, **fields)
        preparer.prepare_all()
        return self.redis.hget(self.producer.keys.job(job_id), "worker").decode()

    def pass_ten_minutes(self):
        self.redis.delete(*self.redis.keys(f"{self.prefix}prefix:*"))

    def pass_seconds(self, seconds):
        self.redis.hincrby(f"{self.prefix}clock", "now", 1000 * seconds)

    def kill(self, worker, survivor):
        worker.heartbeat(0, alive=False)
        survivor.heartbeat(8)


@pytest.fixture
def fleet(producer, hands, redis_server):
    return Fleet(producer, hands, redis_server.client)


@pytest.mark.parametrize(
    ("size", "stored_since", "is_kept"), [(0, 0, False), (2**40, 2**40 - 1, True), (99, 99, False)]
)
async def test_host_tier_keeps_a_prefix_until_it_has_turned_over(
    fleet, size, stored_since, is_kept
):
    await fleet.answer(holder := fleet.start(host_size=size, host_stored=2**50))
    larger = fleet.start(16)
    fleet.pass_ten_minutes()
    holder.tiers = TierOffer(size, 2**50 + stored_since)
    holder.heartbeat(8)
    assert await fleet.route(larger) == (holder if is_kept else larger).id


@pytest.mark.parametrize("is_late", [False, True])
async def test_restarted_worker_gets_what_its_folder_has_for_the_same_key(fleet, is_late):
    await fleet.answer(first := fleet.start(folder="a"))
    restarted, larger, _ = fleet.start(folder="a"), fleet.start(32, folder="b"), fleet.start(16)
    fleet.kill(first, restarted)
    if is_late:
        fleet.pass_ten_minutes()
    assert await fleet.route(larger, cache_salt="another key") == larger.id
    assert await fleet.route(larger) == restarted.id


async def test_holder_gets_jobs_while_it_has_room_and_then_its_neighbour_does(fleet):
    await fleet.answer(holder := fleet.start(2, folder="a"))
    neighbour, stranger = fleet.start(folder="a"), fleet.start(64)
    chosen = [await fleet.route(stranger) for _ in range(3)]
    assert chosen == [holder.id, holder.id, neighbour.id]


async def test_folder_with_only_the_start_of_a_prefix_does_not_stand_in_for_its_holder(fleet):
    await fleet.answer(reader := fleet.start(folder="a"), range(512))
    reader.heartbeat(0)
    await fleet.run(holder := fleet.start(1))
    reader.heartbeat(8)
    assert await fleet.route(reader) == holder.id


async def test_only_a_neighbour_takes_at_once_what_the_holder_has_no_cache_for(fleet):
    await fleet.answer(holder := fleet.start(folder="a"))
    neighbour, stranger = fleet.start(folder="a"), fleet.start(folder="b")
    assert await fleet.route(holder) == holder.id
    assert not neighbour.claim_all()
    assert not holder.claim_all(FULL)
    assert not stranger.claim_all()
    assert neighbour.claim_all()


@pytest.mark.parametrize("dies", [False, True])
async def test_takeover_goes_to_a_worker_on_the_same_folder(fleet, dies):
    claim = await fleet.run(first := fleet.start(folder="a"))
    neighbour, *strangers = fleet.start(folder="a"), fleet.start(folder="b"), fleet.start()
    if dies:
        fleet.kill(first, neighbour)
    else:
        first.release([claim])
    assert not any(stranger.claim_all() for stranger in strangers)
    assert [each.job_id for each in neighbour.claim_all()] == [claim.job_id]


@pytest.mark.parametrize(
    "neighbour_is", ["absent", "draining", "full", "small", "too slow", "late"]
)
async def test_takeover_does_not_wait_for_a_neighbour_that_will_not_come(fleet, neighbour_is):
    neighbour = fleet.start(1, 2048 if neighbour_is == "small" else 4096, folder="a")
    if neighbour_is == "full":
        await fleet.run(neighbour, [7])
    await fleet.run(first := fleet.start(folder="a"))
    if neighbour_is == "too slow":
        neighbour.tiers = TierOffer()
    neighbour.heartbeat(int(neighbour_is != "draining"), alive=neighbour_is != "absent")
    fleet.kill(first, stranger := fleet.start())
    if neighbour_is == "late":
        fleet.pass_seconds(2)
    assert stranger.claim_all()


async def test_shared_system_prompt_does_not_keep_jobs_from_workers_off_the_folder(fleet):
    await fleet.answer(reader := fleet.start(100, folder="a"), range(512))
    stranger = fleet.start(100)
    chosen = [await fleet.route(reader, [*range(512), number]) for number in range(40)]
    assert min(chosen.count(reader.id), chosen.count(stranger.id)) >= 16


async def test_index_keeps_two_generations_and_expires(fleet):
    def fill():
        others = {f"{number:016x}": f"{'0' * 16} {2**40} {'0' * 16}" for number in range(32768)}
        fleet.redis.hset(f"{fleet.prefix}tiered:1:{worker.pool}:newer", mapping=others)

    worker, prompts = fleet.start(folder="a"), [range(n, n + 3000) for n in range(2)]
    for prompt in prompts:
        fill()
        await fleet.answer(worker, prompt)
    await fleet.answer(worker, range(9, 3000))
    keys = fleet.redis.keys(f"{fleet.prefix}tiered:*")
    assert [fleet.redis.ttl(key) > 0 for key in keys] == [True, True]
    assert sum(fleet.redis.memory_usage(key, samples=0) for key in keys) < 5 * 2**20

    larger = fleet.start(16)
    fleet.pass_ten_minutes()
    assert [await fleet.route(worker, prompt) for prompt in prompts] == [larger.id, worker.id]
