"""Where each rank runs, and how the ranks find each other."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.settings import WorkerSettings

# A rank may wait this long while another compiles kernels. Faults are found by other means.
_TIMEOUT = timedelta(hours=1)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",  # A diagnostic service, on a fixed port.
}


def rank_devices(settings: WorkerSettings) -> list[str]:
    size, device = settings.tensor_parallel_size, settings.device
    if size == 1:
        return [device]
    if device == "auto":
        device = "cuda" if settings.kernels != "native" and torch.cuda.is_available() else "cpu"
    if device == "cpu":
        return [device] * size
    first, count = int(device.partition(":")[2] or 0), torch.cuda.device_count()
    if first + size > count:
        raise SetupError(
            f"--tensor-parallel-size {size} needs the GPUs cuda:{first} to "
            f"cuda:{first + size - 1}, and torch finds {count}; lower it, or check --device and "
            "CUDA_VISIBLE_DEVICES"
        )
    return [f"cuda:{first + rank}" for rank in range(size)]


def rank_threads(settings: WorkerSettings) -> int:
    return max(1, (settings.threads or usable_cores()) // settings.tensor_parallel_size)


def join(ranks: Ranks, device: torch.device, folder: Path) -> None:
    """Returns once every rank has joined. `folder` is one that only this user can open."""
    os.environ.update(_LOOPBACK_ONLY)
    store = distributed.FileStore(str(folder / "store"), ranks.size)  # type: ignore[attr-defined]
    on_gpu = device.type == "cuda"
    with nullcontext() if on_gpu else _batch_scheduling():
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=store,
            rank=ranks.rank,
            world_size=ranks.size,
            timeout=_TIMEOUT,
            device_id=device if on_gpu else None,  # NCCL then connects, and takes its memory, now.
        )
    if on_gpu:  # It sets up each kind of exchange at first use, and no warm-up step has this one.
        ranks.broadcast(torch.zeros(1, dtype=torch.int64, device=device))


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start in the block do not take a core from another thread when they wake.

    gloo's would take it from the one whose lock it then spins on, for a whole time slice.
    """
    changed = sys.platform == "linux" and _schedule_as(os.SCHED_BATCH, instead_of=os.SCHED_OTHER)
    try:
        yield
    finally:
        if changed:
            _schedule_as(os.SCHED_OTHER, instead_of=os.SCHED_BATCH)


def _schedule_as(policy: int, instead_of: int) -> bool:
    try:
        if os.sched_getscheduler(0) != instead_of:
            return False
        os.sched_setscheduler(0, policy, os.sched_param(0))
    except OSError:  # Some sandboxes have one policy only.
        return False
    return True
