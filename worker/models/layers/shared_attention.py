"""Gemma 4's attention, in which a layer may take its keys and values from an earlier one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms, ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.config.parallel import head_share
from tailrace.worker.models.layers.builder import Builder, Projection

KeysAndValues = dict[int, tuple[Tensor, Tensor]]
"""Of a step's tokens, by the index of the layer that made them. The keys have had no norm yet."""


class SharedAttention:
    """A layer's self-attention, with a norm on every head, over the cache of layer `source`.

    A layer that is not its own source appends that layer's keys and values again, which changes
    nothing. It costs little beside the queries' norm and RoPE, and needs no kernel of its own.
    """

    def __init__(
        self,
        builder: Builder,
        index: int,
        source: int,
        *,
        lends: bool,
        bias: bool,
        keys_as_values: bool,
    ) -> None:
        """`lends` says whether this layer is the source of a later one."""
        config, ranks = builder.config, builder.ranks
        hidden, shape, rope = config.hidden_size, config.attention(index), config.layer_rope(index)
        name, source_name = (f"{builder.layer_names[i]}.self_attn" for i in (index, source))
        width, order = shape.head_dim, rope.order(shape.head_dim)

        def projection(kind: str, heads: int, *, turns: bool) -> Projection:
            whole = Projection(f"{name}.{kind}_proj", heads * width, hidden, bias=bias)
            if turns:
                whole = replace(whole, rows=(torch.arange(heads)[:, None] * width + order).ravel())
            return whole.share(ranks, heads)

        parts = [projection("q", shape.heads, turns=True)]
        if source == index:
            parts.append(projection("k", shape.kv_heads, turns=True))
            parts.append(projection("k" if keys_as_values else "v", shape.kv_heads, turns=False))
        else:  # Some checkpoints store these, which transformers ignores too.
            builder.skip_modules(*(f"{name}.{x}" for x in ("k_proj", "v_proj", "k_norm")))
        self._source, self._lends = source, lends
        self._head_dim = width
        counts = (shape.heads, shape.kv_heads, shape.kv_heads)[: len(parts)]
        self._heads = [len(head_share(ranks, count)) for count in counts]
        self._qkv = builder.linear(*parts)
        own = head_share(ranks, shape.heads, width)
        self._output = builder.linear(
            Projection(f"{name}.o_proj", hidden, shape.heads * width, bias=bias, columns=own)
        )
        self._value_norm = builder.plain_norm(width)
        q_norm, k_norm = (
            builder.norm(x, width).weight[order]
            for x in (f"{name}.q_norm", f"{source_name}.k_norm")
        )
        norms = HeadNorms(q_norm, k_norm, config.rms_norm_eps)
        weights = AttentionWeights(builder.rope_table(rope, shape), norms=norms)
        self._attend = builder.attention(shape, weights)

    def __call__(
        self, x: Tensor, inputs: ModelInputs, caches: Sequence[Cache], shared: KeysAndValues
    ) -> Tensor:
        heads = self._qkv(x).view(-1, sum(self._heads), self._head_dim)
        q, *own = heads.split_with_sizes(self._heads, dim=1)
        k, v = (own[0], self._value_norm(own[1])) if own else shared[self._source]
        if self._lends:
            shared[self._source] = k, v
        return self._output(self._attend(q, k, v, inputs, caches[self._source]))
