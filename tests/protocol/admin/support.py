import asyncio

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.jobs import encode_job
from tailrace.protocol.queue.cell import Keys, escape
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tests.protocol.support import CARD, job, report


def admins_of(producer):
    return [AdminClient(each.client, each.shard) for each in producer.shards]


def beat(worker, **fields):
    worker.announce()
    worker.heartbeat(8, report(**fields))
    return worker


def bury_as_released(client, cell, dead, queue="m", **fields):
    letter = {"id": dead.id, "format": 1, "job": encode_job(dead), "queue": queue}
    client.xadd(Keys(cell).dead_letters, letter | fields)


async def enqueue(admin, model="m"):
    """Queue a job in this very shard, which a gateway might not choose, as a retry does."""
    stream, waiting = admin.keys.dead_letters, job()
    entry = await admin.client.xadd(stream, {"id": waiting.id})
    await admin.run(
        "retry", entry, waiting.id, escape(model), 1, encode_job(waiting), 60_000, 60_000
    )
    await admin.client.xdel(stream, entry)


def leave(url, cell, waiting, card=CARD, image_data=None):
    """Queue a job whose client and gateway then go away."""

    async def submit():
        terms = {"image_data": image_data or {}, "detached": DetachOptions(view=b"", retention=60)}
        async with Producer(url, cell) as producer, producer.submit(waiting, card, **terms):
            pass

    asyncio.run(submit())
