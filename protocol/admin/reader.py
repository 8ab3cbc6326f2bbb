"""Reads a snapshot in a few calls, however long the queues are, and even from a full Redis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
import redis

from tailrace.protocol.admin.client import AdminClient, ask_each, text
from tailrace.protocol.admin.counters import Fields, add_totals, read_totals
from tailrace.protocol.admin.dead_letters import NEWEST, DeadLetters
from tailrace.protocol.admin.problems import find_problems
from tailrace.protocol.admin.snapshot import (
    Batch,
    DeadLetter,
    FleetTier,
    Gateway,
    Memory,
    Queue,
    ShardState,
    Snapshot,
    Waiting,
    Worker,
)
from tailrace.protocol.metrics.totals import TIERS
from tailrace.protocol.queue.cell import escape
from tailrace.protocol.queue.connection import why_read_only
from tailrace.protocol.queue.storage import KeyStorage, read_storage
from tailrace.protocol.reports import (
    RUN_FORMAT,
    GatewayReport,
    RunReport,
    WorkerReport,
    read_cards,
    read_report,
    system_fingerprint,
)

ENDS = ("completed", "failed", "expired", "cancelled")

_MOST = 50  # Of each source.
_LONGEST_SILENCE = 30.0  # Seconds. A run reports once a second.
_SILENT = "It has stopped reporting: it was killed, suspended or cut off from Redis"
_STATUSES = {
    "validate": "validating",
    "feed": "in_progress",
    "run": "in_progress",
    "finalise": "finalizing",
}

_Report = TypeVar("_Report")


@dataclass(frozen=True, kw_only=True)
class Roll:
    """Who is in one shard."""

    time: float  # On its master's clock.
    workers: dict[str, WorkerReport]
    gateways: dict[str, GatewayReport]
    cards: list[bytes]
    queued_bytes: dict[str, int]
    wanted: list[bytes]


@dataclass(frozen=True, kw_only=True)
class Members:
    """A cell's live processes, and the models that they know."""

    time: float
    rolls: dict[AdminClient, Roll]  # Of the shards that answered.
    workers: tuple[Worker, ...]
    gateways: tuple[Gateway, ...]
    queues: dict[str, str]  # For each name that requests may use.
    expected: frozenset[str]  # The names that gateways queue for, served or not.
    default_queue: str | None  # For any other name.
    queued: frozenset[str]  # The queues that have jobs.
    wanted: tuple[str, ...]  # Names that waiting batch lines use, right or wrong.


@dataclass(frozen=True, kw_only=True)
class _ShardReading:
    """One shard's part of a snapshot."""

    queues: list[Queue]
    totals: dict[str, Fields]
    memory: Memory | None
    storage: list[KeyStorage]
    inbox: int
    batches: tuple[Batch, ...]
    letter_count: int
    letters: list[DeadLetter]
    why_read_only: str | None


async def read_snapshot(admins: Sequence[AdminClient], *, owner: str | None = None) -> Snapshot:
    """With an `owner`, it holds nothing that another API key has written."""
    members = await read_members(admins)
    found = await ask_each(list(members.rolls), lambda admin: _read_part(admin, members, owner))
    parts = list(found.values())
    letters = sorted((x for part in parts for x in part.letters), key=lambda each: -each.time)
    fleet = Snapshot(
        cell=admins[0].keys.cell,
        time=members.time,
        problems=(),
        workers=members.workers,
        tiers=tuple(_tiers(members.workers)),
        gateways=members.gateways,
        queues=tuple(map(_add_queues, zip(*(part.queues for part in parts), strict=True))),
        memory=_add_memory({x.shard.master: part.memory for x, part in found.items()}.values()),
        shards=tuple(_shard_state(admin, members, found.get(admin)) for admin in admins),
        storage=_add_storage(held for part in parts for held in part.storage),
        inbox=parts[0].inbox,
        batches=parts[0].batches,
        dead_letter_count=sum(part.letter_count for part in parts),
        dead_letters=tuple(letters[:NEWEST]),
        totals=add_totals(part.totals for part in parts) if len(parts) == len(admins) else {},
    )
    refusals = {x.shard.name: part.why_read_only for x, part in found.items() if part.why_read_only}
    return msgspec.structs.replace(fleet, problems=tuple(find_problems(fleet, refusals)))


