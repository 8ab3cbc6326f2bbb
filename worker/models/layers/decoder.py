"""Attention, the MLP, and the decoder that stacks them.

A back end may record one forward pass and replay it for other steps. So between its calls these
only take views, and never look at a tensor's values or its number of rows.

A mixer or a feed-forward layer returns its rank's part of the output, which is linear in what the
rank holds. So parts may be scaled and added, and one `Builder.all_reduce` completes them all.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms, ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.config.parallel import head_share, inner_share
from tailrace.worker.models.layers import linears
from tailrace.worker.models.layers.builder import Builder, Projection

Mixer = Callable[[Tensor, ModelInputs, Sequence[Cache]], Tensor]
"""Takes its own layer's caches, in the order of `ModelConfig.layer_state`."""

FeedForward = Callable[[Tensor], Tensor]


class Attention:
    """A layer's self-attention, with RoPE and a paged KV cache.

    With `gated`, `q_proj` also yields a gate for each head's output. `axes` gives, for each pair
    that RoPE turns, the axis of the token's place that it follows.
    """

    def __init__(
        self,
        builder: Builder,
        layer: str,
        index: int,
        *,
        bias: bool = False,
        qkv_bias: bool = False,
        head_norms: bool = False,
        gated: bool = False,
        axes: Sequence[int] | None = None,
        rope: bool = True,
        module: str = "self_attn",
    ) -> None:
        config, backend, ranks = builder.config, builder.backend, builder.ranks
        hidden, shape = config.hidden_size, config.attention(index)
        name, qkv_bias = f"{layer}.{module}", qkv_bias or bias
        self._backend = backend
        self._head_dim = width = shape.head_dim
        heads = shape.heads, shape.kv_heads, shape.kv_heads, *[shape.heads] * gated
        self._heads = [len(head_share(ranks, count)) for count in heads]
        queries, keys = shape.heads * width, shape.kv_heads * width
        q = Projection(f"{name}.q_proj", (1 + gated) * queries, hidden, bias=qkv_bias)
        k, v = (Projection(f"{name}.{kind}_proj", keys, hidden, bias=qkv_bias) for kind in "kv")
        # Each head's gate is stored after its query.
        q, *gates = q.split(queries, queries, groups=shape.heads) if gated else [q]
        parts = zip((q, k, v, *gates), heads, strict=True)
        self._qkv = builder.linear(*(part.share(ranks, count) for part, count in parts))
        own = head_share(ranks, shape.heads, width)
        self._output = builder.linear(
            Projection(f"{name}.o_proj", hidden, queries, bias=bias, columns=own)
        )
        norms = [builder.norm(f"{name}.{part}_norm", width).weight for part in "qk" if head_norms]
        weights = AttentionWeights(
            builder.rope_table(config.layer_rope(index), shape) if rope else None,
            None if axes is None else torch.tensor(axes, device=backend.device),
            HeadNorms(norms[0], norms[1], config.rms_norm_eps) if norms else None,
            builder.of_heads(f"{name}.sinks", shape.heads) if shape.sinks else None,
        )
        self._attend = builder.attention(shape, weights)

    def __call__(self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        heads = self._qkv(x).view(-1, sum(self._heads), self._head_dim)
        q, k, v, *gates = heads.split_with_sizes(self._heads, dim=1)
        attended = self._attend(q, k, v, inputs, caches[0])
        if gates:
            attended = self._backend.gate(attended, gates[0].flatten(1), "sigmoid")
        return self._output(attended)


class MLP:
    """A feed-forward layer with a gate, whose activation is SiLU, or else `gelu_tanh`.

    A `limit` clamps both inputs of the activation, as in `Clamped`.
    """

    def __init__(
        self,
        builder: Builder,
        name: str,
        inner: int | None = None,
        *,
        bias: bool = False,
        gelu: bool = False,
        limit: float | None = None,
    ) -> None:
        hidden, inner = builder.config.hidden_size, inner or builder.config.intermediate_size
        own = inner_share(builder.ranks, inner)
        gate, up = (
            Projection(f"{name}.{x}_proj", inner, hidden, bias=bias).take(own)
            for x in ("gate", "up")
        )
        if gelu:
            self._up = linears.gated(builder.backend, builder.linear(up, gate), "gelu_tanh")
        elif limit is not None:
            self._up = linears.clamped(builder.backend, builder.linear(up, gate), limit)
        else:
            self._up = builder.gated_linear(gate, up)
        self._down = builder.linear(
            Projection(f"{name}.down_proj", hidden, inner, bias=bias, columns=own)
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up(x))


def cache_slices(config: ModelConfig) -> list[slice]:
    """Which of a forward pass's caches belong to each layer."""
    counts = (len(config.layer_state(index)) for index in range(config.num_hidden_layers))
    return [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]


class TransformerDecoder:
    """A pre-norm transformer. `layer` builds both halves of a layer, given its name and index.

    The first `image_layers`, which are not all, each add one more row of an image's tokens.
    """

    def __init__(
        self,
        builder: Builder,
        layer: Callable[[str, int], tuple[Mixer, FeedForward]],
        image_layers: int = 0,
    ) -> None:
        config = builder.config
        hidden, names = config.hidden_size, builder.layer_names
        self._backend = builder.backend
        self._image_layers = image_layers
        self._select = builder.row_selector()
        self._all_reduce = builder.all_reduce
        self._cache_slices = cache_slices(config)
        # First, so that the copy made while packing the largest tensor is not the memory's peak.
        self._embedding, self._head = builder.vocabularies()
        self._layers = [layer(name, index) for index, name in enumerate(names)]
        self._middle_norms = [
            builder.norm(f"{name}.post_attention_layernorm", hidden) for name in names
        ]
        # Each sum is fused with the norm after it, which belongs to the next layer.
        self._first_norm, *self._next_norms = (
            *(builder.norm(f"{name}.input_layernorm", hidden) for name in names),
            builder.norm(f"{builder.root}.norm", hidden),
        )

    def __call__(self, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        residual = self._embedding.embed(inputs.tokens, inputs.embeddings)
        x = self._first_norm(residual)
        layers = zip(
            self._layers, self._middle_norms, self._next_norms, self._cache_slices, strict=True
        )
        for index, ((mix, feed_forward), middle_norm, next_norm, own) in enumerate(layers):
            x = mix(x, inputs, caches[own])
            if own is self._cache_slices[-1]:  # No later layer looks at the other tokens.
                x, residual = (self._select(y, inputs) for y in (x, residual))
            x = feed_forward(middle_norm.of_sum(self._all_reduce(x), residual))
            if index < self._image_layers:
                self._backend.add_embeddings(residual, inputs, 1 + index)
            x = next_norm.of_sum(self._all_reduce(x), residual)
        return self._head.logits(x)
