"""Where each rank runs: on which node, and on which of its devices."""

import os
import secrets
import socket
import sys
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from msgspec import Struct, field, msgpack

from tailrace.kernels.cpu.host import usable_cores
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.settings import WorkerSettings

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SHORTEST_SECRET, _FEWEST_DISTINCT = 32, 8  # Characters.


class Network(Struct, frozen=True):
    """How a node's ranks reach the others. The defaults are for a group on one machine."""

    key: bytes = field(default_factory=secrets.token_bytes)  # Only this group's ranks have it.
    interface: str = _LOOPBACK
    members: list[str] = field(default_factory=list)  # The addresses of all nodes.


class Node(Struct, frozen=True):
    """One machine's part in a group. Its followers read it from their private folder."""

    number: int
    nodes: int
    devices: list[str]  # One for each of its ranks.
    threads: int  # For each rank.
    device_memory: int | float | None
    checkpoint: bytes  # Its path on this machine, which need not be text.
    overrides: dict[str, Any]
    fingerprint: str
    network: Network
    disk_cache: bytes | None
    disk_cache_size: int

    @classmethod
    def of(cls, settings: WorkerSettings, checkpoint: Checkpoint, network: Network) -> Self:
        hardware = rank_devices(settings), rank_threads(settings), settings.device_memory
        files = os.fsencode(checkpoint.folder), settings.hf_overrides, checkpoint.fingerprint
        folder = None if settings.disk_cache is None else os.fsencode(settings.disk_cache)
        disk = folder, settings.disk_cache_size
        return cls(settings.node_rank, settings.nnodes, *hardware, *files, network, *disk)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return msgpack.decode((folder / "node").read_bytes(), type=cls)

    def write(self, folder: Path) -> None:
        (folder / "node").write_bytes(msgpack.encode(self))

    @property
    def ranks(self) -> range:
        return range(self.number * len(self.devices), (self.number + 1) * len(self.devices))

    @property
    def group_size(self) -> int:
        return self.nodes * len(self.devices)


def rank_devices(settings: WorkerSettings) -> list[str]:
    """Of the ranks on this node."""
    _check_nodes(settings)
    size, device = settings.node_size, settings.device
    if settings.tensor_parallel_size == 1:
        return [device]
    if device == "auto":
        device = "cuda" if settings.kernels != "native" and torch.cuda.is_available() else "cpu"
    if device == "cpu":
        return [device] * size
    first, count = int(device.partition(":")[2] or 0), torch.cuda.device_count()
    if first + size > count:
        raise SetupError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} needs the GPUs cuda:{first} "
            f"to cuda:{first + size - 1}, and torch finds {count}; lower it, use more machines "
            "with --nnodes, or check --device and CUDA_VISIBLE_DEVICES"
        )
    return [f"cuda:{first + rank}" for rank in range(size)]


def rank_threads(settings: WorkerSettings) -> int:
    return max(1, (settings.threads or usable_cores()) // settings.node_size)


def interface_of(address: str) -> tuple[str, list[str]]:
    """The name and all the addresses of the interface that has one of this machine's addresses."""
    families = socket.AF_INET, socket.AF_INET6
    interfaces = {
        name: [each.address.partition("%")[0] for each in entries if each.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }
    holders = (name for name, own in interfaces.items() if address.partition("%")[0] in own)
    name = next(holders, _LOOPBACK)  # It answers to all of 127.0.0.0/8, and lists only one.
    return name, interfaces[name]


def _check_nodes(settings: WorkerSettings) -> None:
    nodes, size, secret = settings.nnodes, settings.tensor_parallel_size, settings.node_secret or ""
    if settings.node_rank >= nodes:
        raise SetupError(
            f"--node-rank {settings.node_rank} is not below --nnodes {nodes}; number the nodes "
            "from 0, and give each the same --nnodes"
        )
    if settings.headless and not settings.node_rank:
        raise SetupError("--headless is for the nodes after 0; leave it out, or give --node-rank")
    if nodes == 1:
        return
    if size % nodes:
        raise SetupError(
            f"--tensor-parallel-size {size} counts the ranks of all nodes together; make it a "
            f"multiple of --nnodes {nodes}"
        )
    if sys.platform != "linux":
        raise SetupError("Only Linux can share a model among machines; leave out --nnodes")
    if len(secret) < _SHORTEST_SECRET or len(set(secret)) < _FEWEST_DISTINCT:
        raise SetupError(
            f"--nnodes {nodes} needs a --node-secret of {_SHORTEST_SECRET} or more random "
            "characters, to keep strangers out; make one with `openssl rand -hex 32`, and set "
            "TAILRACE_NODE_SECRET to it on every node"
        )
