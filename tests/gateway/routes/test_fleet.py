import asyncio

import msgspec

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.reader import read_snapshot
from tailrace.protocol.admin.snapshot import Snapshot
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.connection import connect_async
from tests.gateway.batches.support import InboxProducer, line, numbered, reaching, start_batch
from tests.gateway.support import MODEL


async def fleet_of(gateway, key="none", once=lambda fleet: True):
    async with asyncio.timeout(20):
        while True:
            reply = await gateway.http.get("/v1/fleet", headers={"x-api-key": key})
            if once(fleet := msgspec.json.decode(await reply.read(), type=Snapshot)):
                return fleet
            await asyncio.sleep(0.02)


async def test_key_sees_its_own_batches_and_the_operator_sees_all(
    start_gateway, redis_server, cell
):
    gateway = await start_gateway(api_keys=("a", "b"), expect_models=(MODEL,))
    assert (await gateway.http.get("/v1/fleet")).status == 401
    sdk = gateway.sdk.with_options(api_key="a")
    batch = await start_batch(sdk, numbered(3, model="private-name"))
    await reaching(sdk, batch, lambda batch: batch.status == "in_progress")

    (own,) = (await fleet_of(gateway, "a")).batches
    assert (own.id, own.status, own.total, own.done) == (batch.id, "in_progress", 3, 0)
    async with connect_async(redis_server.url) as client, asyncio.timeout(20):
        while len((whole := await read_snapshot(AdminClient(client, Keys(cell)))).queues) < 2:
            await asyncio.sleep(0.02)
    assert whole.batches == (own,)
    assert {each.model: each.backlog for each in whole.queues} == {MODEL: 0, "private-name": 3}
    theirs = await fleet_of(gateway, "b")
    assert not theirs.batches
    assert "private-name" not in repr(theirs)


async def test_batches_show_their_progress(worker, gateway, redis_server, cell):
    await reaching(gateway.sdk, await start_batch(gateway.sdk, [line("a"), line("b", n=-1)]))
    worker.takes_jobs = False
    InboxProducer(redis_server.client, cell).send([*numbered(40), b"broken"], "nightly")
    fleet = await fleet_of(gateway, once=lambda fleet: fleet.queues[0].waiting.total)
    assert [(each.source, each.total, each.done, each.failed) for each in fleet.batches] == [
        ("inbox", 41, 1, 1),
        ("file", 2, 2, 1),
    ]
    assert (fleet.batches[0].id, fleet.batches[1].status) == ("nightly", "completed")
    (queue,) = fleet.queues
    assert queue.waiting.total + queue.backlog == 40
    assert queue.oldest_online_wait is None
    assert fleet.totals[MODEL]["requests:batch:completed"] == 1


async def test_a_failed_batch_says_why_to_its_own_key(start_gateway):
    gateway = await start_gateway(api_keys=("a", "b"))
    sdk = gateway.sdk.with_options(api_key="a")
    batch = await reaching(sdk, await start_batch(sdk, b"id,prompt\n1,Hi\n2,Ho\n"))
    (own,) = (await fleet_of(gateway, "a")).batches
    assert (own.status, own.reason) == ("failed", batch.errors.data[0].message)
    assert not (await fleet_of(gateway, "b")).batches


async def test_gateway_is_listed_until_it_stops(start_gateway):
    first = await start_gateway()
    (staying,) = (await fleet_of(first, once=lambda fleet: fleet.gateways)).gateways
    assert None not in (staying.host, staying.port, staying.version, staying.uptime)
    second = await start_gateway()
    await fleet_of(first, once=lambda fleet: len(fleet.gateways) == 2)
    await second.stop()
    assert [each.id for each in (await fleet_of(first)).gateways] == [staying.id]
