"""DeepSeek V3.2: DeepSeek V3, in which a token attends only to those that an indexer chooses."""

from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import FeedForward, TransformerDecoder
from tailrace.worker.models.layers.indexer import Indexer, IndexerConfig
from tailrace.worker.models.layers.latent_attention import Choose, LatentAttention
from tailrace.worker.models.layers.moe import deepseek_feed_forward
from tailrace.worker.utils.files import Count


class DeepseekV32Config(IndexerConfig, frozen=True, kw_only=True):
    """The config of DeepSeek V3.2."""

    max_position_embeddings: Count = 163840


def build(config: IndexerConfig, builder: Builder) -> TransformerDecoder:
    indexers: list[Indexer] = []

    def chooser(name: str, index: int) -> Choose:
        if config.has_indexer(index):
            indexers.append(Indexer(config, builder, name, index))
            return indexers[-1]
        # An override may make layers share that were saved with indexers of their own.
        builder.skip(*(x for x in builder.unread if x.startswith(f"{name}.self_attn.indexer.")))
        return indexers[-1].share()

    def layer(name: str, index: int) -> tuple[LatentAttention, FeedForward]:
        attention = LatentAttention(builder, name, index, chooser(name, index))
        return attention, deepseek_feed_forward(config, builder, f"{name}.mlp", index)

    return TransformerDecoder(builder, layer)
