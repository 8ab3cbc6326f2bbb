"""The numbers of ranks over which a model can be split, and the state that each then keeps."""

from __future__ import annotations

from tailrace.kernels.state import State
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.config import Config
from tailrace.worker.models.shares import config_share


def check_size(config: Config, size: int) -> None:
    if obstacle := _obstacle(config, size):
        *others, last = map(str, valid_sizes(config))
        raise SetupError(
            f"--tensor-parallel-size {size} does not divide this model: {obstacle}; "
            f"use {', '.join(others)}{' or ' if others else ''}{last}"
        )


def valid_sizes(config: Config) -> list[int]:
    return [x for x in range(1, config.num_attention_heads + 1) if not _obstacle(config, x)]


def rank_shapes(checkpoint: Checkpoint, size: int) -> list[State]:
    """The state that each rank keeps, for a size that passed `check_size`."""
    if isinstance(checkpoint, NativeCheckpoint):
        return config_share(checkpoint.config, size).state
    return checkpoint.shapes


def _obstacle(config: Config, size: int) -> str | None:
    for field in config.split_fields:
        if (count := getattr(config, field)) % size:
            return f"{field} is {count}"
    kv_heads = config.attention(0).kv_heads
    if kv_heads % size and size % kv_heads:
        return f"num_key_value_heads is {kv_heads}, which can be neither split nor repeated evenly"
    if 0 < config.routed_experts < size:
        return f"a layer has only {config.routed_experts} experts"
    return None
