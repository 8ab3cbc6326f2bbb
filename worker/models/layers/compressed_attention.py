"""DeepSeek V4's attention: a window of tokens, and entries that each stand for a run of them.

One vector is both key and value for all heads. So every rank keeps the same caches, and has the
same compressors and indexer.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache, Entries, LatentKV, Recurrent, State
from tailrace.worker.models.config.model import REMEDY, SLIDING, ModelConfig, invalid
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.utils.files import Count, Positive, convert

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"

_TYPES_BY_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
_STRIDES = {kind: ratio for ratio, kind in _TYPES_BY_RATIO.items() if ratio}
_SERIES = {SPARSE: 2, HEAVY: 1}  # An entry of a sparse layer also takes in the run before its own.
_ROPE_KINDS = ("main", "compress")


class CompressedConfig(ModelConfig, frozen=True, kw_only=True):
    """The fields of that attention, as the publisher spells them or as transformers does."""

    known_layer_types: ClassVar[tuple[str, ...]] = (SLIDING, SPARSE, HEAVY)
    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.125}
    split_fields: ClassVar[tuple[str, ...]] = ("num_attention_heads", "o_groups")

    num_key_value_heads: Literal[1] = 1
    head_dim: Count = 512
    qk_rope_head_dim: Count | None = None
    q_lora_rank: Count = 1024
    o_lora_rank: Count = 1024
    o_groups: Count = 8
    sliding_window: Count = 128
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[str, Count] | None = None
    compress_rope_theta: Positive = 160000.0
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512

    @property
    def rope(self) -> Rope:
        """Of the layers that compress, which alone are scaled."""
        return self._rope("compress")

    def layer_rope(self, index: int) -> Rope:
        return self._rope("main") if self.layer_type(index) == SLIDING else self.rope

    def default_layer_type(self, index: int) -> str:
        if self.compress_ratios is None:
            return SPARSE if index > 2 and index % 2 else HEAVY
        if index >= len(self.compress_ratios):
            raise invalid(f"compress_ratios must name all {self.num_hidden_layers} layers")
        return _TYPES_BY_RATIO[self.compress_ratios[index]]

    def stride(self, kind: str) -> int:
        return (self.compress_rates or {}).get(kind, _STRIDES[kind])

    def layer_state(self, index: int) -> tuple[State, ...]:
        """The window, and then the open entries and the finished ones of each `Compressor`."""
        kind, width = self.layer_type(index), self.head_dim
        entries = partial(LatentKV, self.num_attention_heads, width, 0, width**-0.5)
        state: list[State] = [entries(window=self.sliding_window)]
        if kind != SLIDING:
            series, stride = _SERIES[kind], self.stride(kind)
            state += Recurrent.of_compressor(series, width), entries(stride=stride)
        if kind == SPARSE:
            keys = LatentKV(0, self.index_head_dim, 0, 1.0, stride=stride)
            state += Recurrent.of_compressor(series, keys.width), keys
        return tuple(state)

    def check(self) -> None:
        super().check()
        if self.num_attention_heads % self.o_groups:
            raise invalid(
                f"o_groups ({self.o_groups}) must divide num_attention_heads "
                f"({self.num_attention_heads})"
            )
        if (turning := self.rope.width(self.head_dim)) > self.index_head_dim:
            raise invalid(f"index_head_dim must have room for the {turning} elements that rotate")
        if any(stride < 2 or stride & (stride - 1) for stride in map(self.stride, _STRIDES)):
            raise invalid("compress_rates must be powers of two, from 2 up")

    def _rope(self, kind: str) -> Rope:
        scaling = {x: y for x, y in self.rope_parameters.items() if x not in _ROPE_KINDS}
        fields = {"rope_theta": scaling.pop("rope_theta", None)}
        if self.qk_rope_head_dim:
            fields["partial_rotary_factor"] = self.qk_rope_head_dim / self.head_dim
        if factor := scaling.pop("partial_rotary_factor", None):
            fields["partial_rotary_factor"] = factor
        own = convert(self.rope_parameters.get(kind, {}), dict[str, Any], f"RoPE's {kind}", REMEDY)
        own = {"rope_type" if name == "type" else name: value for name, value in own.items()}
        if kind == "main":
            return self.parse_rope(fields | own)
        fields |= {"rope_theta": self.compress_rope_theta, "attention_factor": 1.0}
        return self.parse_rope(fields | own | scaling)


class Compressor:
    """Pools each run of tokens into one entry, which it appends to a cache."""

    def __init__(self, builder: Builder, name: str, bias: Tensor, table: Tensor) -> None:
        """`bias` is `[stride, series, width]`, and `table` is RoPE's."""
        outputs, hidden = bias[0].numel(), builder.config.hidden_size
        parts = (Projection(f"{name}.{x}_proj", outputs, hidden) for x in ("kv", "gate"))
        self._project = builder.linear(*parts, exact=True)
        self._norm = builder.norm(f"{name}.kv_norm", bias.shape[2])
        self._backend, self._bias, self._table = builder.backend, bias, table

    def __call__(self, x: Tensor, inputs: ModelInputs, begun: Cache, finished: Cache) -> None:
        (stride, series, width), positions = self._bias.shape, inputs.positions
        values, gates = self._project(x).view(-1, 2, series, width).unbind(1)
        pooled = inputs.plan.compress(values, gates, self._bias, positions, begun)
        entries = self._norm(pooled[:, None])
        self._backend.rope_pairs(entries, positions, self._table, lag=stride - 1)  # A run's first.
        inputs.plan.append_latent(entries[:, 0], None, finished)


