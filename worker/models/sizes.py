"""The numbers of ranks over which a model can be split, and the state that each then keeps."""

from __future__ import annotations

from typing import Any

from tailrace.kernels.packed import GROUPS
from tailrace.kernels.quantise import Scheme
from tailrace.kernels.state import State
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.config import Config
from tailrace.worker.models.shares import config_share


def check_size(
    config: Config, fields: dict[str, Any], size: int, quantize: Scheme | None = None
) -> None:
    """`fields` are those of config.json, which is all that this needs of a checkpoint."""
    if size == 1:
        return
    packed = quantize is not None or bool(fields.get("quantization_config"))
    if obstacle := _obstacle(config, size, packed):
        candidates = range(1, config.num_attention_heads + 1)
        *others, last = (str(x) for x in candidates if x == 1 or not _obstacle(config, x, packed))
        raise SetupError(
            f"--tensor-parallel-size {size} does not divide this model: {obstacle}; "
            f"use {', '.join(others)}{' or ' if others else ''}{last}"
        )


def rank_shapes(checkpoint: Checkpoint, size: int) -> list[State]:
    """The state that each rank keeps, for a size that passed `check_size`."""
    if isinstance(checkpoint, NativeCheckpoint):
        return config_share(checkpoint.config, size).state
    return checkpoint.shapes


def _obstacle(config: Config, size: int, packed: bool) -> str | None:
    for field in config.split_fields:
        if (count := getattr(config, field)) % size:
            return f"{field} is {count}"
    kv_heads = config.attention(0).kv_heads
    if kv_heads % size and size % kv_heads:
        return f"num_key_value_heads is {kv_heads}, which can be neither split nor repeated evenly"
    for width in config.mixer_widths:
        if packed and width // size % GROUPS[0]:
            return (
                f"each rank's heads would be {width // size} wide, and packed weights are cut at "
                f"multiples of {GROUPS[0]}"
            )
    return None
