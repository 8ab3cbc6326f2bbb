"""The room for adapters in a model's linear layers and in its head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend, EmbeddingTable, Forward, Linear, ModelInputs
from tailrace.kernels.interface.lora import LoraBank, LoraShape, LowRank
from tailrace.kernels.interface.state import Cache
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.adapters import HEAD, MERGE, AdapterWeights, module_key
from tailrace.worker.models.layers.linears import Projection


class LoraLimits(NamedTuple):
    """What a model has room for."""

    slots: int = 0
    rank: int = 0
    heads: int = 0  # The first so many slots can also hold a whole output head.
    modules: frozenset[str] | None = None  # Those that may be adapted. Unset, all.


class _AdaptedLayer(NamedTuple):
    bank: LoraBank
    parts: Sequence[Projection]


class AdapterLayers:
    """A model's `LoraBank`s. A `Builder` adds one to each layer that adapters may change.

    A rank holds the rows and columns of an adapter that it holds of the matrix, so its correction
    is completed along with its product.
    """

    def __init__(self, limits: LoraLimits | None = None) -> None:
        self.limits = limits or LoraLimits()
        # Call it with a slot and an adapter. With several ranks, it is made to reach them all.
        self.load: Callable[[int, AdapterWeights], None] = self.load_share
        self._layers: list[_AdaptedLayer] = []
        self._head: _AdaptedLayer | None = None
        self._head_shape = (0, 0)
        # Of the forward pass that is running.
        self._slots = torch.empty(0)
        self._rows: Tensor | None = None

    def covers(self, *parts: Projection) -> bool:
        slots, rank, _, modules = self.limits
        is_named = modules is None or any(module_key(part.name) in modules for part in parts)
        return slots > 0 and rank > 0 and is_named

    def linear(self, backend: Backend, product: Linear, parts: Sequence[Projection]) -> Linear:
        if not self.covers(*parts):
            return product
        self._layers.append(
            layer := _adapted_layer(backend, parts, self.limits.rank, self.limits.slots)
        )
        return self._corrected(product, layer.bank)

    def head(self, backend: Backend, table: EmbeddingTable, part: Projection) -> EmbeddingTable:
        """A head that an adapter has saved comes first, as its `lora_B` may add to that."""
        logits: Linear = table.logits
        self._head_shape = part.outputs, part.inputs
        if self.limits.heads:
            self._head = _adapted_layer(backend, [part], None, self.limits.heads)
            logits = self._corrected(logits, self._head.bank)
        elif not self.covers(part):
            return table
        return _AdaptedHead(table, self.linear(backend, logits, [part]))

    def around(self, forward: Forward) -> Forward:
        def adapted(inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
            assert inputs.adapters is not None
            self._slots, self._rows = inputs.adapters, None
            return forward(inputs, caches)

        return adapted if self.limits.slots else forward

    def narrow(self, rows: Tensor) -> None:
        """From here on, the pass's activations have only these rows."""
        self._rows = rows if self.limits.slots else None

    def check(self, adapter: AdapterWeights) -> None:
        """Fails unless all of it can be applied."""
        parts = {module_key(part.name): part for layer in self._layers for part in layer.parts}
        if adapter.rank > self.limits.rank:
            raise SetupError(
                f"Its rank is {adapter.rank}, and this worker has room for {self.limits.rank}; "
                f"start it with --max-lora-rank {adapter.rank}"
            )
        shapes = [] if adapter.head is None else [(HEAD, adapter.head.shape, self._head_shape)]
        for name, (down, up) in adapter.modules.items():
            if (part := parts.get(name)) is None:
                raise SetupError(
                    f"It adapts {name}, which is not a dense layer of this model's decoder; serve "
                    f"it on the model that it was trained on, or {MERGE}"
                )
            assert up is not None
            found = torch.Size((up.shape[1], down.shape[1]))
            shapes.append((name, found, (part.outputs, part.inputs)))
        for name, found, wanted in shapes:
            if found != wanted:
                raise SetupError(
                    f"Its {name} is {list(found)}, and the model's is {list(wanted)}; serve it on "
                    f"the model that it was trained on, or {MERGE}"
                )

    def load_share(self, slot: int, adapter: AdapterWeights) -> None:
        """Of one that has passed `check`."""
        for bank, parts in self._layers:
            bank.load(slot, [_cut(adapter.modules.get(module_key(x.name)), x) for x in parts])
        if self._head is not None and slot < self.limits.heads:
            bank, (part,) = self._head
            bank.load(slot, [None if adapter.head is None else LowRank(adapter.head[_rows(part)])])

    def _corrected(self, product: Linear, bank: LoraBank) -> Linear:
        def corrected(x: Tensor) -> Tensor:
            bank(out := product(x), x, self._slots, self._rows)
            return out

        return corrected


@dataclass(frozen=True)
class _AdaptedHead:
    table: EmbeddingTable
    project: Linear

    @property
    def precision(self) -> torch.dtype:
        return self.table.precision

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        return self.table.embed(tokens, embeddings)

    def logits(self, x: Tensor) -> Tensor:
        return self.project(x)


def _adapted_layer(
    backend: Backend, parts: Sequence[Projection], rank: int | None, slots: int
) -> _AdaptedLayer:
    columns = parts[0].columns
    widths = tuple(part.outputs if part.rows is None else len(part.rows) for part in parts)
    inputs = parts[0].inputs if columns is None else len(columns)
    return _AdaptedLayer(backend.lora_bank(LoraShape(inputs, widths, rank, slots)), parts)


def _cut(whole: LowRank | None, part: Projection) -> LowRank | None:
    if whole is None or whole.up is None:
        return None
    columns = part.columns or range(part.inputs)
    return LowRank(whole.down[:, columns.start : columns.stop], whole.up[:, _rows(part)])


def _rows(part: Projection) -> slice | Tensor:
    rows = range(part.outputs) if part.rows is None else part.rows
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows
