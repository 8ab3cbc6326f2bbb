"""How much memory a native model's weights will take, before any is read."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tailrace.kernels.quantise import PACKINGS
from tailrace.worker.models.builder import HEAD, embedding_name
from tailrace.worker.models.checkpoint import NativeCheckpoint
from tailrace.worker.models.expert_files import is_expert
from tailrace.worker.models.matrices import Matrices
from tailrace.worker.models.memory import SMALLER_MODEL, gib


class Need(NamedTuple):
    size: int
    remedy: str  # If that is too much.


def memory_need(
    checkpoint: NativeCheckpoint, matrices: Matrices, expert_cache: int | None, ranks: int = 1
) -> Need:
    """On each of `ranks` devices."""
    experts, others = (size // ranks for size in _sizes(checkpoint, matrices))
    totals = {x: sum(_sizes(checkpoint, replace(matrices, scheme=x))) // ranks for x in PACKINGS}
    smaller = [f"{x} ({gib(size)})" for x, size in totals.items() if size < experts + others]
    ways = [f"round them with --quantize {' or '.join(smaller)}"] if smaller else []
    if experts:
        ways.append(
            f"keep fewer experts in memory with --expert-cache (they take {gib(experts)} in all, "
            f"and the other weights {gib(others)})"
        )
    remedy = ", or ".join(["free some", *ways]) if ways else SMALLER_MODEL
    return Need(others + (experts if expert_cache is None else min(experts, expert_cache)), remedy)


def _sizes(checkpoint: NativeCheckpoint, matrices: Matrices) -> tuple[int, int]:
    """Of the routed experts, and of the rest. Routers, which are small, count as if rounded."""
    weights = checkpoint.weights
    vocabularies = HEAD, embedding_name(weights)
    experts = others = 0
    for name, count in checkpoint.counts.items():
        if is_expert(name):
            experts += matrices.nbytes(count)
        elif name in vocabularies:
            others += matrices.of_vocabulary.nbytes(count)
        elif len(weights.stored[name].shape) == 2:
            others += matrices.nbytes(count)
        else:
            others += matrices.exact.nbytes(count)
    return experts, others
