"""Qwen3-Next: three DeltaNet layers to each of attention, and many small experts."""

from __future__ import annotations

from tailrace.worker.models.families.qwen_hybrid import HybridConfig, decoder
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import TransformerDecoder, is_sparse
from tailrace.worker.utils.files import Count


class Qwen3NextConfig(HybridConfig, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 2
    num_experts: int = 512
    num_experts_per_tok: Count = 10
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def has_experts(self, index: int) -> bool:
        sparse = is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers)
        return sparse and super().has_experts(index)


def build(config: Qwen3NextConfig, builder: Builder) -> TransformerDecoder:
    def ungrouped(name: str, *widths: int) -> list[Projection]:
        """The checkpoint keeps together all the rows that belong to one key head."""
        whole = Projection(name, sum(widths), config.hidden_size)
        return whole.split(*widths, groups=config.linear_num_key_heads)

    def projections(name: str) -> list[Projection]:
        keys, values, heads = config.key_width, config.value_width, config.linear_num_value_heads
        qkvz = ungrouped(f"{name}.in_proj_qkvz", keys, keys, values, values)
        return [*qkvz, *ungrouped(f"{name}.in_proj_ba", heads, heads)]

    return decoder(config, builder, projections)
