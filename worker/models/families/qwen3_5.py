"""Qwen3.5, dense or with experts: Qwen3-Next, whose RoPE also follows rows and columns."""

from itertools import pairwise
from typing import Any, ClassVar

from tailrace.worker.models.config.axes import interleaved_axes
from tailrace.worker.models.families.qwen3_next import HybridConfig, decoder
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.decoder import TransformerDecoder
from tailrace.worker.utils.files import Count


class Qwen35Config(HybridConfig, frozen=True, kw_only=True):
    """The config of dense Qwen3.5."""

    rope_extras: ClassVar[dict[str, tuple[Any, ...] | None]] = HybridConfig.rope_extras | {
        "mrope_interleaved": (True,)
    }

    num_key_value_heads: Count | None = 4

    @property
    def axes(self) -> list[int]:
        return interleaved_axes(self, (11, 11, 10))

    def check(self) -> None:
        super().check()
        _ = self.axes


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    """The config of Qwen3.5 with experts."""

    intermediate_size: Count = 1  # No layer is dense, so the published configs have none.
    num_key_value_heads: Count | None = 2
    num_experts: int = 256


def build(config: Qwen35Config, builder: Builder) -> TransformerDecoder:
    def projections(name: str) -> list[Projection]:
        heads = config.linear_num_value_heads
        widths = {"qkv": config.channels, "z": config.value_width, "b": heads, "a": heads}
        qkv, *others = (
            Projection(f"{name}.in_proj_{part}", rows, config.hidden_size)
            for part, rows in widths.items()
        )
        ends = 0, config.key_width, 2 * config.key_width, config.channels
        return [*(qkv.take(range(*run)) for run in pairwise(ends)), *others]

    return decoder(config, builder, projections, config.axes)