async def read_members(admins: Sequence[AdminClient]) -> Members:
    rolls = await ask_each(admins, _read_roll)
    first = next(iter(rolls.values()))  # Every gateway is in every shard.
    listings = [(x.shard.name, *pair) for x, roll in rolls.items() for pair in roll.workers.items()]
    listings.sort(key=lambda listing: not listing[2].visiting)  # So a worker's own shard wins.
    workers = {id: _worker(id, shard, report) for shard, id, report in listings}.values()
    running = {id: each for id, each in first.gateways.items() if not each.has_stopped}
    gateways = [
        Gateway(id=id, host=each.host, port=each.port, version=each.version, uptime=each.uptime)
        for id, each in running.items()
    ]
    expected = frozenset(name for each in running.values() for name in each.expected_models)
    queues = {name: name for name in expected}
    queues |= {worker.model: worker.model for worker in workers}
    queues |= {name: card.queue for name, card in read_cards(first.cards).items()}
    defaults = (queues.get(each.default_model) for each in running.values() if each.default_model)
    return Members(
        time=first.time,
        rolls=rolls,
        workers=tuple(sorted(workers, key=lambda each: (each.model, each.host, each.id))),
        gateways=tuple(sorted(gateways, key=lambda each: (each.host or "", each.id))),
        queues=queues,
        expected=expected,
        default_queue=next(defaults, None),
        queued=frozenset(model for roll in rolls.values() for model in roll.queued_bytes),
        wanted=tuple(text(name) for name in first.wanted if name),
    )


async def _read_roll(admin: AdminClient) -> Roll:
    micros, workers, gateways, cards, sizes, wanted = await admin.run("members")
    pairs = zip(sizes[::2], sizes[1::2], strict=True)
    return Roll(
        time=micros / 1e6,
        workers=_reports(workers, WorkerReport),
        gateways=_reports(gateways, GatewayReport),
        cards=cards,
        queued_bytes={unquote(key): int(size) for key, size in pairs if int(size)},
        wanted=wanted,
    )


async def _read_part(admin: AdminClient, members: Members, owner: str | None) -> _ShardReading:
    inbox, batches = await read_batches(admin, owner) if admin.shard.is_home else (0, ())
    letter_count, letters = await DeadLetters(admin).newest()
    queues = await _read_queues(admin, members, with_unknown=owner is None)
    return _ShardReading(
        queues=queues,
        memory=await _read_memory(admin),
        storage=await admin.reply(read_storage(admin.client, admin.keys)),
        inbox=inbox,
        batches=batches,
        letter_count=letter_count,
        letters=[letter.summary for letter in letters],
        totals=await read_totals(admin, [queue.model for queue in queues]),
        why_read_only=await admin.reply(why_read_only(admin.client)),
    )


def _shard_state(admin: AdminClient, members: Members, part: _ShardReading | None) -> ShardState:
    name, master = admin.shard.name, admin.shard.master or None
    if part is None:
        return ShardState(name=name, master=master, is_away=True)
    workers = sum(each.shard == name for each in members.workers)
    return ShardState(
        name=name,
        master=master,
        workers=workers,
        visitors=len(members.rolls[admin].workers) - workers,
        waiting=sum(queue.waiting.total for queue in part.queues),
        running=sum(queue.running for queue in part.queues),
        memory=part.memory,
    )


