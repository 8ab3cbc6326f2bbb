"""How much memory a native model's weights will take, before any is read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tailrace.kernels.packed import Packing
from tailrace.kernels.quantise import PACKINGS
from tailrace.worker.models.builder import HEAD, embedding_name, language_root
from tailrace.worker.models.checkpoint import NativeCheckpoint
from tailrace.worker.models.expert_files import bank_packing, is_expert
from tailrace.worker.models.matrices import MatrixReader
from tailrace.worker.models.memory import SMALLER_MODEL, gib
from tailrace.worker.models.shares import valid_sizes
from tailrace.worker.models.weights import Weights

_WORTH_NAMING = 0.9  # Rounding what a quantised checkpoint left plain seldom saves more.


class MemoryNeed(NamedTuple):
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
    checkpoint: NativeCheckpoint, matrices: MatrixReader, expert_cache: int | None, ranks: int = 1
) -> MemoryNeed:
    """On each of `ranks` devices."""
    sizes, ways = _sizes(checkpoint, matrices), []
    size = sizes.total(ranks, expert_cache)
    more = [x for x in valid_sizes(checkpoint.config) if x > ranks][:2]
    if more and matrices.backend.device.type == "cuda":
        each = (f"{x} ({gib(sizes.total(x, expert_cache))} on each)" for x in more)
        ways.append(f"split them over GPUs with --tensor-parallel-size {' or '.join(each)}")
    rounded = {x: _sizes(checkpoint, replace(matrices, scheme=x)) for x in PACKINGS}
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


def _sizes(checkpoint: NativeCheckpoint, matrices: MatrixReader) -> _WeightSizes:
    """Plain routers, which are small, count as if rounded."""
    weights, embedding = checkpoint.weights, embedding_name(checkpoint.weights)
    # A vision tower is loaded before this, and a head that drafts further tokens never.
    language = f"{language_root(weights)}.", HEAD
    counts = {name: x for name, x in checkpoint.counts.items() if name.startswith(language)}
    banks, sizes = _bank_packings(weights, counts), Counter[bool]()
    for name, count in counts.items():
        if packed := weights.packed.get(name):
            packing = banks[_layer(name)] if is_expert(name) else packed.packing
            size = packing.nbytes(packed.rows, packed.shape[-1])
        elif name in (HEAD, embedding):
            size = matrices.of_vocabulary.nbytes(count)
        elif is_expert(name) or len(weights.stored[name].shape) == 2:
            size = (matrices.exact if name.endswith("bias") else matrices).nbytes(count)
        else:
            size = matrices.exact.nbytes(count)
        sizes[is_expert(name)] += size
    return _WeightSizes(experts=sizes[True], others=sizes[False])


def _bank_packings(weights: Weights, names: Iterable[str]) -> dict[str, Packing]:
    layers = defaultdict(list)
    for name in names:
        if is_expert(name) and name in weights.packed:
            layers[_layer(name)].append(weights.packed[name])
    return {layer: bank_packing(layer, matrices) for layer, matrices in layers.items()}


def _layer(expert_tensor: str) -> str:
    return expert_tensor.partition(".experts.")[0] + ".experts"