def _compressor(
    config: CompressedConfig, builder: Builder, name: str, index: int, width: int
) -> Compressor:
    kind = config.layer_type(index)
    bias = builder.constant(f"{name}.position_bias", config.stride(kind), _SERIES[kind] * width)
    table = builder.rope_table(config.rope, config.attention(index))
    return Compressor(builder, name, bias.view(len(bias), -1, width), table)


class CompressedIndexer:
    """Chooses the entries that each token attends to, by small keys of its own."""

    def __init__(self, config: CompressedConfig, builder: Builder, name: str, index: int) -> None:
        heads, width = self._size = config.index_n_heads, config.index_head_dim
        weights = Projection(f"{name}.scorer.weights_proj", heads, config.hidden_size)
        self._backend, self._count = builder.backend, config.index_topk
        self._compress = _compressor(config, builder, name, index, width)
        self._q = builder.linear(Projection(f"{name}.q_b_proj", heads * width, config.q_lora_rank))
        self._weights = builder.linear(weights, exact=True)
        self._table = builder.rope_table(config.rope, config.attention(index))

    def __call__(
        self, x: Tensor, q_latent: Tensor, inputs: ModelInputs, begun: Cache, keys: Cache
    ) -> Tensor:
        self._compress(x, inputs, begun, keys)
        q = self._q(q_latent).view(-1, *self._size)
        self._backend.rope_pairs(q, inputs.positions, self._table)
        return inputs.plan.choose_entries(q, self._weights(x), keys, self._count)


class CompressedAttention:
    """A layer's attention to its window and to any entries, under one softmax with sinks."""

    def __init__(self, config: CompressedConfig, builder: Builder, layer: str, index: int) -> None:
        name, ranks, kind = f"{layer}.self_attn", builder.ranks, config.layer_type(index)
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        self._backend = builder.backend
        self._widths = config.q_lora_rank, width
        self._down = builder.linear(
            Projection(f"{name}.q_a_proj", config.q_lora_rank, hidden),
            Projection(f"{name}.kv_proj", width, hidden),
        )
        self._q_norm = builder.norm(f"{name}.q_a_norm", config.q_lora_rank)
        self._kv_norm = builder.norm(f"{name}.kv_norm", width)
        self._head_norm = builder.plain_norm(width)
        q = Projection(f"{name}.q_b_proj", heads * width, config.q_lora_rank)
        self._q = builder.linear(q.share(ranks, heads))
        self._table = builder.rope_table(config.layer_rope(index), config.attention(index))
        self._sinks = builder.of_heads(f"{name}.sinks", heads)

        compressor = f"{name}.compressor"
        self._compress = self._choose = None
        if kind != SLIDING:
            self._compress = _compressor(config, builder, compressor, index, width)
        if kind == SPARSE:
            self._choose = CompressedIndexer(config, builder, f"{compressor}.indexer", index)

        # Each group of heads has rows of its own in the first of two output matrices.
        groups, rank = config.o_groups, config.o_lora_rank
        first = Projection(f"{name}.o_a_proj", groups * rank, heads * width // groups)
        own = head_share(ranks, groups, rank)
        self._groups = [builder.linear(first.take(range(x, x + rank))) for x in own[::rank]]
        self._output = builder.linear(
            Projection(f"{name}.o_b_proj", hidden, groups * rank, columns=own)
        )

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        rotate = partial(self._backend.rope_pairs, positions=inputs.positions, table=self._table)
        q_latent, kv = self._down(x).split_with_sizes(self._widths, dim=1)
        q_latent, kv = self._q_norm(q_latent), self._kv_norm(kv[:, None])
        q = self._head_norm(self._q(q_latent).view(-1, len(self._sinks), kv.shape[2]))
        rotate(q)
        rotate(kv)
        inputs.plan.append_latent(kv[:, 0], None, caches[0])
        sources = [Entries(caches[0])]
        if self._compress is not None:
            self._compress(x, inputs, *caches[1:3])
            chosen = self._choose(x, q_latent, inputs, *caches[3:]) if self._choose else None
            sources.append(Entries(caches[2], chosen))
        attended = inputs.plan.attend_latent(q, None, sources, self._sinks)
        rotate(attended, inverse=True)  # The values were keys too, and so had been turned.
        parts = zip(self._groups, attended.flatten(1).chunk(len(self._groups), 1), strict=True)
        return self._output(self._backend.join_columns([group(part) for group, part in parts]))
