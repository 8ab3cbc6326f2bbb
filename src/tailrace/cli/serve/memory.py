"""Divides each device's memory among the models of one `serve`, before any of them loads.

A worker keeps its limit when it restarts, so the order in which workers start changes nothing.
Measuring needs torch, and so runs in a process that then gives its own memory back.
"""

from __future__ import annotations

import pickle
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from tailrace.cli.serve.supervisor import ChildProcess, describe_exit
from tailrace.protocol.errors import SetupError
from tailrace.worker.settings import WorkerSettings

_STEP_MEMORY = 2 * 2**30  # As much as a model with no cache to grow has a use for.

log = structlog.get_logger()


@dataclass(frozen=True)
class MemoryDemand:
    """What a model asks of each of its devices, in bytes."""

    model: str
    devices: tuple[str, ...]
    weights: int
    least: int  # With less, it would not start.
    grows: bool  # Its KV cache takes whatever it is given.
    fixed: bool = False  # It has a limit of its own, which is `least`.
    host_cache: int | None = 0  # Beside its limit, on this machine. None is the default share.


def divide(demands: Sequence[MemoryDemand], free: dict[str, int]) -> list[int]:
    """Each model gets its least, and room for its steps. Caches share the rest, by weight."""
    offers: dict[MemoryDemand, list[int]] = {demand: [] for demand in demands}
    for device, size in free.items():
        sharing = [demand for demand in demands if device in demand.devices]
        if (spare := size - sum(demand.least for demand in sharing)) < 0:
            needs = ", ".join(f"{_gib(demand.least)} for {demand.model}" for demand in sharing)
            raise SetupError(
                f"The models need more than the {_gib(size)} that they have on {device}: {needs}; "
                "under a model's name in --config, give it another `device`, a lower "
                "`max-model-len` or `device-memory`, or `quantize`"
            )
        flexible = [demand for demand in sharing if not demand.fixed]
        growing = [demand for demand in flexible if demand.grows] or flexible
        for_steps = min(_STEP_MEMORY, spare // (2 * len(sharing)))
        spare -= for_steps * len(flexible)
        for demand in sharing:
            offer = demand.least if demand.fixed else demand.least + for_steps
            if demand in growing:
                offer += spare * demand.weights // sum(each.weights for each in growing)
            offers[demand].append(offer)
    return [min(offers[demand]) for demand in demands]


def memory_limits(workers: Sequence[WorkerSettings], shared: int | float | None) -> list[int]:
    """A `--device-memory` for each worker. `shared` is that of all together."""
    with tempfile.TemporaryDirectory(prefix="tailrace-") as scratch:
        file = Path(scratch, "demands")
        file.write_bytes(pickle.dumps((workers, shared)))
        child = ChildProcess([sys.executable, "-P", "-m", "tailrace.cli.serve.demands", str(file)])
        try:
            status = child.wait()
        finally:
            child.kill()
        if status:
            raise SetupError(f"The process that measures the models {describe_exit(status)}")
        answer = pickle.loads(file.read_bytes())
    if isinstance(answer, SetupError):
        raise answer
    demands, free = answer
    limits = divide(demands, free)
    for demand, limit in zip(demands, limits, strict=True):
        log.info("memory divided", model=demand.model, devices=demand.devices, limit=_gib(limit))
    return limits


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
