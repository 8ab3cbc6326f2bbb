"""Builds a checkpoint's model, by whichever implementation can run it."""

from __future__ import annotations

from tailrace.kernels.interface import Backend
from tailrace.kernels.quantise import Scheme
from tailrace.kernels.ranks import ALONE, Ranks
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint, TransformersCheckpoint
from tailrace.worker.models.model import LanguageModel
from tailrace.worker.models.native_model import load_native


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    max_positions: int,
    expert_cache: int | None = None,
    quantize: Scheme | None = None,
    ranks: Ranks = ALONE,
) -> LanguageModel:
    """The model takes positions below `max_positions`. `expert_cache` is in bytes, for each rank.

    All ranks must run the same steps. Only rank 0 gets their logits.
    """
    if isinstance(checkpoint, NativeCheckpoint):
        return load_native(checkpoint, backend, max_positions, expert_cache, quantize, ranks)
    assert isinstance(checkpoint, TransformersCheckpoint)
    assert (expert_cache, quantize, ranks.size) == (None, None, 1), "options of native models"
    from tailrace.worker.models.fallback.model import load_fallback

    return load_fallback(checkpoint, backend)
