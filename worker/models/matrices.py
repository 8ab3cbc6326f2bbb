"""Reads a checkpoint's matrices, in the format in which a back end is to keep them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from tailrace.kernels.interface import Backend
from tailrace.kernels.packed import Matrix, Packed, Packing
from tailrace.kernels.quantise import PACKINGS, Scheme, quantise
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

    def read(self, name: str, outputs: int, inputs: int) -> Matrix:
        """On the back end's device."""
        shape, backend = (outputs, inputs), self.backend
        if (packing := self.packing) is None:
            return self.weights.read(name, shape).to(backend.device, backend.dtype)
        self.weights.check(name, shape)  # Before a wrong config can size the result.
        packed = Packed.empty(packing, outputs, inputs, backend.device)
        step = max(_READ_AT_ONCE // inputs, 1)
        for first in range(0, outputs, step):
            rows = range(first, min(first + step, outputs))
            packed[first : rows.stop].copy_(self.round(self.weights.read_rows(name, shape, rows)))
        return packed

    def round(self, weight: Tensor) -> Matrix:
        """For a matrix that is not stored as one. With no scheme, it stays as and where it is."""
        if self.scheme is None:
            return weight
        return quantise(weight.to(self.backend.device), self.scheme)
