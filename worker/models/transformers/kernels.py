"""The calls of a traced model that a back end runs. Each takes and gives `[tokens, width]`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import (
    AttentionWeights,
    Backend,
    EmbeddingTable,
    Linear,
    ModelInputs,
)
from tailrace.kernels.interface.state import Cache, PagedKV

Bound = Callable[..., Tensor]
"""Takes the `ModelInputs`, the caches, and then the kernel's own inputs."""

MixExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens, the experts that they picked (int32), and the picks' weights (float32)."""


class Part(NamedTuple):
    """Some outputs of the matrix that is a parameter of the model."""

    name: str
    rows: range
    bias: Tensor | None = None
    transposed: bool = False  # The parameter has a row for each input.


class ExpertLayer(NamedTuple):
    """A module of routed experts, whose parameters are stacks of matrices."""

    name: str
    first: str  # The parameter that `activate` follows. `down_proj` comes after it.
    activate: Callable[[Tensor], Tensor]
    transposed: bool
    biased: bool = False


class Layers(Protocol):
    """Makes a model's layers from the names of their parameters."""

    @property
    def backend(self) -> Backend: ...

    def linear(self, parts: Sequence[Part]) -> Linear:
        """The parts' outputs lie side by side."""

    def gated_linear(self, gate: Part, up: Part) -> Linear: ...

    def table(self, name: str) -> EmbeddingTable: ...

    def experts(self, layer: ExpertLayer) -> MixExperts: ...

    def tensor(self, name: str) -> Tensor:
        """A whole parameter on the CPU, for a model that does more than multiply by it."""


class Kernel(ABC):
    """An operation of the back end, whose matrices are not loaded yet."""

    overwrites = 0  # So many of its first inputs.

    @abstractmethod
    def bind(self, layers: Layers) -> Bound: ...


def _stateless(function: Callable[..., Tensor]) -> Bound:
    return lambda _, __, *operands: function(*operands)


@dataclass(frozen=True)
class EmbedTokens(Kernel):
    """The rows of an embedding table, by token id."""

    name: str

    def bind(self, layers: Layers) -> Bound:
        table = layers.table(self.name)
        return _stateless(lambda ids: table.embed(ids[:, 0]))


@dataclass(frozen=True)
class Head(Kernel):
    """The product that gives float32 logits. From here on there are only the rows wanted."""

    part: Part

    def bind(self, layers: Layers) -> Bound:
        backend, table, bias = layers.backend, layers.table(self.part.name), self.part.bias
        shift = None if bias is None else bias.to(backend.device, torch.float32)
        scale = None if shift is None else torch.ones_like(shift)

        def run(inputs: ModelInputs, _: Sequence[Cache], x: Tensor) -> Tensor:
            logits = table.logits(backend.select(x, inputs.rows))
            return logits if scale is None else backend.affine(logits, scale, shift)

        return run


@dataclass(frozen=True)
class Product(Kernel):
    """Has an output for each part."""

    parts: tuple[Part, ...]

    def bind(self, layers: Layers) -> Bound:
        return _stateless(layers.linear(self.parts))


@dataclass(frozen=True)
class GatedProduct(Kernel):
    """An MLP's `silu(gate(x)) * up(x)`."""

    gate: Part
    up: Part

    def bind(self, layers: Layers) -> Bound:
        return _stateless(layers.gated_linear(self.gate, self.up))


@dataclass(frozen=True)
class Experts(Kernel):
    """The routed experts of a layer, mixed by their weights."""

    layer: ExpertLayer

    def bind(self, layers: Layers) -> Bound:
        return _stateless(layers.experts(self.layer))


@dataclass(frozen=True)
class Add(Kernel):
    """The sum of two activations."""

    def bind(self, layers: Layers) -> Bound:
        return _stateless(layers.backend.add)


@dataclass(frozen=True)
class Scale(Kernel):
    """An activation times a constant."""

    factor: float

    def bind(self, layers: Layers) -> Bound:
        return _stateless(partial(layers.backend.scale, factor=self.factor))


@dataclass(frozen=True)
class Norm(Kernel):
    """An RMS norm of each run of a row that is as long as the weight."""

    weight: Tensor
    eps: float

    def bind(self, layers: Layers) -> Bound:
        backend, eps = layers.backend, self.eps
        weight = self.weight.to(backend.device)

        def run(x: Tensor) -> Tensor:
            heads = x if x.shape[1] == len(weight) else torch.unflatten(x, 1, (-1, len(weight)))
            return backend.rms_norm(heads, weight, eps)

        return _stateless(run)


@dataclass(frozen=True)
class Attend(Kernel):
    """Paged attention, after RoPE if there is a `table`."""

    shape: PagedKV
    cache: int
    sinks: Tensor | None = None
    table: Tensor | None = None
    by_place: bool = False  # The table has a row for each place, and not for each position.

    @property
    def overwrites(self) -> int:  # type: ignore[override]
        return 0 if self.table is None else 2

    def bind(self, layers: Layers) -> Bound:
        shape, index, device = self.shape, self.cache, layers.backend.device
        sinks = None if self.sinks is None else self.sinks.to(device, torch.float32)
        rotated = None
        if self.table is not None:
            pairs = self.table.shape[1] // 2
            axes = torch.zeros(pairs, dtype=torch.int64, device=device) if self.by_place else None
            weights = AttentionWeights(self.table, axes, sinks=sinks)
            rotated = layers.backend.attention(shape, weights)

        def run(inputs: ModelInputs, caches: Sequence[Cache], *operands: Tensor) -> Tensor:
            q, k, v = (torch.unflatten(x, 1, (-1, shape.head_dim)) for x in operands)
            if rotated is None:
                attended = inputs.plan.attend(q, k, v, caches[index], sinks)
            else:
                attended = rotated(q, k, v, inputs, caches[index])
            return torch.unflatten(attended, 1, (-1, shape.head_dim))  # Whole, and not a view.

        return run
