"""What workers and gateways say of themselves, and the models that they know."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from tailrace.protocol.catalog import read_cards
from tailrace.protocol.fleet.link import AdminClient
from tailrace.protocol.fleet.snapshot import Gateway, Worker

_Report = TypeVar("_Report")


class _WorkerReport(Struct, frozen=True):
    """Part of what `worker/heartbeat.py` writes. Older workers lack the fields with defaults."""

    model: str
    host: str
    pid: int
    draining: bool
    jobs: int
    sequences: int
    max_sequences: int
    pages: int
    free_pages: int
    ranks: int = 1
    device: str | None = None
    kernels: str | None = None
    version: str | None = None
    uptime: float | None = None
    hears_drain: bool = False


class GatewayReport(Struct, frozen=True, kw_only=True):
    """Older gateways write none."""

    host: str | None = None
    port: int | None = None
    version: str | None = None
    uptime: float | None = None
    expected_models: tuple[str, ...] = ()
    default_model: str | None = None
    has_stopped: bool = False  # Its lease runs on for a while.


@dataclass(frozen=True, kw_only=True)
class Members:
    time: float
    workers: tuple[Worker, ...]
    gateways: tuple[Gateway, ...]
    queues: dict[str, str]  # For each name that requests may use.
    default_queue: str | None  # For any other name.
    queued_bytes: dict[str, int]  # By queue.
    wanted: tuple[str, ...]  # Names that waiting batch lines use, right or wrong.


async def read_members(link: AdminClient) -> Members:
    micros, of_workers, of_gateways, cards, sizes, wanted = await link.run("members")
    workers = [_worker(*found) for found in _reports(of_workers, _WorkerReport)]
    fronts = {id: each for id, each in _reports(of_gateways, GatewayReport) if not each.has_stopped}
    gateways = [
        Gateway(id=id, host=each.host, port=each.port, version=each.version, uptime=each.uptime)
        for id, each in fronts.items()
    ]
    queues = {name: name for each in fronts.values() for name in each.expected_models}
    queues |= {worker.model: worker.model for worker in workers}
    queues |= {name: card.queue for name, card in read_cards(cards).items()}
    defaults = (queues.get(each.default_model) for each in fronts.values() if each.default_model)
    return Members(
        time=micros / 1e6,
        workers=tuple(sorted(workers, key=lambda each: (each.model, each.host, each.id))),
        gateways=tuple(sorted(gateways, key=lambda each: (each.host or "", each.id))),
        queues=queues,
        default_queue=next(defaults, None),
        queued_bytes={
            unquote(key): int(size)
            for key, size in zip(sizes[::2], sizes[1::2], strict=True)
            if int(size)
        },
        wanted=tuple(name.decode(errors="replace") for name in wanted if name),
    )


def _reports(rows: list[list[bytes]], kind: type[_Report]) -> Iterator[tuple[str, _Report]]:
    """A worker's report expires with its lease, so one that has none is left out."""
    for member, stored in rows:
        with contextlib.suppress(msgspec.DecodeError):
            yield member.decode(), msgspec.json.decode(stored or b"{}", type=kind)


def _worker(worker_id: str, report: _WorkerReport) -> Worker:
    return Worker(
        id=worker_id,
        model=report.model,
        host=report.host,
        pid=report.pid,
        state="draining" if report.draining else "busy" if report.jobs else "idle",
        jobs=report.jobs,
        sequences=report.sequences,
        max_sequences=report.max_sequences,
        kv_pages=report.pages,
        kv_pages_used=report.pages - report.free_pages,
        ranks=report.ranks,
        device=report.device,
        kernels=report.kernels,
        version=report.version,
        uptime=report.uptime,
        hears_drain=report.hears_drain,
    )