def _add_queues(parts: Sequence[Queue]) -> Queue:
    """One model's queue, from its part in each shard."""
    fields: dict[str, Any] = {}
    for name in ("too_long", "other_weights", "running", "backlog", "bytes"):
        fields[name] = sum(getattr(part, name) for part in parts)
    for name in ("oldest_wait", "oldest_online_wait"):
        fields[name] = max({getattr(part, name) for part in parts} - {None}, default=None)
    classes = zip(*(msgspec.structs.astuple(part.waiting) for part in parts), strict=True)
    return msgspec.structs.replace(parts[0], waiting=Waiting(*map(sum, classes)), **fields)


def _add_memory(masters: Iterable[Memory | None]) -> Memory | None:
    if not (known := [each for each in masters if each]):
        return None
    limits = [each.limit or 0 for each in known]
    return Memory(used=sum(x.used for x in known), limit=sum(limits) if all(limits) else None)


def _add_storage(parts: Iterable[KeyStorage]) -> tuple[KeyStorage, ...]:
    sums: dict[str, KeyStorage] = {}
    for held in parts:
        rest = sums.get(held.key) or KeyStorage(held.key, 0, None, False)
        sums[held.key] = KeyStorage(
            held.key,
            rest.bytes + held.bytes,
            rest.limit or held.limit,
            rest.is_full or held.is_full,
        )
    return tuple(sorted(sums.values(), key=lambda each: -each.bytes))


def _reports(rows: list[list[bytes]], kind: type[_Report]) -> dict[str, _Report]:
    reports = {member.decode(): read_report(stored, kind) for member, stored in rows}
    return {member: report for member, report in reports.items() if report}


def _worker(worker_id: str, shard: str, report: WorkerReport) -> Worker:
    derived = {
        "id": worker_id,
        "shard": shard,
        "state": "draining" if report.draining else "busy" if report.jobs else "idle",
        "system_fingerprint": report.fingerprint and system_fingerprint(report.fingerprint),
        "kv_pages": report.pages,
        "kv_pages_used": report.pages - report.free_pages,
    }
    return msgspec.convert(msgspec.structs.asdict(report) | derived, Worker)


def _tiers(workers: Sequence[Worker]) -> Iterator[FleetTier]:
    for name in TIERS:
        reports = {each.id: each.tiers[name] for each in workers if name in each.tiers}
        stores: dict[str, tuple[int, int]] = {}
        for worker, report in reports.items():
            size, used = stores.get(store := report.folder or worker, (0, 0))
            stores[store] = max(size, report.size), max(used, report.used)
        if stores:
            size, used = map(sum, zip(*stores.values(), strict=True))
            yield FleetTier(name=name, workers=len(reports), size=size, used=used)


def batch_status(fields: Mapping[str, str]) -> str:
    """Of a file's batch, in the words of the Batch API."""
    if fields["stage"] == "done":
        return "failed" if "failure" in fields else fields.get("halt", "completed")
    if fields.get("halt") == "cancelled":
        return "cancelling"
    return _STATUSES.get(fields["stage"], "in_progress")


async def read_batches(admin: AdminClient, owner: str | None) -> tuple[int, tuple[Batch, ...]]:
    """The inbox's length, and the batches, as `gateway/batches/` and the runs have stored them."""
    owners = [] if owner is None else [owner]
    inbox, micros, runs, named, filed = await admin.run("batches", _MOST, *owners)
    by_name = {row[0]: _of_inbox(*row) for row in named}
    for name, millis, stored in runs:
        if (report := read_report(stored, RunReport)) and report.format <= RUN_FORMAT:
            by_name[name] = _of_run(name, report, float(millis) / 1000, micros / 1e6)
    batches = [*by_name.values(), *(_of_file(*row) for row in filed)]
    return inbox, tuple(sorted(batches, key=lambda each: (each.status in ENDS, -each.created)))


def _of_run(name: bytes, report: RunReport, reported: float, now: float) -> Batch:
    is_lost = report.status == "in_progress" and now - reported > _LONGEST_SILENCE
    return Batch(
        id=text(name),
        source="inbox",
        status="failed" if is_lost else report.status,
        reason=_SILENT if is_lost else report.reason,
        model=None,
        created=reported - report.age,
        **msgspec.structs.asdict(report.progress),
    )


