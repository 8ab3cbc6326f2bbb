"""Reads a checkpoint's matrices, in the format in which a back end is to keep them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailrace.kernels.interface import Backend
from tailrace.kernels.packed import Matrix, Packed, Packing
from tailrace.kernels.quantise import PACKINGS, Scheme, quantize_matrix
from tailrace.worker.models.linears import Weight
from tailrace.worker.models.quantised.columns import cut
from tailrace.worker.models.weights import Weights

_READ_AT_ONCE = 1 << 22  # Weights. A vocabulary read whole would take gigabytes.


@dataclass(frozen=True)
class MatrixReader:
    weights: Weights
    backend: Backend
    scheme: Scheme | None = None  # For the plain ones. Those that are packed stay as they are.

    @property
    def packing(self) -> Packing | None:
        return None if self.scheme is None else PACKINGS[self.scheme]

    @property
    def exact(self) -> MatrixReader:
        """For small matrices whose errors grow: a router's pick other experts."""
        return replace(self, scheme=None)

    @property
    def of_vocabulary(self) -> MatrixReader:
        """No later layer averages out the errors of the output head, so it keeps 8 bits."""
        return self if self.scheme is None else replace(self, scheme="int8")

    def nbytes(self, weights: int) -> int:
        """Of that many plain weights, without any padding."""
        if (packing := self.packing) is None:
            return weights * self.backend.dtype.itemsize
        return packing.nbytes(1, weights)

    def read(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: range | Tensor | None = None,
        columns: range | None = None,
    ) -> Weight:
        """Of `[outputs, inputs]` as stored, only that part, on the back end's device."""
        shape, backend = (outputs, inputs), self.backend
        self.weights.check(name, shape)  # Before a wrong config can size the result.
        rows = range(outputs) if rows is None else rows
        rows = torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        columns = range(inputs) if columns is None else columns
        if stored := self.weights.packed.get(name):
            span = range(int(rows.min()), int(rows.max()) + 1) if len(rows) else range(1)
            weight = stored.read(span)
            if not torch.equal(rows, torch.arange(span.start, span.stop)):
                weight = weight[rows - span.start]
            return cut(weight, columns).to(backend.device)
        if (packing := self.packing) is not None:
            # Rows are rounded whole, so that the values do not depend on how they are cut.
            packed = Packed.empty(packing, len(rows), inputs, backend.device)
            for place, part in self._parts(name, shape, rows):
                packed[place].copy_(self.round(part))
            return cut(packed, columns)
        plain = torch.empty(len(rows), len(columns), dtype=backend.dtype, device=backend.device)
        for place, part in self._parts(name, shape, rows):
            plain[place] = part[:, columns.start : columns.stop]
        return plain

    def round(self, weight: Tensor) -> Matrix:
        """For a matrix that is not stored as one. With no scheme, it stays as and where it is."""
        if self.scheme is None:
            return weight
        return quantize_matrix(weight.to(self.backend.device), self.scheme)

    def _parts(
        self, name: str, shape: tuple[int, int], rows: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Neighbouring rows of a plain matrix, a few at a time, and their place among `rows`."""
        first = 0
        for run in rows.tensor_split((rows.diff() != 1).nonzero().flatten() + 1):
            for skipped in range(0, len(run), step := max(_READ_AT_ONCE // shape[1], 1)):
                start, count = int(run[skipped]), min(step, len(run) - skipped)
                part = self.weights.read_rows(name, shape, range(start, start + count))
                yield slice(first, first + count), part
                first += count
