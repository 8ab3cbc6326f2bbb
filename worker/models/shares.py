"""Which part of a model each rank takes."""

from __future__ import annotations

from typing import TypeVar

from msgspec.structs import replace

from tailrace.worker.models.config import Config

AnyConfig = TypeVar("AnyConfig", bound=Config)


def config_share(config: AnyConfig, size: int) -> AnyConfig:
    """The config of a model that has only one rank's heads."""
    shape = config.attention(0)
    return replace(
        config,
        head_dim=shape.head_dim,
        num_key_value_heads=max(shape.kv_heads // size, 1),
        **{field: getattr(config, field) // size for field in config.split_fields},
    )
