"""Builds a checkpoint's model on a back end, once it is known that the weights will fit."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import structlog
import torch

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.packed import PACKINGS, Packing, Scheme
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.kernels.interface.state import State
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint, TransformersCheckpoint
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.config.parallel import check_size, config_share, valid_sizes
from tailrace.worker.models.experts.stored import bank_packing, is_expert
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.models.layers.builder import HEAD, embedding_name, language_root
from tailrace.worker.models.layers.latent_attention import UNPACKED
from tailrace.worker.models.layers.lora import AdapterLayers
from tailrace.worker.models.paged import PagedModel
from tailrace.worker.models.weights.reader import MatrixReader, Weights
from tailrace.worker.utils.devices import (
    SMALLER_MODEL,
    gib,
    is_out_of_memory,
    require_memory,
)
from tailrace.worker.utils.memory import trim_heap

if TYPE_CHECKING:
    from tailrace.worker.models.transformers.architecture import Architecture

_WORTH_NAMING = 0.9  # Rounding what a quantised checkpoint left plain seldom saves more.

log = structlog.get_logger()


class MemoryNeed(NamedTuple):
    """The bytes that a model's weights will take on each rank."""

    size: int
    remedy: str  # If that is too much.


class _WeightSizes(NamedTuple):
    experts: int  # The routed ones.
    others: int

    def total(self, ranks: int, expert_cache: int | None) -> int:
        experts = self.experts // ranks
        cached = experts if expert_cache is None else min(experts, expert_cache)
        return self.others // ranks + cached


def memory_need(
    checkpoint: Checkpoint, matrices: MatrixReader, expert_cache: int | None, ranks: int = 1
) -> MemoryNeed:
    """On each of `ranks` devices."""
    sizes, ways = _sizes(checkpoint, matrices), []
    size = sizes.total(ranks, expert_cache)
    splits = valid_sizes(checkpoint.config) if isinstance(checkpoint, NativeCheckpoint) else []
    more = [x for x in splits if x > ranks][:2]
    on_gpu = matrices.backend.device.type == "cuda"
    if more and on_gpu:
        each = (f"{x} ({gib(sizes.total(x, expert_cache))} on each)" for x in more)
        ways.append(f"split them over GPUs with --tensor-parallel-size {' or '.join(each)}")
    schemes = [x for x in PACKINGS if x != "fp8" or on_gpu]  # On a CPU, int8 is faster.
    rounded = {x: _sizes(checkpoint, replace(matrices, scheme=x)) for x in schemes}
    totals = {scheme: x.total(ranks, expert_cache) for scheme, x in rounded.items()}
    if smaller := [f"{x} ({gib(y)})" for x, y in totals.items() if y < _WORTH_NAMING * size]:
        ways.append(f"round them with --quantize {' or '.join(smaller)}")
    if sizes.experts:
        ways.append(
            "keep fewer experts in memory with --expert-cache (they take "
            f"{gib(sizes.experts // ranks)} in all, and the other weights "
            f"{gib(sizes.others // ranks)})"
        )
    return MemoryNeed(size, ", or ".join(["free some", *ways]) if ways else SMALLER_MODEL)


def _sizes(checkpoint: Checkpoint, matrices: MatrixReader) -> _WeightSizes:
    """Plain routers, which are small, count as if rounded."""
    weights, counts = checkpoint.weights, checkpoint.counts
    if is_native := isinstance(checkpoint, NativeCheckpoint):
        # A vision tower is loaded before this, and a head that drafts further tokens never.
        language = f"{language_root(weights)}.", HEAD
        counts = {
            name: x
            for name, x in counts.items()
            if name.startswith(language) and not checkpoint.unused.is_past_last_layer(name)
        }
    tables = HEAD, embedding_name(weights).removesuffix(".weight")
    banks, sizes = _bank_packings(weights, counts), Counter[bool]()
    for name, count in counts.items():
        if is_native and name.endswith(f".{UNPACKED}.weight"):
            size = matrices.exact.nbytes(count)
        elif packed := weights.packed.get(name):
            packing = banks.get(_layer(name)) or packed.packing
            size = packing.nbytes(packed.rows, packed.shape[-1])
        elif name.startswith(tables):
            size = matrices.of_vocabulary.nbytes(count)
        elif is_expert(name) or len(weights.stored[name].shape) == 2:
            size = (matrices.exact if name.endswith("bias") else matrices).nbytes(count)
        else:
            size = matrices.exact.nbytes(count)
        sizes[is_expert(name)] += size
    return _WeightSizes(experts=sizes[True], others=sizes[False])


