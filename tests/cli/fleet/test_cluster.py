"""What an operator sees and does on a cluster, through the commands and a gateway's routes."""

import asyncio
import contextlib
import json
import threading
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from tailrace.cli.main import main
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.counters import align_expiry
from tailrace.protocol.admin.problems import find_problems
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Memory
from tailrace.protocol.events import Done, Finish, Text
from tailrace.protocol.queue.shards import Shards
from tests.gateway.conftest import start_gateway  # noqa: F401
from tests.protocol.admin.support import beat, bury_as_released, enqueue
from tests.protocol.support import ROOMY, Hands, job, report
from tests.support.processes import wait_until


@pytest.fixture
async def site(redis_cluster, cell):
    async def operate(*words):
        words = [*words, "--redis-url", redis_cluster.url, "--cell", cell]
        options = {"env": {"COLUMNS": "80"}, "catch_exceptions": False}
        return await asyncio.to_thread(CliRunner().invoke, main, words, **options)

    async def read(*words):
        return json.loads((await operate(*words, "--json")).stdout)

    def hands(number, **options):
        return Hands(redis_cluster.url, cell, shard=shards[number], lease=60, **options)

    @contextlib.contextmanager
    def away(number):
        """As when its slot is half moved. A key that it lacks is then asked for elsewhere."""
        slot = shards[number].slot
        source = redis_cluster.master_of(slot)
        target = next(each for each in redis_cluster.masters if each is not source)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        try:
            yield
        finally:
            source.cluster("SETSLOT", slot, "STABLE")

    shards = Shards(redis_cluster.url, cell).refresh()
    admins = [AdminClient(shard.connect_async(), shard) for shard in shards]
    names = [shard.name for shard in shards]
    yield SimpleNamespace(
        operate=operate, read=read, hands=hands, away=away, admins=admins, names=names
    )
    for admin in admins:
        await admin.client.aclose()


def answer_next(worker):
    (claim,) = wait_until(lambda: worker.prepare_all() or worker.claim(ROOMY))
    claim.replay()
    worker.say(claim, Text(0, "Hello"), Finish(0, "stop"), Done(3, 0, 1))


async def test_status_adds_up_the_shards_and_counts_a_visitor_once(site):
    worker = beat(site.hands(1))
    beat(site.hands(2, worker_id=worker.id), visiting=True)
    for number in (0, 2, 2):
        await enqueue(site.admins[number])
    fleet = await site.read("status")
    assert [(each["id"], each["shard"]) for each in fleet["workers"]] == [
        (worker.id, site.names[1])
    ]
    (queue,) = fleet["queues"]
    assert (queue["workers"], queue["waiting"]["unprepared"]) == (1, 3)
    shards = fleet["shards"]
    figures = [(each["workers"], each["visitors"], each["waiting"]) for each in shards]
    assert figures == [(0, 0, 1), (1, 0, 0), (0, 1, 2)]
    assert fleet["memory"]["used"] == sum(each["memory"]["used"] for each in shards)
    page = (await site.operate("status")).stdout
    assert all(each["master"] in page for each in shards)


@pytest.mark.parametrize("number", [0, 2])
async def test_status_names_a_shard_that_is_away_and_shows_the_rest(site, number):
    beat(site.hands(1))
    for admin in site.admins:
        await enqueue(admin)
    with site.away(number):
        fleet, page = await site.read("status"), (await site.operate("status")).stdout
    assert [each["name"] for each in fleet["shards"] if each["is_away"]] == [site.names[number]]
    assert fleet["problems"][0]["code"] == "shard_away"
    assert f"Shard {site.names[number]} on 127.0.0.1:" in fleet["problems"][0]["message"]
    assert (len(fleet["workers"]), fleet["queues"][0]["waiting"]["unprepared"]) == (1, 2)
    assert "away" in page


async def test_one_full_master_is_a_problem_though_the_others_have_room(site):
    fleet = await read_snapshot(site.admins)
    used = zip(fleet.shards, (1, 95, 1), strict=True)
    shards = tuple(replace(shard, memory=Memory(used=n, limit=100)) for shard, n in used)
    problem, _ = find_problems(replace(fleet, shards=shards))
    assert problem.message.startswith(f"Shard {site.names[1]} on ")
    assert "nearly full (95%)" in problem.message


