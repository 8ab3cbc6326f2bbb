"""Llama-Nemotron: Llama, in which a search has resized or removed each half of each layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from msgspec import Struct

from tailrace.kernels.interface.state import PagedKV, State
from tailrace.worker.models.config.model import NotNative, invalid
from tailrace.worker.models.families.llama import LlamaConfig
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import MLP, Attention
from tailrace.worker.models.layers.stack import Block, BlockStack
from tailrace.worker.utils.files import Count, Positive

_MLP_MULTIPLE = 256


class _Half(Struct, frozen=True):
    no_op: bool = False
    n_heads_in_group: Count | None = None
    ffn_mult: Positive | None = None
    replace_with_linear: bool = False
    sparsify: list[str] | None = None
    window_length: int | None = None
    num_sink_tokens: int | None = None

    @property
    def is_plain(self) -> bool:
        others = self.replace_with_linear, self.sparsify, self.window_length, self.num_sink_tokens
        return self.no_op or not any(others)


class _BlockConfig(Struct, frozen=True):
    attention: _Half
    ffn: _Half


class DeciLMConfig(LlamaConfig, frozen=True, kw_only=True):
    """The config of NVIDIA's models of type `nemotron-nas`."""

    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = LlamaConfig.fixed_fields | {
        "position_embedding_type": ("rope",)
    }

    intermediate_size: Count | None = None  # type: ignore[assignment]
    block_configs: tuple[_BlockConfig, ...] = ()

    def layer_state(self, index: int) -> tuple[State, ...]:
        return () if self.block_configs[index].attention.no_op else super().layer_state(index)

    def attention(self, index: int) -> PagedKV:
        heads, group = self.num_attention_heads, self.block_configs[index].attention
        kv_heads = max(heads // (group.n_heads_in_group or heads), 1)
        return replace(super().attention(index), kv_heads=kv_heads)

    def check(self) -> None:
        if not self.block_configs:
            raise NotNative("A DeciLM without block_configs is not supported; use a later model")
        if len(self.block_configs) < self.num_hidden_layers:
            raise invalid(f"block_configs must describe all {self.num_hidden_layers} layers")
        for layer in self.block_configs:
            attention, ffn = layer.attention, layer.ffn
            sized = (attention.no_op or attention.n_heads_in_group) and (ffn.no_op or ffn.ffn_mult)
            if not (attention.is_plain and ffn.is_plain and sized):
                raise NotNative(
                    "A block that is linear, sparse, windowed or of no stated size is not "
                    "supported; use a model with plain blocks"
                )
        super().check()


def build(config: DeciLMConfig, builder: Builder) -> BlockStack:
    def layer(name: str, index: int) -> Iterator[Block]:
        halves = config.block_configs[index]
        if not halves.attention.no_op:
            attention = Attention(builder, name, index, bias=config.attention_bias)
            yield Block(f"{name}.input_layernorm", attention)
        if not halves.ffn.no_op and halves.ffn.ffn_mult:
            inner = int(2 * halves.ffn.ffn_mult * config.hidden_size / 3)
            inner += -inner % _MLP_MULTIPLE
            mlp = MLP(builder, f"{name}.mlp", inner, bias=config.mlp_bias)
            yield Block.of_feed_forward(f"{name}.post_attention_layernorm", mlp)

    return BlockStack(builder, layer)
