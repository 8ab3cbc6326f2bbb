"""Pins, by which all repeats of a request reach one shard, where their id can name only one job.

A pin is in the home shard, and lasts for as long as its job does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tailrace.protocol.queue.cell import milliseconds
from tailrace.protocol.queue.shard_client import Argument, ShardClient, poll

_GRACE = 300.0  # Seconds. A submission that was given up cannot arrive later than this.
_GONE = -2  # As PTTL has it.

Pin = tuple[bytes, int]  # A job's id, and its shard's number.


async def pin(home: ShardClient, job_id: str, wanted: ShardClient) -> int:
    """The number of the shard that the job is pinned to, which is the first that was wanted."""
    return int(await home.run("pin", job_id, wanted.shard.number, milliseconds(_GRACE)))


async def review_pins(home: ShardClient, shards: Sequence[ShardClient]) -> None:
    """Drop the pins whose jobs have gone. Those of a shard that is away come up again later."""
    verdicts: list[Argument] = []
    while True:
        deadline, due = await home.run("review_pins", *verdicts, turns=home.for_upkeep)
        if not due:
            return
        judged = await poll(shards, functools.partial(_judge, due, deadline))
        verdicts = [part for parts in judged for part in parts]


async def _judge(due: Sequence[Pin], deadline: int, shard: ShardClient) -> list[Argument]:
    ids = [job_id for job_id, number in due if number == shard.shard.number]
    pipeline = shard.client.pipeline(transaction=False)
    for job_id in ids:
        pipeline.pttl(shard.keys.job(job_id.decode()))
    lifetimes = await shard.call(pipeline.execute, shard.for_upkeep)
    verdicts: list[Argument] = []
    for job_id, left in zip(ids, lifetimes, strict=True):
        verdicts += job_id, deadline, 0 if left == _GONE else max(left, milliseconds(_GRACE))
    return verdicts