def _bank_packings(weights: Weights, names: Iterable[str]) -> dict[str, Packing | None]:
    layers = defaultdict(list)
    for name in names:
        if is_expert(name) and name in weights.packed:
            layers[_layer(name)].append(weights.packed[name])
    return {layer: bank_packing(layer, matrices) for layer, matrices in layers.items()}


def _layer(expert_tensor: str) -> str:
    return expert_tensor.partition(".experts.")[0] + ".experts"


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    max_positions: int,
    expert_cache: int | None = None,
    quantize: Scheme | None = None,
    ranks: Ranks = ALONE,
    adapters: AdapterLayers | None = None,
) -> LanguageModel:
    """The model takes positions below `max_positions`. `expert_cache` is in bytes, for each rank.

    All ranks must run the same steps. Only rank 0 gets their logits. A native model makes room in
    `adapters`.
    """
    if isinstance(checkpoint, NativeCheckpoint):
        check_size(checkpoint.config, ranks.size)
    matrices = MatrixReader(checkpoint.weights, backend, quantize)
    weights, remedy = memory_need(checkpoint, matrices, expert_cache, ranks.size)
    _require_memory(weights, backend.device, remedy, ranks)
    if (quantize or checkpoint.weights.packed) and backend.unpacks:
        log.warning(
            "Packing saves memory but costs speed here: these kernels unpack each matrix at every "
            "step",
            kernels=backend.name,
        )
    try:
        if isinstance(checkpoint, NativeCheckpoint):
            model = _native(checkpoint, matrices, max_positions, expert_cache, ranks, adapters)
        else:
            assert isinstance(checkpoint, TransformersCheckpoint)
            model = _through_transformers(checkpoint, matrices, max_positions, expert_cache)
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(
            f"The weights ({gib(weights)}) do not fit in the free memory of {backend.device}; "
            f"{remedy}"
        ) from error
    # Allocators hold on to the gaps that each tensor's first copy left between the packed ones.
    torch.cuda.empty_cache()
    trim_heap()
    return model


def _native(
    checkpoint: NativeCheckpoint,
    matrices: MatrixReader,
    max_positions: int,
    expert_cache: int | None,
    ranks: Ranks,
    adapters: AdapterLayers | None,
) -> LanguageModel:
    config, shared_table = checkpoint.config, checkpoint.shared_table
    builder = checkpoint.builder_type(
        config, matrices, max_positions, ranks, shared_table, adapters
    )
    forward = builder.adapters.around(checkpoint.family.build(config, builder))
    checkpoint.unused.check_text(builder.unread)
    builder.expert_loader.load(expert_cache)
    state = checkpoint.rank_shapes(ranks.size)
    return PagedModel(matrices.backend, state, forward, builder.expert_loader.cache, ranks)


def _through_transformers(
    checkpoint: TransformersCheckpoint,
    matrices: MatrixReader,
    max_positions: int,
    expert_cache: int | None,
) -> LanguageModel:
    from tailrace.worker.models.transformers.build import build

    architecture = checkpoint.architecture
    if obstacle := obstacle_to_batching(architecture):
        log.warning(
            "Running one sequence at a time through transformers, which is the slower path",
            reason=f"{checkpoint.reason}, and {obstacle}",
        )
    else:
        log.info("Batching the model code of transformers", reason=checkpoint.reason)
    return build(architecture, matrices, checkpoint.unused, max_positions, expert_cache)


def state_on(backend: Backend, config: ModelConfig | Architecture, ranks: int = 1) -> list[State]:
    """What each rank would keep in pages and slots, which is nothing if it is not batched."""
    if isinstance(config, ModelConfig):
        return config_share(config, ranks).state
    from tailrace.worker.models.transformers.batching import examine

    return examine(config).state_on(backend)


def obstacle_to_batching(architecture: Architecture) -> str | None:
    from tailrace.worker.models.transformers.batching import examine

    return examine(architecture).obstacle


def _require_memory(weights: int, device: torch.device, remedy: str, ranks: Ranks) -> None:
    if ranks.size == 1 or device.type != "cpu":
        require_memory(weights, device, remedy)
        return
    # Those of a node draw on one memory, so none may start to fill it before the last has looked.
    try:
        require_memory(weights * ranks.node_size, device, remedy)
    finally:
        ranks.agree(True)
