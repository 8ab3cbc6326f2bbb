"""PyTorch and the other libraries, the cores and the memory."""

from __future__ import annotations

import importlib
import os
import platform

import psutil

from tailrace.cli.common.exits import require_torch
from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.common.settings import ServeSettings
from tailrace.cli.doctor.findings import Finding, Findings
from tailrace.worker.settings import WorkerSettings

_LITTLE_MEMORY = 2 * 2**30


def worker_settings(values: Values) -> WorkerSettings:
    return build_settings(WorkerSettings, {"model": ServeSettings.model, **values})


def pytorch(values: Values) -> Findings:
    require_torch()
    import torch

    flavour = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", f"PyTorch {torch.__version__} {flavour}, on {system}")
    for module in ("tailrace.gateway.server", "tailrace.worker.main"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            remedy = "reinstall Tailrace; `pip check` lists what is missing"
            yield Finding("failure", f"A library does not load ({error})", remedy)


def resources(values: Values) -> Findings:
    import torch

    from tailrace.kernels.cpu.host import usable_cores
    from tailrace.worker.utils.devices import free_memory, gib

    cores, threads = usable_cores(), worker_settings(values).threads
    free, memory = free_memory(torch.device("cpu")), psutil.virtual_memory()
    yield Finding(
        "ok",
        f"Within any container's limits, it may use {cores} of the physical cores "
        f"({os.cpu_count()} logical in all) and {gib(free)} of memory ({gib(memory.total)} in all)",
    )
    if threads and threads > cores:
        yield Finding(
            "warning",
            f"With --threads {threads}, threads would wait for a core",
            f"leave --threads out, or lower it to {cores}",
        )
    if free < _LITTLE_MEMORY:
        remedy = "free some, or raise the container's limit"
        yield Finding("warning", "Only the smallest models fit in this memory", remedy)