def _of_inbox(
    name: bytes, batch_id: bytes, added: bytes, left: bytes, failed: bytes | None
) -> Batch:
    return Batch(
        id=text(name),
        source="inbox",
        status="in_progress",
        model=None,
        total=int(added),
        may_grow=True,
        done=int(added) - int(left),
        failed=None if failed is None else int(failed),
        created=int(batch_id.split(b"-")[1]) / 1000,  # It is named after its first entry.
    )


def _of_file(batch_id: bytes, stored: list[bytes]) -> Batch:
    fields = dict(zip(map(text, stored[::2]), map(text, stored[1::2]), strict=True))
    failed = int(fields.get("errors_lines", 0))
    return Batch(
        id=text(batch_id),
        source="file",
        status=batch_status(fields),
        reason=msgspec.json.decode(fields["failure"])["message"] if "failure" in fields else None,
        model=fields.get("model") or None,
        total=int(fields.get("total", 0)),
        may_grow=fields["stage"] == "validate",
        done=int(fields.get("output_lines", 0)) + failed,
        failed=failed,
        created=float(fields["created_at"]),
    )


async def _read_queues(admin: AdminClient, members: Members, *, with_unknown: bool) -> list[Queue]:
    roll = members.rolls[admin]
    names: dict[str, list[str]] = defaultdict(list, {model: [] for model in members.queued})
    for name in dict.fromkeys([*members.queues, *members.wanted]):
        model = members.queues.get(name, members.default_queue)
        if model or with_unknown:
            names[model or name].append(name)
    workers_of = {
        model: [w for w in members.workers if w.model == model] for model in sorted(names)
    }
    wanted = [
        {
            "key": escape(model),
            "names": names[model],
            "workers": [each.id for each in workers if each.id in roll.workers],
            "first": admin.first_waiting.get(model, ""),
        }
        for model, workers in workers_of.items()
    ]
    rows = await admin.run("queues", msgspec.json.encode(wanted))
    admin.first_waiting = {
        model: text(row.pop()) for model, row in zip(workers_of, rows, strict=True)
    }

    def since(micros: int | None) -> float | None:
        return None if micros is None else round(max(0, roll.time - micros / 1e6), 3)

    def queue_of(model: str, row: list[Any]) -> Queue:
        waiting, running, oldest, online, backlog, needs = row
        too_long, other_weights = _count_stranded(needs, workers_of[model])
        return Queue(
            model=model,
            aliases=tuple(sorted(n for n, queue in members.queues.items() if queue == model != n)),
            workers=sum(each.state != "draining" for each in workers_of[model]),
            waiting=Waiting(*waiting),
            too_long=too_long,
            other_weights=other_weights,
            running=running,
            oldest_wait=since(oldest),
            oldest_online_wait=since(online),
            backlog=backlog,
            bytes=roll.queued_bytes.get(model, 0),
        )

    return list(map(queue_of, workers_of, rows))


def _count_stranded(needs: list[list[Any]], workers: Sequence[Worker]) -> tuple[int, int]:
    """The prepared jobs that are too long for a model's workers, and those of other weights."""
    if not workers or not all(each.pool for each in workers):  # An older release does not say.
        return 0, 0
    too_long = other_weights = 0
    for pool, context, jobs in needs:
        contexts = [each.max_model_len or 0 for each in workers if each.pool == text(pool)]
        if not contexts:
            other_weights += jobs
        elif max(contexts) < context:
            too_long += jobs
    return too_long, other_weights


async def _read_memory(admin: AdminClient) -> Memory | None:
    try:
        info = await admin.reply(admin.client.info("memory"))
    except redis.ResponseError:  # An ACL, or a managed Redis, may forbid the command.
        return None
    used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
    return Memory(used=used, limit=info.get("maxmemory") or None)
