"""Builds a checkpoint's model, by whichever implementation can run it."""

from __future__ import annotations

from tailrace.kernels.interface import Backend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.model import Model
from tailrace.worker.models.native_model import load_native


def load_model(
    checkpoint: Checkpoint, backend: Backend, max_positions: int, expert_cache: int | None = None
) -> Model:
    """The model takes positions below `max_positions`. `expert_cache` is in bytes."""
    return load_native(checkpoint, backend, max_positions, expert_cache)
