"""A decoder whose layers need not each be a mixer followed by a feed-forward layer."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from tailrace.kernels.interface.backend import ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.layers.decoder import FeedForward, Mixer, cache_slices


class Block(NamedTuple):
    """The name of a norm, and what follows it. Its output is added to the residual stream."""

    norm: str
    run: Mixer
    mixes: bool = True  # Whether a token's output depends on other tokens.

    @staticmethod
    def of_feed_forward(norm: str, layer: FeedForward) -> "Block":
        return Block(norm, lambda x, inputs, caches: layer(x), mixes=False)


class BlockStack:
    """A pre-norm decoder. `layer` builds any number of blocks, given a layer's name and index."""

    def __init__(
        self,
        builder: Builder,
        layer: Callable[[str, int], Iterable[Block]],
        embedding_scale: float = 1,
    ) -> None:
        config, slices = builder.config, cache_slices(builder.config)
        self._backend = builder.backend
        self._embedding_scale = embedding_scale
        self._select = builder.row_selector()
        self._all_reduce = builder.all_reduce
        self._embedding, self._head = builder.vocabularies()
        self._blocks = [
            (block, slices[index])
            for index, name in enumerate(builder.layer_names)
            for block in layer(name, index)
        ]
        self._last_mixer = max((i for i, (x, _) in enumerate(self._blocks) if x.mixes), default=0)
        norms = *(block.norm for block, _ in self._blocks), f"{builder.root}.norm"
        self._first_norm, *self._next_norms = (builder.norm(x, config.hidden_size) for x in norms)

    def __call__(self, inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        residual = self._embedding.embed(inputs.tokens, inputs.embeddings)
        if self._embedding_scale != 1:
            residual = self._backend.scale(residual, self._embedding_scale)
        x = self._first_norm(residual)
        for index, (block, own) in enumerate(self._blocks):
            x = block.run(x, inputs, caches[own])
            if index == self._last_mixer:  # No later block looks at the other tokens.
                x, residual = (self._select(y, inputs) for y in (x, residual))
            x = self._next_norms[index].of_sum(self._all_reduce(x), residual)
        return self._head.logits(x)
