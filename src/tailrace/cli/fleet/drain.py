"""`tailrace drain`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from tailrace.cli.fleet.deployment import Deployment
from tailrace.cli.fleet.formatting import SHORT_ID, say
from tailrace.protocol.admin.client import AdminClient, ask_each
from tailrace.protocol.admin.reader import read_members
from tailrace.protocol.admin.snapshot import Worker
from tailrace.protocol.errors import SetupError

_POLL = 0.1
_TIMEOUT = 10.0  # Seconds. A worker acts on the request at its next heartbeat.
_GONE_AFTER = 1.0  # Seconds. A Redis that has stalled lacks every report until the next heartbeat.


async def drain(deployment: Deployment, wanted: str, wait: bool) -> None:
    members = await read_members(admins := await deployment.admins())
    workers = members.workers
    chosen = _choose(workers, wanted)
    await _request_drain(list(members.rolls), chosen)
    for worker in chosen:
        say(f"{_label(worker)} is draining: it takes no new job, and then exits.")
    staying = {each.model for each in workers if each not in chosen and each.state != "draining"}
    for model in sorted({each.model for each in chosen} - staying):
        say(f"No other worker serves {model}, so its requests will wait for one.")
    if deployment.is_serve:
        say("`tailrace serve` will start a new worker. To stop for good, interrupt `serve`.")
    else:
        say("A supervisor, such as Kubernetes, Docker or `tailrace serve`, may start another.")
    if wait:
        await _wait_until_gone(admins, chosen)


def _choose(workers: Sequence[Worker], wanted: str) -> list[Worker]:
    if on_host := [each for each in workers if each.host == wanted]:
        return on_host
    if with_weights := [each for each in workers if each.system_fingerprint == wanted]:
        if len(models := sorted({each.model for each in with_weights})) > 1:
            raise SetupError(f"Several models have those weights ({models}); give workers' ids")
        return with_weights
    found = [each for each in workers if wanted and each.id.startswith(wanted)]
    if not found:
        raise SetupError(
            f"No live worker has the id, host or weights {wanted!r}; see `tailrace status`"
        )
    if len(found) > 1:
        ids = ", ".join(each.id for each in found)
        raise SetupError(f"Several workers' ids start with {wanted!r} ({ids}); give more of one")
    return found


async def _request_drain(admins: Sequence[AdminClient], workers: Sequence[Worker]) -> None:
    """A message can get lost, so it is repeated until the worker's report shows that it came."""
    deadline, absent_since = time.monotonic() + _TIMEOUT, time.monotonic()
    while True:
        await ask_each(admins, partial(_publish, workers))
        await asyncio.sleep(_POLL)
        states = await _states(admins, workers)
        if not (workers := [each for each in workers if states.get(each.id) != "draining"]):
            return
        if present := [each for each in workers if each.id in states]:
            absent_since = time.monotonic()
        elif time.monotonic() > absent_since + _GONE_AFTER:  # An idle worker exits at once.
            return
        if present and time.monotonic() > deadline:
            raise SetupError(
                f"{_label(present[0])} has not answered in {_TIMEOUT:.0f} s; "
                f"see its log, or run `kill -TERM {present[0].pid}` there"
            )


async def _wait_until_gone(admins: Sequence[AdminClient], workers: Sequence[Worker]) -> None:
    for worker in workers:
        last_seen = time.monotonic()
        while time.monotonic() < last_seen + _GONE_AFTER:
            await asyncio.sleep(_POLL)
            if worker.id in await _states(admins, workers):
                last_seen = time.monotonic()
        say(f"{_label(worker)} has gone.")


async def _publish(workers: Sequence[Worker], admin: AdminClient) -> None:
    for worker in workers:
        await admin.reply(admin.client.publish(admin.keys.drain(worker.id), b""))


async def _states(admins: Sequence[AdminClient], workers: Sequence[Worker]) -> dict[str, str]:
    """By id. A worker has not gone just because its shard is away."""
    members = await read_members(admins)
    answered = {admin.shard.name for admin in members.rolls}
    unseen = {each.id: "unknown" for each in workers if each.shard not in answered}
    return unseen | {each.id: each.state for each in members.workers}


def _label(worker: Worker) -> str:
    return f"Worker {worker.id[:SHORT_ID]} on {worker.host}"
