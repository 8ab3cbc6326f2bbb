"""Tensor parallelism: over how many ranks a model can be split, and which part each takes.

Heads with their state, MLP widths, whole routed experts and the vocabulary are split. Every rank
has the norms and the routers.
"""

from typing import TypeVar

from msgspec.structs import replace

from tailrace.kernels.interface.packed import GROUPS
from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.model import ModelConfig

AnyConfig = TypeVar("AnyConfig", bound=ModelConfig)

_FAIR_GROUPS = 8  # To a rank that has this many, one more makes little difference.


def check_size(config: ModelConfig, size: int) -> None:
    if obstacle := _obstacle(config, size):
        *others, last = map(str, valid_sizes(config))
        raise SetupError(
            f"--tensor-parallel-size {size} does not divide this model: {obstacle}; "
            f"use {', '.join(others)}{' or ' if others else ''}{last}"
        )


def valid_sizes(config: ModelConfig) -> list[int]:
    return [x for x in range(1, config.num_attention_heads + 1) if not _obstacle(config, x)]


def config_share(config: AnyConfig, size: int) -> AnyConfig:
    """The config of a model that has only one rank's heads."""
    kv_heads = {field: getattr(config, field) for field in config.kv_head_fields}
    kv_heads["num_key_value_heads"] = config.num_key_value_heads or config.num_attention_heads
    return replace(
        config,
        head_dim=config.head_width,
        **{field: count and max(count // size, 1) for field, count in kv_heads.items()},
        **{field: getattr(config, field) // size for field in config.split_fields},
    )


def head_share(ranks: Ranks, heads: int, width: int = 1) -> range:
    """The elements of this rank's heads. Where heads are fewer than ranks, neighbours have one."""
    first = heads * ranks.rank // ranks.size
    return range(first * width, (first + max(heads // ranks.size, 1)) * width)


def inner_share(ranks: Ranks, inner: int) -> range:
    """Of an MLP. A cut inside a group of packed weights would make for more scales."""

    def is_fair(group: int) -> bool:
        groups, rest = divmod(inner, group * ranks.size)
        return not rest or groups >= _FAIR_GROUPS

    if inner < ranks.size:
        raise SetupError(
            f"--tensor-parallel-size {ranks.size} does not divide this model, which has only "
            f"{inner} columns in an MLP; use at most {inner}"
        )
    return ranks.share(inner, max(filter(is_fair, GROUPS), default=1))


def _obstacle(config: ModelConfig, size: int) -> str | None:
    for field in config.split_fields:
        if (count := getattr(config, field)) % size:
            return f"{field} is {count}"
    for count in {config.attention(index).kv_heads for index in range(config.num_hidden_layers)}:
        if count % size and size % count:
            return f"num_key_value_heads is {count}, which can be neither split nor repeated evenly"
    for field in config.kv_head_fields:
        if (count := getattr(config, field)) and count % size and size % count:
            return f"{field} is {count}, which can be neither split nor repeated evenly"
    if 0 < config.routed_experts < size:
        return f"a layer has only {config.routed_experts} experts"
    return None
