"""A follower's work: hold a share of the model, and carry out rank 0's orders."""

from __future__ import annotations

import gc
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import messages as orders
from tailrace.worker.distributed.liveness import RankProgress
from tailrace.worker.distributed.lockstep import Lockstep, NotingRanks, OutOfStep
from tailrace.worker.distributed.placement import join
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tailrace.worker.utils.devices import is_out_of_memory


@torch.no_grad()
def follow(rank: int, leader: Connection, folder: Path) -> NoReturn:
    def receive() -> orders.Command:
        order: orders.Command = orders.decode_order(leader.recv_bytes())
        return order

    def answer(outcome: orders.Answer) -> None:
        leader.send_bytes(orders.encode(outcome))

    opening = receive()
    assert isinstance(opening, orders.OpenCheckpoint)
    checkpoint, backend = _open(opening)
    answer(orders.Ack())

    load = receive()
    assert isinstance(load, orders.LoadModel)
    ranks = NotingRanks(rank, opening.size, progress=RankProgress(folder, rank, opening.size))
    join(ranks, backend.device, folder)
    model = load_model(
        checkpoint, backend, load.max_positions, load.expert_cache, load.quantize, ranks
    )
    gc.freeze()  # A full collection here would stall every stream, as one on rank 0 would.
    answer(orders.Ack())

    executors: dict[int, Lockstep] = {}
    while True:
        match order := receive():
            case orders.RunStep():
                answer(_run(executors[order.executor], order))
            case orders.CreateExecutor(number, capacity, max_spans):
                executors[number] = Lockstep(model, ranks, backend.device, capacity, max_spans)
                answer(orders.Ack())
            case orders.DropExecutor(number):
                del executors[number]
            case orders.MeasureMemory():
                answer(orders.Ack(model.room()))


def _open(order: orders.OpenCheckpoint) -> tuple[Checkpoint, Backend]:
    checkpoint = Checkpoint.open(order.folder, overrides=order.overrides)
    if checkpoint.fingerprint != order.fingerprint:
        raise SetupError(f"The files in {order.folder} changed during the start; start again")
    try:
        backend = select_backend(
            device=order.device,
            dtype=order.dtype,
            kernels=order.kernels,
            threads=order.threads,
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.rank_shapes(order.size),
            kv_cache_dtype=order.kv_cache_dtype,
        )
    except BackendError as error:
        raise SetupError(str(error)) from error
    if backend.name != order.backend:
        raise SetupError(
            f"{order.device} takes the {backend.name} kernels, and rank 0 the {order.backend} "
            "kernels; use cards of one kind, or --kernels reference"
        )
    return checkpoint, backend


def _run(executor: Lockstep, order: orders.RunStep) -> orders.Answer:
    try:
        executor(order.step())
    except OutOfStep:
        raise
    except Exception as error:
        trace = traceback.format_exc()
        return orders.StepFailed(
            str(error), trace, is_out_of_memory(error), setup=isinstance(error, SetupError)
        )
    executor.finish()  # So a fault of this device shows before rank 0 uses the step.
    return orders.Ack()
