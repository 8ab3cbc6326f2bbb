"""A follower's work: hold a share of the model, and carry out rank 0's commands."""

import gc
import os
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from tailrace.kernels.interface.backend import Backend, ForwardBatch
from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import messages
from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.executor import RankExecutor, RanksDiverged, TrackedRanks
from tailrace.worker.distributed.liveness import POLL_INTERVAL, RankProgress
from tailrace.worker.distributed.placement import Node
from tailrace.worker.distributed.process_group import join
from tailrace.worker.distributed.steps import StepDecoder
from tailrace.worker.distributed.transfers import Reporter
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.layers.lora import AdapterLayers
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.offload.interface import DiskCache
from tailrace.worker.utils.devices import free_memory, limit_memory


@torch.no_grad()
def follow(rank: int, leader: Channel, folder: Path) -> NoReturn:
    node, opening = Node.read(folder), leader.receive(messages.COMMAND)
    assert isinstance(opening, messages.OpenCheckpoint)
    checkpoint, backend = _open(node, node.devices[node.ranks.index(rank)], opening)
    leader.send(0)

    load = leader.receive(messages.COMMAND)
    assert isinstance(load, messages.LoadModel)
    progress = RankProgress(folder, rank, node.group_size)
    ranks = TrackedRanks(rank, node.group_size, node.nodes, progress=progress)
    join(ranks, backend.device, folder, node.network)
    adapters = AdapterLayers(load.adapters)
    options = load.max_positions, load.expert_cache, load.quantize
    model = load_model(checkpoint, backend, *options, ranks, adapters)
    gc.freeze()  # A full collection here would stall every stream, as one on rank 0 would.
    leader.send(0)

    device = backend.device
    is_idle = torch.cuda.current_stream(device).query if device.type == "cuda" else lambda: True
    executors: dict[int, RankExecutor] = {}
    decoders: dict[int, StepDecoder] = {}
    reporter = Reporter(leader)
    while True:
        reporter.report()
        answer = 0
        match next_command(leader, is_idle):
            case messages.RunStep(number, step):
                if _succeeds(executors[number], decoders[number](step)):
                    continue
            case messages.CreateExecutor(number, capacity, spans):
                executors[number] = RankExecutor(model, ranks, device, capacity, spans)
                decoders[number] = StepDecoder(device)
            case messages.DropExecutor(number):
                del executors[number], decoders[number]
            case messages.LoadAdapter(slot, fingerprint):
                adapters.load(slot, messages.decode_adapter(fingerprint, leader.receive_bytes()))
            case messages.MeasureMemory():
                answer = model.spare_memory()
            case messages.MeasureHostMemory():
                answer = free_memory(torch.device("cpu"))
            case messages.CreateTransfers(number, host, identity):
                disk = _disk_cache(node, identity)
                reporter.transfers = unless_out_of_memory(
                    partial(executors[number].transfers, host, disk)
                )
                answer = int(reporter.transfers is None)
            case messages.DropTransfers():
                reporter.transfers = None
            case messages.StartTransfer() | messages.FenceCopies() as command:
                reporter.carry_out(command)
                continue
        reporter.send(answer)


def next_command(leader: Channel, is_idle: Callable[[], bool]) -> messages.Command:
    """`is_idle` raises if the device has met a fault.

    Nothing else would show one, while rank 0 waits for that device and sends nothing more.
    """
    while not (is_idle() or leader.poll(POLL_INTERVAL)):
        pass
    return leader.receive(messages.COMMAND)


def _open(node: Node, device: str, command: messages.OpenCheckpoint) -> tuple[Checkpoint, Backend]:
    path = os.fsdecode(node.checkpoint)
    checkpoint = Checkpoint.open(path, overrides=node.overrides)
    if checkpoint.fingerprint != node.fingerprint:
        raise SetupError(f"The files in {path} changed during the start; start again")
    try:
        backend = select_backend(
            device=device,
            dtype=command.dtype,
            kernels=command.kernels,
            threads=node.threads,
            kv_cache_dtype=command.kv_cache_dtype,
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.rank_shapes(node.group_size),
            overflows_float16=checkpoint.description.overflows_float16,
        )
    except BackendError as error:
        raise SetupError(str(error)) from error
    if backend.name != command.backend:
        raise SetupError(
            f"{device} takes the {backend.name} kernels, and rank 0 the "
            f"{command.backend} kernels; use cards of one kind, or --kernels reference"
        )
    limit_memory(backend.device, node.device_memory)
    return checkpoint, backend


def _disk_cache(node: Node, identity: str | None) -> DiskCache | None:
    if identity is None or node.disk_cache is None:
        return None
    return DiskCache(os.fsdecode(node.disk_cache), node.disk_cache_size, identity)


def _succeeds(executor: RankExecutor, batch: ForwardBatch) -> bool:
    try:
        executor(batch)
    except RanksDiverged:
        raise
    except Exception as error:  # Rank 0 has raised too, and its engine deals with that.
        traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
        torch.cuda.empty_cache()
        return False
    return True
