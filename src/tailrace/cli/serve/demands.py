"""Measures what models need, from their headers. `memory.py` runs it as a program."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from tailrace.cli.serve.memory import MemoryDemand
from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.select import BackendError, select_backend
from tailrace.logs import configure_logging
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.placement import rank_devices
from tailrace.worker.engine.cache.sizing import HOST_CACHE_SHARE, CacheSizing, wanted_context
from tailrace.worker.engine.profiling import GPU_MARGIN
from tailrace.worker.loading import check_pooling_options, describe
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.experts.stored import is_expert
from tailrace.worker.models.layers.builder import HEAD, embedding_name, language_root
from tailrace.worker.models.layers.lora import LoraLimits
from tailrace.worker.models.loader import memory_need, state_on
from tailrace.worker.models.paged import footprint_of
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.utils.devices import CUDA_OVERHEAD, bytes_of, free_memory, gib

_SMALLEST_STEP = 256 * 2**20
_INTERPRETER = 256 * 2**20  # What a worker holds of a CPU's memory before its limit applies.


def measure(
    workers: Sequence[WorkerSettings], shared: int | float | None
) -> tuple[list[MemoryDemand], dict[str, int]]:
    """Each model's demand, and the bytes that each device has for them all."""
    demands, problems = [], []
    for settings in workers:
        try:
            demands.append(_demand(settings))
        except (SetupError, BackendError) as error:
            problems.append(f"Cannot serve {settings.model}: {error}")
    if problems:
        raise SetupError(". ".join(problems))
    free, for_tiers = {}, _host_tiers(demands)
    for name in {name for demand in demands for name in demand.devices}:
        size = free_memory(device := torch.device(name))
        if device.type == "cpu":
            interpreters = _INTERPRETER * (len(workers) - 1)  # This process stands for one.
            size = max(0, size - interpreters - for_tiers)
        free[name] = size if shared is None else min(size, bytes_of(shared, device))
    return demands, free


def _host_tiers(demands: Sequence[MemoryDemand]) -> int:
    """What they take together. Workers with no size of their own divide one share by their GPUs."""
    free = free_memory(torch.device("cpu"))
    asked = {demand.model: demand.host_cache for demand in demands if demand.host_cache}
    has_default = any(demand.host_cache is None for demand in demands)
    share = int(HOST_CACHE_SHARE * free) if has_default else 0
    if sum(asked.values()) > free - share:
        sizes = ", ".join(f"{gib(size)} for {model}" for model, size in asked.items())
        raise SetupError(
            f"The host tiers need more than the {gib(free - share)} that are free: {sizes}; lower "
            "--host-cache-size, which each model takes, or give each its own in --config"
        )
    return sum(asked.values()) + share


def _demand(settings: WorkerSettings) -> MemoryDemand:
    settings, checkpoint, adapters = describe(settings)
    if checkpoint.task != "generate":
        check_pooling_options(settings, checkpoint)
    first, *others = rank_devices(settings)
    backend = select_backend(
        device="cpu" if (first, settings.kernels) == ("auto", "native") else first,
        dtype=settings.dtype,
        kernels="reference",  # The others would compile, and their sizes are about the same.
        threads=1,
        stored_dtype=checkpoint.dtype,
        shapes=[],
        kv_cache_dtype=settings.kv_cache_dtype,
        overflows_float16=checkpoint.description.overflows_float16,
    )
    on_gpu, ranks = backend.device.type == "cuda", settings.tensor_parallel_size
    devices = tuple(dict.fromkeys([str(backend.device), *others]))
    weights = _weights(settings, checkpoint, backend)
    if adapters:
        weights += _adapter_values(checkpoint, adapters.layers.limits) * backend.dtype.itemsize
    name, host_cache = settings.names[0], settings.host_cache_size
    if checkpoint.task != "generate" or (host_cache is None and not on_gpu):
        host_cache = 0
    host_cache = host_cache and host_cache // settings.nnodes
    if settings.device_memory is not None:
        limit = bytes_of(settings.device_memory, backend.device)
        return MemoryDemand(name, devices, weights, limit, False, fixed=True, host_cache=host_cache)

    wanted_context(checkpoint.max_positions, settings.max_model_len)
    state = state_on(backend, checkpoint.description, ranks)
    cache = settings.kv_cache_size or 0
    if state and settings.max_model_len and not cache:
        sizing = CacheSizing(footprint_of(state, backend), backend.page_size)
        fills = on_gpu and checkpoint.task == "generate"  # Others take at most half of the rest.
        cache = sizing.bytes_for(settings.max_model_len) * (1 if fills else 2)
    least = weights + cache + _SMALLEST_STEP
    least = least + CUDA_OVERHEAD + GPU_MARGIN if on_gpu else least * settings.node_size
    grows = bool(state) and settings.kv_cache_size is None
    return MemoryDemand(name, devices, weights, least, grows, host_cache=host_cache)


def _weights(settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend) -> int:
    """On the first rank, which also holds any vision encoder and draft model."""

    def size(of: Checkpoint, expert_cache: int | None = None, ranks: int = 1) -> int:
        matrices = MatrixReader(of.weights, backend, settings.quantize)
        return memory_need(of, matrices, expert_cache, ranks).size

    total = size(checkpoint, settings.expert_cache, settings.tensor_parallel_size)
    if isinstance(checkpoint, NativeCheckpoint) and not settings.language_model_only:
        language = f"{language_root(checkpoint.weights)}.", HEAD
        tower = sum(x for name, x in checkpoint.counts.items() if not name.startswith(language))
        total += tower * backend.dtype.itemsize
    if settings.draft_model is not None:
        total += size(Checkpoint.describe(settings.draft_model))
    return total


def _adapter_values(checkpoint: Checkpoint, limits: LoraLimits) -> int:
    """A bound, which counts every dense matrix as adapted."""
    weights = checkpoint.weights
    shapes = {name: x.shape for name, x in weights.stored.items()}
    shapes |= {name: x.shape for name, x in weights.packed.items()}
    dense = [shapes[name] for name in checkpoint.counts if not is_expert(name)]
    sides = sum(sum(shape) for shape in dense if len(shape) == 2)
    head = math.prod(shapes[embedding_name(weights)])
    return limits.slots * limits.rank * sides + limits.heads * head


def _answer(file: Path) -> None:
    configure_logging("error")  # Each worker will give its own warnings.
    try:
        answer: object = measure(*pickle.loads(file.read_bytes()))
    except SetupError as error:
        answer = SetupError(str(error))
    file.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _answer(Path(sys.argv[1]))
