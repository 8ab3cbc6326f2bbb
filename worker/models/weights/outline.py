"""Weights with names and shapes but no values, from which a model can be built as a trial."""

from __future__ import annotations

import torch
from torch import Tensor

from tailrace.kernels.interface.packed import Matrix, Packed, Scheme
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.weights.reader import MatrixReader, Weights

_META = torch.device("meta")


class WeightsOutline(Weights):
    """Makes every check that `Weights` makes, and reads nothing.

    Its tensors are all ones, and take no memory. Unlike those of the meta device, they have values
    for a family that looks at one.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.files, weights.packed.values(), weights.side_scheme)

    def is_zero(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.check(name, shape)
        return torch.ones(()).expand(shape)

    def read_indices(self, name: str, shape: tuple[int, ...], below: int) -> Tensor:
        self.check_indices(name, shape)
        return torch.zeros((), dtype=torch.int32).expand(shape)

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        return self.read(name, shape)[rows.start : rows.stop]


class OutlineReader(MatrixReader):
    """Its matrices lie on the meta device, each in the format that it would have."""

    @staticmethod
    def of(weights: Weights, scheme: Scheme | None) -> OutlineReader:
        backend = ReferenceBackend(torch.device("cpu"), torch.float32)
        outline = weights if isinstance(weights, WeightsOutline) else WeightsOutline(weights)
        return OutlineReader(outline, backend, scheme)

    def read(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: range | Tensor | None = None,
        columns: range | None = None,
    ) -> Matrix:
        self.weights.check(name, (outputs, inputs))
        shape = outputs if rows is None else len(rows), inputs if columns is None else len(columns)
        stored = self.weights.packed.get(name)
        if packing := stored.packing if stored else self.packing:
            return Packed.empty(packing, *shape, _META)
        return torch.empty(shape, device=_META)
