"""Builds a checkpoint's model, by whichever implementation can run it."""

from __future__ import annotations

from tailrace.kernels.interface import Backend
from tailrace.kernels.quantise import Scheme
from tailrace.kernels.ranks import ALONE, Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, FallbackCheckpoint, NativeCheckpoint
from tailrace.worker.models.model import Model
from tailrace.worker.models.native_model import load_native
from tailrace.worker.models.sizes import check_size


def load_model(
    checkpoint: Checkpoint,
    backend: Backend,
    max_positions: int,
    expert_cache: int | None = None,
    quantize: Scheme | None = None,
    ranks: Ranks = ALONE,
) -> Model:
    """The model takes positions below `max_positions`. `expert_cache` is in bytes, for each rank.

    All ranks must run the same steps. Only rank 0 gets their logits.
    """
    check_size(checkpoint, ranks.size, quantize)
    if isinstance(checkpoint, NativeCheckpoint):
        return load_native(checkpoint, backend, max_positions, expert_cache, quantize)
    assert isinstance(checkpoint, FallbackCheckpoint)
    if expert_cache is not None:
        raise SetupError(
            "This model runs through transformers, which keeps every expert in memory; "
            "leave out --expert-cache"
        )
    if quantize is not None:
        raise SetupError(
            "This model runs through transformers, whose weights Tailrace cannot round; "
            "leave out --quantize"
        )
    from tailrace.worker.models.fallback.model import load_fallback

    return load_fallback(checkpoint, backend)
