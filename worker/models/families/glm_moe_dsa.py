"""GLM-5 to 5.2: DeepSeek V3.2 at other sizes. In 5.2, most layers share another's indexer."""

from typing import Annotated, Literal

from msgspec import Meta

from tailrace.worker.models.config.model import invalid
from tailrace.worker.models.layers.indexer import IndexerConfig
from tailrace.worker.utils.files import Count, Positive

IndexerTypes = list[Literal["full", "shared"]]


class GlmMoeDsaConfig(IndexerConfig, frozen=True, kw_only=True):
    """The config of GLM-5, 5.1 and 5.2."""

    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count = 2048
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    n_group: Count | None = 1
    topk_group: Count | None = 1
    index_n_heads: Count = 32
    indexer_rope_interleave: bool = True
    # Three ways to say which layers have an indexer. The first that is set counts.
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: IndexerTypes | Annotated[str, Meta(pattern="^[FS]*$")] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def has_indexer(self, index: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[index] in ("full", "F")
        return max(index + 1 - self.index_skip_topk_offset, 0) % max(self.index_topk_freq, 1) == 0

    def check(self) -> None:
        name = "indexer_types" if self.indexer_types else "index_topk_pattern"
        if 0 < len(getattr(self, name) or ()) < self.num_hidden_layers:
            raise invalid(f"{name} must name all {self.num_hidden_layers} layers")
        super().check()
