"""`tailrace status`."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from tailrace.cli.fleet import wording
from tailrace.cli.fleet.screen import screen
from tailrace.cli.fleet.site import REDIS_ERRORS, Deployment
from tailrace.protocol.fleet.reader import read_snapshot
from tailrace.protocol.fleet.snapshot import Snapshot

_INTERVAL = 1.0
_WINDOW = 10  # Readings that rates are taken over.


async def show(site: Deployment, as_json: bool) -> int:
    fleet = await read_snapshot(site.link)
    if as_json:
        click.echo(wording.as_json(fleet, indent=2))
    else:
        Console().print(screen(fleet))
    return 0


async def watch(site: Deployment, as_json: bool) -> int:
    console = Console()
    if as_json:
        async for reading in _readings(site):
            is_error = isinstance(reading, str)
            click.echo(reading if is_error else wording.as_json(reading), err=is_error)
    elif console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            async for page in _pages(site):
                live.update(page, refresh=True)
    else:
        async for page in _pages(site):
            console.print(page, "")
    return 0


async def _readings(site: Deployment) -> AsyncIterator[Snapshot | str]:
    """Only the first failure is fatal: a later one is what the operator is watching for."""
    yield await read_snapshot(site.link)
    while True:
        await asyncio.sleep(_INTERVAL)
        try:
            yield await read_snapshot(site.link)
        except REDIS_ERRORS as error:
            yield wording.name(f"{site.explain(error)}. Still trying.")


async def _pages(site: Deployment) -> AsyncIterator[RenderableType]:
    recent: deque[Snapshot] = deque(maxlen=_WINDOW)
    async for reading in _readings(site):
        if isinstance(reading, str):
            recent.clear()
            yield Text(reading)
        else:
            yield screen(reading, recent[0] if recent else None)
            recent.append(reading)
