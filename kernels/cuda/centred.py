"""Finds the float32 weights of norms that FlashInfer's Gemma kernels can take without rounding."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class CenteredWeights:
    """Those kernels take 16-bit weights and add one, which is how Qwen's hybrids store theirs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._known = WeakTensorKeyDictionary()

    def less_one(self, weight: Tensor) -> Tensor | None:
        """The first look at a weight waits for the device. That is in the warm-up."""
        if weight.dtype != torch.float32:
            return None
        if weight not in self._known:
            stored = (weight - 1).to(self._dtype)
            self._known[weight] = stored if torch.equal(stored.float() + 1, weight) else None
        found: Tensor | None = self._known[weight]
        return found
