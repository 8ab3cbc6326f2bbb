"""Reads a snapshot, at a cost that follows the number of processes and models, not of jobs."""

from __future__ import annotations

from collections import defaultdict

import msgspec
import redis

from tailrace.protocol.connection import why_read_only
from tailrace.protocol.fleet.batches import read_batches
from tailrace.protocol.fleet.letters import DeadLetters
from tailrace.protocol.fleet.link import AdminClient, text
from tailrace.protocol.fleet.members import Members, read_members
from tailrace.protocol.fleet.problems import find_problems
from tailrace.protocol.fleet.snapshot import Memory, Queue, Snapshot, Waiting
from tailrace.protocol.keys import escape
from tailrace.protocol.totals.reading import read_totals


async def read_snapshot(link: AdminClient, *, owner: str | None = None) -> Snapshot:
    """With an `owner`, it holds nothing that another API key has written."""
    members = await read_members(link)
    inbox, batches = await read_batches(link, owner)
    letter_count, letters = await DeadLetters(link).newest()
    queues = await _read_queues(link, members, with_unknown=owner is None)
    totals = await link.reply(read_totals(link.client, link.keys, [each.model for each in queues]))
    fleet = Snapshot(
        cell=link.keys.cell,
        time=members.time,
        problems=(),
        workers=members.workers,
        gateways=members.gateways,
        queues=queues,
        memory=await _read_memory(link),
        inbox=inbox,
        batches=batches,
        dead_letter_count=letter_count,
        dead_letters=tuple(letter.summary for letter in letters),
        totals={model: dict(each.fields) for model, each in totals.items()},
    )
    problems = find_problems(fleet, await link.reply(why_read_only(link.client)))
    return msgspec.structs.replace(fleet, problems=tuple(problems))


async def _read_queues(
    link: AdminClient, members: Members, *, with_unknown: bool
) -> tuple[Queue, ...]:
    names: dict[str, list[str]] = defaultdict(list, {model: [] for model in members.queued_bytes})
    for name in dict.fromkeys([*members.queues, *members.wanted]):
        model = members.queues.get(name, members.default_queue)
        if model or with_unknown:
            names[model or name].append(name)
    staff = {model: [w for w in members.workers if w.model == model] for model in sorted(names)}
    wanted = [
        {
            "key": escape(model),
            "names": names[model],
            "workers": [each.id for each in workers],
            "first": link.first_waiting.get(model, ""),
        }
        for model, workers in staff.items()
    ]
    rows = await link.run("queues", msgspec.json.encode(wanted))
    link.first_waiting = {model: text(row.pop()) for model, row in zip(staff, rows, strict=True)}

    def since(micros: int | None) -> float | None:
        return None if micros is None else round(max(0, members.time - micros / 1e6), 3)

    return tuple(
        Queue(
            model=model,
            aliases=tuple(sorted(n for n, queue in members.queues.items() if queue == model != n)),
            workers=sum(each.state != "draining" for each in staff[model]),
            waiting=Waiting(*waiting),
            running=running,
            oldest_wait=since(oldest),
            oldest_online_wait=since(online),
            backlog=backlog,
            bytes=members.queued_bytes.get(model, 0),
        )
        for model, (waiting, running, oldest, online, backlog) in zip(staff, rows, strict=True)
    )


async def _read_memory(link: AdminClient) -> Memory | None:
    try:
        info = await link.reply(link.client.info("memory"))
    except redis.ResponseError:  # An ACL, or a managed Redis, may forbid the command.
        return None
    used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
    return Memory(used=used, limit=info.get("maxmemory") or None)
