"""Attention with one norm over all heads of the queries, and one over all heads of the keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import Attention


class JointNormAttention(Attention):
    """An `Attention` whose norms span its heads, and so its ranks, which exchange mean squares."""

    def __init__(self, builder: Builder, layer: str, index: int) -> None:
        super().__init__(builder, layer, index)
        shape, width = builder.config.attention(index), self._head_dim
        self._ranks = builder.ranks
        self._eps = builder.config.rms_norm_eps
        self._widths = [count * width for count in self._heads]

        def weight(part: str, heads: int) -> Tensor:
            whole = builder.constant(f"{layer}.self_attn.{part}_norm.weight", heads * width)
            own = head_share(builder.ranks, heads, width)
            return whole[own.start : own.stop].clone()

        self._weights = weight("q", shape.heads), weight("k", shape.kv_heads)

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        qkv = self._qkv(x)
        q, k, v = qkv.split_with_sizes(self._widths, dim=1)
        if self._ranks.size > 1:
            self._backend.collective(self._normalize_across_ranks, qkv)
        else:
            q = self._backend.rms_norm(q, self._weights[0], self._eps)
            k = self._backend.rms_norm(k, self._weights[1], self._eps)
        q, k, v = (torch.unflatten(part, 1, (-1, self._head_dim)) for part in (q, k, v))
        return self._output(self._attend(q, k, v, inputs, caches[0]))

    def _normalize_across_ranks(self, qkv: Tensor) -> None:
        """In place. Ranks that repeat a head repeat each equally often, which leaves the mean."""
        parts = qkv.split_with_sizes(self._widths, dim=1)[:2]
        means = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])
        self._ranks.sum(means)
        scales = (means / self._ranks.size + self._eps).rsqrt()
        for part, scale, weight in zip(parts, scales, self._weights, strict=True):
            part.copy_(part * scale * weight)
