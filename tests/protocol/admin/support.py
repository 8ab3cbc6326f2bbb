import asyncio

from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.jobs import encode_job
from tailrace.protocol.queue.cell import Keys
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tests.protocol.support import CARD, report


def admins_of(producer):
    return [AdminClient(each.client, each.shard) for each in producer.shards]


def beat(worker, **fields):
    worker.announce()
    worker.heartbeat(8, report(**fields))
    return worker


def bury_as_released(client, cell, dead, queue="m", **fields):
    letter = {"id": dead.id, "format": 1, "job": encode_job(dead), "queue": queue}
    client.xadd(Keys(cell).dead_letters, letter | fields)


def leave(url, cell, waiting, card=CARD, image_data=None):
    """Queue a job whose client and gateway then go away."""

    async def submit():
        terms = {"image_data": image_data or {}, "detached": DetachOptions(view=b"", retention=60)}
        async with Producer(url, cell) as producer, producer.submit(waiting, card, **terms):
            pass

    asyncio.run(submit())
