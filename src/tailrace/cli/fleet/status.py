"""`tailrace status`: a snapshot of the fleet as a page of text, laid out for 80 columns."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterator
from itertools import chain, groupby

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tailrace.cli.fleet import formatting
from tailrace.cli.fleet.deployment import REDIS_ERRORS, Deployment
from tailrace.cli.fleet.formatting import (
    NOTHING,
    ResponsiveTable,
    duration,
    one_line,
    share,
    size,
    titled,
)
from tailrace.protocol.admin.problems import counted
from tailrace.protocol.admin.reader import ENDS, read_snapshot
from tailrace.protocol.admin.snapshot import Batch, ShardState, Snapshot, Worker
from tailrace.protocol.metrics.totals import Totals

_INTERVAL = 1.0
_WINDOW = 10  # Readings that rates are taken over.
_MOST_BATCHES, _MOST_ENDED, _MOST_KEYS = 10, 3, 5


async def show(deployment: Deployment, as_json: bool) -> None:
    fleet = await read_snapshot(await deployment.admins())
    if as_json:
        click.echo(formatting.as_json(fleet, indent=2))
    else:
        Console().print(render(fleet))


async def watch(deployment: Deployment, as_json: bool) -> None:
    console = Console()
    if as_json:
        async for reading in _readings(deployment):
            is_error = isinstance(reading, str)
            click.echo(reading if is_error else formatting.as_json(reading), err=is_error)
    elif console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            async for page in _pages(deployment):
                live.update(page, refresh=True)
    else:
        async for page in _pages(deployment):
            console.print(page, "")


async def _readings(deployment: Deployment) -> AsyncIterator[Snapshot | str]:
    """Only the first failure is fatal: a later one is what the operator is watching for."""
    yield await read_snapshot(await deployment.admins())
    while True:
        await asyncio.sleep(_INTERVAL)
        try:
            yield await read_snapshot(await deployment.admins())
        except REDIS_ERRORS as error:
            yield one_line(f"{deployment.explain(error)}. Still trying.")


async def _pages(deployment: Deployment) -> AsyncIterator[RenderableType]:
    recent: deque[Snapshot] = deque(maxlen=_WINDOW)
    async for reading in _readings(deployment):
        if isinstance(reading, str):
            recent.clear()
            yield Text(reading)
        else:
            yield render(reading, recent[0] if recent else None)
            if reading.is_whole:
                recent.append(reading)


def render(fleet: Snapshot, earlier: Snapshot | None = None) -> Group:
    """With an earlier snapshot it shows the traffic since then, in place of all so far."""
    parts: list[RenderableType] = [_summary(fleet)]
    sections = [_problems(fleet), _queues(fleet), _traffic(fleet, earlier), _shards(fleet)]
    sections += [_workers(fleet), _tiers(fleet), _gateways(fleet), _batches(fleet), _storage(fleet)]
    for part in chain(*sections):
        parts += [Text(), part]
    return Group(*parts)


def _summary(fleet: Snapshot) -> Text:
    facts = [counted(len(fleet.workers), "worker"), counted(len(fleet.gateways), "gateway")]
    if memory := fleet.memory:
        limit = f" of {size(memory.limit)}" if memory.limit else ""
        facts.append(f"Redis uses {size(memory.used)}{limit}")
    line = f"Cell {fleet.cell}: {', '.join(facts)}."
    if not fleet.queues and any(each.code == "no_gateway" for each in fleet.problems):
        line += " If a fleet runs on this Redis, check --cell."
    if fleet.problems:
        return Text(line)
    if all(each.workers for each in fleet.queues) and fleet.workers:
        return Text(f"{line} All is well.")
    lack = "A model has no worker" if fleet.workers else "No worker is ready"
    return Text(f"{line} {lack}, but no request waits for one.")


def _problems(fleet: Snapshot) -> Iterator[RenderableType]:
    if fleet.problems:
        grid = Table.grid(padding=(0, 1))
        grid.add_column(style="bold red")
        grid.add_column(overflow="fold")
        for problem in fleet.problems:
            grid.add_row("!", Text(one_line(problem.message)))
        yield grid


def _queues(fleet: Snapshot) -> Iterator[RenderableType]:
    figures = ("Workers", "Running", "Waiting", "Oldest", "Batch")
    rows = [
        (
            each.model,
            f"{each.workers:,}",
            f"{each.running:,}",
            f"{each.waiting.total - each.waiting.batch:,}",
            duration(each.oldest_online_wait),
            f"{each.waiting.batch + each.backlog:,}",
        )
        for each in fleet.queues
    ]
    if rows:
        yield titled(
            "Queues", ResponsiveTable({"Model": "name"} | dict.fromkeys(figures, "figure"), rows)
        )


def _traffic(fleet: Snapshot, earlier: Snapshot | None) -> Iterator[RenderableType]:
    span = fleet.time - earlier.time if earlier else 0
    rows = []
    for model, fields in fleet.totals.items():
        if not fields:
            continue
        totals = Totals(fields)
        if earlier and span > 0:
            totals = totals.since(Totals(earlier.totals.get(model, fields)))
        tokens = totals.count("generated_tokens")
        rows.append(
            (
                model,
                f"{totals.requests:,}",
                f"{tokens / span if span > 0 else tokens:,.0f}",
                duration(totals.histogram("first_token").quantile(0.5)),
                share(totals.count("cached_tokens"), totals.count("prompt_tokens")),
            )
        )
    if rows:
        title = f"Traffic in the last {span:.0f} s" if span > 0 else "Traffic so far"
        figures = ("Requests", "Tokens/s" if span > 0 else "Tokens", "First token", "Cached")
        yield titled(
            title, ResponsiveTable({"Model": "name"} | dict.fromkeys(figures, "figure"), rows)
        )


def _shards(fleet: Snapshot) -> Iterator[RenderableType]:
    if len(fleet.shards) > 1:
        columns = {"Shard": "name", "Master": "name"}
        columns |= dict.fromkeys(("Workers", "Running", "Waiting", "Memory"), "figure")
        yield titled("Shards", ResponsiveTable(columns, map(_shard, fleet.shards)))


def _shard(shard: ShardState) -> tuple[str, ...]:
    names = shard.name, shard.master or NOTHING
    if shard.is_away:
        return *names, "away", NOTHING, NOTHING, NOTHING
    workers = f"{shard.workers:,}" + (f" +{shard.visitors:,}" if shard.visitors else "")
    held = NOTHING
    if memory := shard.memory:
        held = size(memory.used) + (f" {share(memory.used, memory.limit)}" if memory.limit else "")
    return *names, workers, f"{shard.running:,}", f"{shard.waiting:,}", held


def _workers(fleet: Snapshot) -> Iterator[RenderableType]:
    columns = {"Id": "word", "Host": "name", "Device": "name", "State": "word"}
    columns |= dict.fromkeys(("Jobs", "KV", "Up"), "figure") | {"Version": "name"}
    for (model, weights), workers in groupby(sorted(fleet.workers, key=_served), _served):
        title = f"Workers of {model}" + (f", with weights {weights}" if weights else "")
        yield titled(title, ResponsiveTable(columns, map(_worker, workers)))


def _served(worker: Worker) -> tuple[str, str]:
    return worker.model, worker.system_fingerprint or ""


def _worker(worker: Worker) -> tuple[str, ...]:
    device = worker.device, f"x{worker.ranks}" if worker.ranks > 1 else None, worker.kernels
    return (
        worker.id[: formatting.SHORT_ID],
        worker.host,
        " ".join(filter(None, device)) or NOTHING,
        worker.state,
        f"{worker.jobs:,}",
        share(worker.kv_pages_used, worker.kv_pages),
        duration(worker.uptime),
        worker.version or NOTHING,
    )


def _tiers(fleet: Snapshot) -> Iterator[RenderableType]:
    def total(counter: str, tier: str) -> str:
        if not fleet.is_whole:
            return NOTHING
        return f"{sum(Totals(each).count(counter, tier) for each in fleet.totals.values()):,}"

    rows = [
        (
            each.name,
            f"{each.workers:,}",
            size(each.used),
            size(each.size),
            *(total(f"tier_{name}", each.name) for name in ("hit_tokens", "evictions", "failures")),
        )
        for each in fleet.tiers
    ]
    if rows:
        figures = ("Workers", "Holds", "Size", "Tokens restored", "Evictions", "Failures")
        columns = {"Tier": "word"} | dict.fromkeys(figures, "figure")
        yield titled("Cache tiers so far", ResponsiveTable(columns, rows))


def _gateways(fleet: Snapshot) -> Iterator[RenderableType]:
    rows = [
        (
            each.id[: formatting.SHORT_ID],
            f"{each.host}:{each.port}" if each.host else NOTHING,
            duration(each.uptime),
            each.version or NOTHING,
        )
        for each in fleet.gateways
    ]
    if rows:
        columns = {"Id": "word", "Host": "name", "Up": "figure", "Version": "name"}
        yield titled("Gateways", ResponsiveTable(columns, rows))


def _batches(fleet: Snapshot) -> Iterator[RenderableType]:
    running = [each for each in fleet.batches if each.status not in ENDS]
    shown = fleet.batches[: min(len(running) + _MOST_ENDED, _MOST_BATCHES)]
    body: list[RenderableType] = []
    if shown:
        columns = {"Batch": "name", "Status": "word"}
        columns |= dict.fromkeys(("Done", "Lines", "Failed"), "figure")
        body.append(ResponsiveTable(columns, map(_batch, shown)))
        body += [Text(one_line(f"{each.id}: {each.reason}.")) for each in shown if each.reason]
    if len(running) > len(shown):
        body.append(Text(f"At least {len(running) - len(shown)} more are unfinished; see --json."))
    if fleet.inbox:
        body.append(Text(f"Not yet read from the inbox: {counted(fleet.inbox, 'line')}."))
    if body:
        yield titled("Batches", *body)


def _storage(fleet: Snapshot) -> Iterator[RenderableType]:
    rows = [
        (each.key, size(each.bytes), size(each.limit) if each.limit else NOTHING)
        for each in fleet.storage[:_MOST_KEYS]
        if each.bytes >= 2**20
    ]
    if rows:
        columns = {"Key": "name", "Holds": "figure", "Limit": "figure"}
        yield titled("Keys that hold the most of Redis", ResponsiveTable(columns, rows))


def _batch(batch: Batch) -> tuple[str, ...]:
    failed = NOTHING if batch.failed is None else f"{batch.failed:,}"
    total = f"{batch.total:,}{'+' * batch.may_grow}"
    return batch.id, batch.status, share(batch.done, batch.total), total, failed
