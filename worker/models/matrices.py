"""Reads a checkpoint's matrices, in the format in which a back end is to keep them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailrace.kernels.interface import Backend
from tailrace.kernels.packed import Matrix, Packed, Packing
from tailrace.kernels.quantise import PACKINGS, Scheme, quantise
from tailrace.worker.models.linears import Reordered, Weight
from tailrace.worker.models.weights import Weights

_READ_AT_ONCE = 1 << 22  # Weights. A vocabulary read whole would take gigabytes.


@dataclass(frozen=True)
class Matrices:
    weights: Weights
    backend: Backend
    scheme: Scheme | None = None

    @property
    def packing(self) -> Packing | None:
        return None if self.scheme is None else PACKINGS[self.scheme]

    @property
    def exact(self) -> Matrices:
        """For small matrices whose errors grow: a router's pick other experts."""
        return replace(self, scheme=None)

    @property
    def of_vocabulary(self) -> Matrices:
        """No later layer averages out the errors of the output head, so it keeps 8 bits."""
        return self if self.scheme is None else replace(self, scheme="int8")

    def nbytes(self, weights: int) -> int:
        """Of that many weights, without any padding."""
        if (packing := self.packing) is None:
            return weights * self.backend.dtype.itemsize
        return packing.nbytes(1, weights)

    def tensors(self, name: str) -> set[str]:
        """The stored tensors that make up the matrix `NAME.weight`, or only accompany it."""
        return {name}

    def read(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: Tensor | None = None,
        columns: range | None = None,
    ) -> Weight:
        """Of `[outputs, inputs]` as stored, only that part, on the back end's device."""
        shape, backend = (outputs, inputs), self.backend
        self.weights.check(name, shape)  # Before a wrong config can size the result.
        rows = torch.arange(outputs) if rows is None else rows
        columns = range(inputs) if columns is None else columns
        result: Matrix
        if (packing := self.packing) is None:
            result = torch.empty(
                len(rows), len(columns), dtype=backend.dtype, device=backend.device
            )
        else:
            result = Packed.empty(packing, len(rows), len(columns), backend.device)
        first = 0
        for run in _runs(rows, max(_READ_AT_ONCE // inputs, 1)):
            part = self.weights.read_rows(name, shape, run)[:, columns.start : columns.stop]
            result[first : first + len(run)].copy_(self.round(part))  # type: ignore[arg-type]
            first += len(run)
        return result

    def table(self, name: str, tokens: int, width: int, rows: Tensor | None = None) -> Matrix:
        """A vocabulary."""
        weight = self.of_vocabulary.read(name, tokens, width, rows)
        assert not isinstance(weight, Reordered)
        return weight

    def round(self, weight: Tensor) -> Matrix:
        """For a matrix that is not stored as one. With no scheme, it stays as and where it is."""
        if self.scheme is None:
            return weight
        return quantise(weight.to(self.backend.device), self.scheme)


def _runs(rows: Tensor, longest: int) -> Iterator[range]:
    """The same rows, in the same order."""
    breaks = (rows.diff() != 1).nonzero().flatten() + 1
    for run in rows.tensor_split(breaks):
        for part in run.split(longest) if len(run) else ():
            yield range(int(part[0]), int(part[-1]) + 1)
