"""Joins a rank to the default group of `torch.distributed`, and lets nobody else into it."""

import hmac
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from tailrace.kernels.interface.ranks import Ranks
from tailrace.worker.distributed.listeners import NewListeners
from tailrace.worker.distributed.placement import Network
from tailrace.worker.distributed.store import FolderStore

# A rank may wait this long while another compiles kernels. Faults are found by other means.
_TIMEOUT = timedelta(hours=1)
_PROOF_TIMEOUT = timedelta(minutes=1)

_stores: list[FolderStore] = []  # They must last as long as the process.


def join(ranks: Ranks, device: torch.device, folder: Path, network: Network) -> None:
    """Returns once every rank has joined. `folder` is one that only this user can open."""
    os.environ.pop("NCCL_COMM_ID", None)  # With it, NCCL's callers need not know a random number.
    os.environ.update(_variables(ranks, network))
    listeners = NewListeners()

    def admit_only(addresses: list[str]) -> None:
        if ranks.nodes > 1:  # Or they listen on loopback.
            listeners.admit_only(addresses)

    # A library publishes a port as soon as it has opened it.
    _stores.append(store := FolderStore(folder, before_set=lambda: admit_only(network.members)))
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
    check_peers(ranks, network.key)
    if on_gpu:  # It sets up each kind of exchange at first use, which must not be in a step.
        parts = torch.zeros(1 if ranks.rank else ranks.size, 1, dtype=torch.int64, device=device)
        ranks.broadcast(parts[0])
        ranks.gather(*parts)
    # Gloo has no more use for its port. NCCL's ranks call each other again as they capture graphs.
    admit_only(network.members if on_gpu else [])


def _variables(ranks: Ranks, network: Network) -> dict[str, str]:
    """All connections are made at the start, on one interface."""
    between_nodes = {"NCCL_RUNTIME_CONNECT": "0"} if ranks.nodes > 1 else {"NCCL_IB_DISABLE": "1"}
    return between_nodes | {
        "GLOO_SOCKET_IFNAME": network.interface,
        "NCCL_SOCKET_IFNAME": f"={network.interface}",  # Without the sign, it is a prefix.
        "NCCL_RAS_ENABLE": "0",  # A diagnostic service, on a fixed port.
        "TORCH_GLOO_LAZY_INIT": "0",
        "TORCH_DIST_INIT_BARRIER": "0",  # It would count in the store.
    }


def check_peers(ranks: Ranks, key: bytes) -> None:
    """Gloo takes the first caller for the rank that it expects, so each shows that it has `key`."""

    def proof(sender: int, receiver: int) -> torch.Tensor:
        digest = hmac.digest(key, f"{sender} {receiver}".encode(), "sha256")
        return torch.tensor(list(digest), dtype=torch.uint8)

    own = {peer: proof(ranks.rank, peer) for peer in range(ranks.size) if peer != ranks.rank}
    theirs = {peer: torch.empty_like(x) for peer, x in own.items()}
    requests = [distributed.isend(x, peer) for peer, x in own.items()]
    requests += [distributed.irecv(x, peer) for peer, x in theirs.items()]
    for request in requests:
        assert request is not None
        request.wait(_PROOF_TIMEOUT)
    for peer, x in theirs.items():
        if not torch.equal(x, proof(peer, ranks.rank)):
            raise RuntimeError(f"a stranger has taken the place of rank {peer}")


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