async def test_counters_and_usage_are_sums_and_never_partial(site, start_gateway, redis_cluster):  # noqa: F811
    async def figures():
        families = text_string_to_metric_families(await (await http.get("/metrics")).text())
        samples = [sample for family in families for sample in family.samples]
        names = "requests_total", "key_requests_total", "request_duration_seconds_count", "shard_up"
        found = [[x.value for x in samples if x.name == f"tailrace_{name}"] for name in names]
        return [sum(values) if values else None for values in found]

    for number, admin in enumerate(site.admins):
        await enqueue(admin)
        answer_next(beat(site.hands(number)))
    http = (await start_gateway(redis_cluster.url)).http
    assert await figures() == [3, 3, 3, 3]
    usage = await site.read("usage")
    assert [row["requests"] for row in usage["usage"]] == [3]
    assert await (await http.get("/v1/usage")).json() == usage

    for number in (0, 1):
        with site.away(number):
            assert await figures() == [None, None, None, 2]
            fleet = await (await http.get("/v1/fleet")).json()
            assert (fleet["totals"], len(fleet["gateways"])) == ({}, 1)
            assert (await http.get("/v1/usage")).status == 503
            refused = await site.operate("usage")
            assert refused.exit_code == 1
            assert f"Shard {site.names[number]} on" in refused.stderr
    assert await figures() == [3, 3, 3, 3]


async def test_totals_last_as_long_in_a_shard_that_a_model_has_left(site):
    for admin, seconds in zip(site.admins, (50, 5000), strict=False):
        await admin.client.hset(admin.keys.totals("m"), "generated_tokens", 1)
        await admin.client.expire(admin.keys.totals("m"), seconds)
    await align_expiry(site.admins, "m")
    left = [await admin.client.ttl(admin.keys.totals("m")) for admin in site.admins]
    assert left == pytest.approx([5000, 5000, -2], rel=0.02)


async def test_drain_reaches_a_worker_while_the_home_shard_is_away(site):
    worker = beat(site.hands(2))
    threading.Thread(target=worker.listen, daemon=True).start()
    with site.away(0):
        draining = asyncio.create_task(site.operate("drain", worker.id))
        assert await asyncio.to_thread(worker.drain_asked.wait, 20)
        worker.heartbeat(0, report(draining=True))
        assert "is draining" in (await draining).stdout
    worker.give_up()


async def test_retire_ends_the_jobs_of_every_shard_or_of_none(site):
    async def waiting():
        return [each["waiting"] for each in (await site.read("status"))["shards"]]

    worker = beat(site.hands(2))
    for admin in site.admins:
        await enqueue(admin)
    assert "has a worker" in (await site.operate("retire", "m")).stderr
    worker.heartbeat(0, alive=False)
    with site.away(2):
        assert "does not answer" in (await site.operate("retire", "m")).stderr
    assert await waiting() == [1, 1, 1]
    assert "ended 3 waiting jobs" in (await site.operate("retire", "m")).stdout
    assert await waiting() == [0, 0, 0]


async def test_dead_letters_of_every_shard_are_listed_retried_and_deleted(site, redis_cluster):
    async def listed():
        return [each["id"] for each in (await site.read("dead", "list"))["dead_letters"]]

    dead = {number: job() for number in (2, 0, 1)}
    for number, each in dead.items():
        shard = site.admins[number].shard
        bury_as_released(redis_cluster.master_of(shard.slot).client, shard.name, each)
        await asyncio.sleep(0.002)
    assert await listed() == [each.id for each in dead.values()]
    assert (await site.read("status"))["dead_letter_count"] == 3

    retrying = asyncio.create_task(site.operate("dead", "retry", dead[2].id))
    await asyncio.to_thread(answer_next, beat(site.hands(2)))
    assert (await retrying).stdout == "Hello\n"
    with site.away(1):
        deleted = await site.operate("dead", "delete", "--all")
    assert (deleted.exit_code, "left out" in deleted.stderr) == (3, True)
    assert await listed() == [dead[1].id]
