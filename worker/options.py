"""Refuses the settings that a model cannot honour, before its weights are downloaded."""

from __future__ import annotations

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config import ModelConfig
from tailrace.worker.models.shares import check_size
from tailrace.worker.settings import WorkerSettings

# A setting, the values of it that the transformers path takes, and why it takes no other.
_NATIVE_ONLY = (
    ("kernels", ("auto", "reference"), "which cannot use the {} kernels"),
    ("kv_cache_dtype", ("auto",), "which has no {} KV cache"),
    ("quantize", (None,), "whose weights Tailrace cannot round"),
    ("expert_cache", (None,), "which keeps every expert in memory"),
    ("tensor_parallel_size", (1,), "which Tailrace cannot split over devices"),
)


def check_options(settings: WorkerSettings, config: ModelConfig | None) -> None:
    """A model that runs through transformers has no `config`."""
    if config is not None:
        check_size(config, settings.tensor_parallel_size)
        return
    for name, allowed, reason in _NATIVE_ONLY:
        if (value := getattr(settings, name)) not in allowed:
            raise SetupError(
                f"This model runs through transformers, {reason.format(value)}; "
                f"leave out --{name.replace('_', '-')}"
            )
