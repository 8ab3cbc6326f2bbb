"""A decoder with hyper-connections: several residual streams in place of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import HyperConnection, ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import Mixer, cache_slices


class Streams(NamedTuple):
    """How many there are, and the constants of `HyperConnection`."""

    number: int
    eps: float
    iterations: int


class _Reader:
    """Gives a block its normalised input, and the mixing that takes in its output."""

    def __init__(
        self, builder: Builder, streams: Streams, name: str, norm: str, *, writes: bool = True
    ) -> None:
        """The output head never `writes`. It has only the first logits, and the rest are zeros."""
        config, count = builder.config, streams.number
        widths = [count, count, count * count] if writes else [count]
        stored, missing = sum(widths), count * (count + 2) - sum(widths)
        weight = builder.constant(f"{name}fn", stored, count * config.hidden_size)
        scales = builder.constant(f"{name}scale", len(widths))
        scale = torch.cat([x.expand(width) for x, width in zip(scales, widths, strict=True)])
        constants = scale, builder.constant(f"{name}base", stored)
        scale, bias = (functional.pad(x, (0, missing)) for x in constants)
        self._backend = builder.backend
        self._project = builder.backend.float32_linear(functional.pad(weight, (0, 0, 0, missing)))
        self._connection = HyperConnection(
            scale, bias, config.rms_norm_eps, streams.eps, streams.iterations
        )
        self._norm = builder.norm(norm, config.hidden_size)

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        products = self._project(streams.flatten(1))
        x, mixing = self._backend.collapse_streams(streams, products, self._connection)
        return self._norm(x), mixing


class HyperDecoder:
    """As `TransformerDecoder`, with streams. A feed-forward layer also takes the token ids."""

    def __init__(
        self,
        builder: Builder,
        streams: Streams,
        layer: Callable[[str, int], tuple[Mixer, Callable[[Tensor, Tensor], Tensor]]],
    ) -> None:
        self._backend = builder.backend
        self._count = streams.number
        self._select = builder.row_selector()
        self._all_reduce = builder.all_reduce
        self._cache_slices = cache_slices(builder.config)
        # First, so that the copy made while packing the largest tensor is not the memory's peak.
        self._embedding, self._head = builder.vocabularies()
        self._layers = [
            (
                _Reader(builder, streams, f"{name}.attn_hc.", f"{name}.input_layernorm"),
                _Reader(builder, streams, f"{name}.ffn_hc.", f"{name}.post_attention_layernorm"),
                *layer(name, index),
            )
            for index, name in enumerate(builder.layer_names)
        ]
        root = builder.root
        self._last = _Reader(builder, streams, f"{root}.hc_head.hc_", f"{root}.norm", writes=False)

    def __call__(self, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        expand = self._backend.expand_streams
        x = self._embedding.embed(inputs.tokens, inputs.embeddings)
        streams = self._backend.join_columns([x] * self._count).view(-1, self._count, x.shape[1])
        for layer, own in zip(self._layers, self._cache_slices, strict=True):
            read, read_again, mix, feed_forward = layer
            x, mixing = read(streams)
            streams = expand(self._all_reduce(mix(x, inputs, caches[own])), streams, mixing)
            x, mixing = read_again(streams)
            streams = expand(self._all_reduce(feed_forward(x, inputs.tokens)), streams, mixing)
        x, _ = self._last(self._select(streams, inputs))
        return self._head.logits(x)
