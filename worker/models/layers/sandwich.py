"""Gemma's decoder, which has a norm after each part of a layer as well as before it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.layers.builder import Builder, Projection
from tailrace.worker.models.layers.shared_attention import KeysAndValues


class SandwichParts(NamedTuple):
    """What a family puts between a layer's norms."""

    # Takes the caches of all layers, and what earlier ones have left for later ones in this pass.
    attention: Callable[[Tensor, ModelInputs, Sequence[Cache], KeysAndValues], Tensor]
    # Takes the residual after its norm and before it. The result is whole, on every rank.
    feed_forward: Callable[[Tensor, Tensor], Tensor]
    scale: Tensor | None = None  # Of the residual, at the layer's end.


class PerLayerEmbeddings:
    """A small embedding of each token for each layer, which gates a last part of that layer.

    It is the sum of a table's row and a projection of the token's usual embedding.
    """

    def __init__(self, builder: Builder, width: int, tokens: int, image_token: int) -> None:
        """The tokens of an image take the row of `image_token`."""
        config, root = builder.config, builder.root
        hidden, layers = config.hidden_size, config.num_hidden_layers
        self._backend = builder.backend
        self._shape = -1, layers, width
        self._image_token = image_token
        self._table = builder.table(f"{root}.embed_tokens_per_layer.weight", layers * width, tokens)
        self._project = builder.linear(
            Projection(f"{root}.per_layer_model_projection", layers * width, hidden)
        )
        self._norm = builder.norm(f"{root}.per_layer_projection_norm", width)
        self._layers = [
            (
                builder.linear(Projection(f"{name}.per_layer_input_gate", width, hidden)),
                builder.linear(Projection(f"{name}.per_layer_projection", hidden, width)),
                builder.norm(f"{name}.post_per_layer_input_norm", hidden),
            )
            for name in builder.layer_names
        ]

    def embed(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """`[tokens, layers, width]`, given the usual embeddings before they are scaled.

        transformers scales them, and then divides their projection by the same number.
        """
        backend, ids = self._backend, self._backend.blank(tokens)
        backend.collective(self._without_images, ids, tokens)
        rows = backend.scale(self._table.embed(ids), self._shape[-1] ** 0.5).view(self._shape)
        projected = self._norm(self._project(embedded).view(self._shape))
        return backend.scale(backend.add(rows, projected), 0.5**0.5)

    def __call__(self, index: int, residual: Tensor, embeddings: Tensor) -> Tensor:
        gate, project, norm = self._layers[index]
        return norm(project(self._backend.gate(embeddings[:, index], gate(residual), "gelu_tanh")))

    def _without_images(self, ids: Tensor, tokens: Tensor) -> None:
        torch.clamp(tokens, min=0, out=ids).masked_fill_(tokens < 0, self._image_token)


class _Layer:
    def __init__(self, builder: Builder, name: str, parts: SandwichParts) -> None:
        self.attention, self.feed_forward, self.scale = parts
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            builder.norm(f"{name}.{place}_layernorm", builder.config.hidden_size)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )


class SandwichDecoder:
    """A transformer of such layers. `layer` builds the parts of one, given its name and index.

    Embeddings are multiplied by the root of their width, those of images included.
    """

    def __init__(
        self,
        builder: Builder,
        layer: Callable[[str, int], SandwichParts],
        logit_cap: float | None,
        per_layer: PerLayerEmbeddings | None = None,
    ) -> None:
        self._backend = builder.backend
        self._select = builder.row_selector()
        self._all_reduce = builder.all_reduce
        self._embedding, self._head = builder.vocabularies()
        self._embedding_scale = builder.config.hidden_size**0.5
        self._layers = [
            _Layer(builder, name, layer(name, index))
            for index, name in enumerate(builder.layer_names)
        ]
        self._per_layer = per_layer
        self._norm = builder.norm(f"{builder.root}.norm", builder.config.hidden_size)
        self._logit_cap = logit_cap

    def __call__(self, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        backend, per_layer = self._backend, self._per_layer
        embedded = self._embedding.embed(inputs.tokens, inputs.embeddings)
        own = per_layer.embed(inputs.tokens, embedded) if per_layer else None
        residual = backend.scale(embedded, self._embedding_scale)
        shared: KeysAndValues = {}
        for index, layer in enumerate(self._layers):
            x = layer.attention(layer.before_attention(residual), inputs, caches, shared)
            if layer is self._layers[-1]:  # No later layer looks at the other tokens.
                x, residual = (self._select(y, inputs) for y in (x, residual))
                own = None if own is None else self._select(own, inputs)
            x = layer.before_mlp.of_sum(layer.after_attention(self._all_reduce(x)), residual)
            residual = backend.add(residual, layer.after_mlp(layer.feed_forward(x, residual)))
            if per_layer and own is not None:
                residual = backend.add(residual, per_layer(index, residual, own))
            if layer.scale is not None:
                residual = backend.scale(residual, layer.scale)
        logits = self._head.logits(self._norm(residual))
        return backend.soft_cap(logits, self._logit_cap) if self._logit_cap else logits
