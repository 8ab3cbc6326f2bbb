"""How much memory the KV cache gets."""

from __future__ import annotations

import torch

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.memory import gib

_LARGEST_CPU_POOL = 4 * 2**30
_GPU_SHARE = 0.9
_GPU_RESERVE = 2 * 2**30  # For a step's activations, logits and CUDA graphs.


def pool_size(device: torch.device, free: int, requested: int | None) -> int:
    """Bytes for state of all kinds, once the weights are loaded."""
    if requested is not None:
        if requested > free:
            raise SetupError(
                f"--kv-cache-size asks for {gib(requested)}, but {device} has only {gib(free)} "
                "free beside the weights; lower it"
            )
        return requested
    if device.type == "cuda":
        return max(int(min(free * _GPU_SHARE, free - _GPU_RESERVE)), free // 4)
    return min(_LARGEST_CPU_POOL, free // 4)
