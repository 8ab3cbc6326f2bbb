"""Weights in fewer bits, in a form that belongs to no back end. `Packed.unpack` defines them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Codes = Literal["int8", "int4"]

RUN = 16
"""The number of neighbouring codes that `Packing.max_norm` speaks of."""


class Coding(NamedTuple):
    bits: int
    encode: Callable[[Tensor], Tensor]  # From values that the codes hold exactly, to bytes.
    decode: Callable[[Tensor], Tensor]


def _to_nibbles(values: Tensor) -> Tensor:
    """Each is its value plus 8, and the first of a pair is the low half of the byte."""
    return torch.add(values[..., ::2], values[..., 1::2], alpha=16).add_(8 * 17).to(torch.uint8)


def _from_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).view(torch.int8) - 8


CODINGS: dict[Codes, Coding] = {
    "int8": Coding(8, lambda x: x.to(torch.int8).view(torch.uint8), lambda x: x.view(torch.int8)),
    "int4": Coding(4, _to_nibbles, _from_nibbles),
}


@dataclass(frozen=True)
class Packing:
    codes: Codes
    group: int  # Neighbouring inputs of one output that share a scale.
    scale_dtype: torch.dtype
    rounds_activations: bool  # Lets a back end round them to 8 bits, for integer products.
    # A promise about the Euclidean length of each `RUN` of codes, which bounds their products.
    max_norm: int | None = None

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)

    def code_bytes(self, inputs: int) -> int:
        """Of one row."""
        return self.groups(inputs) * self.group * CODINGS[self.codes].bits // 8

    def nbytes(self, outputs: int, inputs: int) -> int:
        scale_bytes = self.groups(inputs) * self.scale_dtype.itemsize
        return outputs * (self.code_bytes(inputs) + scale_bytes)


@dataclass(frozen=True)
class Packed:
    """An `[outputs, inputs]` matrix. Codes for zero fill up each row's last group."""

    packing: Packing
    inputs: int
    codes: Tensor  # `[outputs, bytes]`, uint8.
    scales: Tensor  # `[outputs, groups]`.

    def __post_init__(self) -> None:
        packing, outputs = self.packing, len(self.codes)
        for name, given, dtype, width in (
            ("codes", self.codes, torch.uint8, packing.code_bytes(self.inputs)),
            ("scales", self.scales, packing.scale_dtype, packing.groups(self.inputs)),
        ):
            if given.dtype != dtype or given.shape != (outputs, width):
                raise ValueError(
                    f"the {name} of a packed {list(self.shape)} matrix must be {dtype} "
                    f"{[outputs, width]}, not {given.dtype} {list(given.shape)}"
                )

    @staticmethod
    def empty(packing: Packing, outputs: int, inputs: int, device: torch.device) -> Packed:
        codes = torch.empty(outputs, packing.code_bytes(inputs), dtype=torch.uint8, device=device)
        scales = codes.new_empty(outputs, packing.groups(inputs), dtype=packing.scale_dtype)
        return Packed(packing, inputs, codes, scales)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.inputs))

    @property
    def nbytes(self) -> int:
        return self.packing.nbytes(len(self), self.inputs)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Packed:
        """A slice is a view, as of a tensor."""
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def to(self, device: torch.device) -> Packed:
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def copy_(self, other: Matrix) -> None:
        source = require_packing(other, self.packing)
        if source.shape != self.shape:
            raise ValueError(f"a matrix must be {list(self.shape)}, not {list(source.shape)}")
        self.codes.copy_(source.codes)
        self.scales.copy_(source.scales)

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each code's value times its group's scale."""
        values = CODINGS[self.packing.codes].decode(self.codes).float()
        groups = values.view(*self.scales.shape, self.packing.group).mul_(self.scales[..., None])
        return groups.flatten(1)[:, : self.inputs].to(dtype)


Matrix = Tensor | Packed


def packing_of(matrix: Matrix) -> Packing | None:
    return matrix.packing if isinstance(matrix, Packed) else None


def require_packing(matrix: Matrix, packing: Packing) -> Packed:
    if not isinstance(matrix, Packed) or matrix.packing != packing:
        raise ValueError(f"a matrix must have {packing}, not {packing_of(matrix) or 'no packing'}")
    return matrix


def require_plain(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Packed):
        raise ValueError(f"a matrix must have no packing, not {matrix.packing}")
    return matrix


def concatenate(matrices: Sequence[Matrix]) -> Matrix:
    """The rows of each in turn. All must be packed alike, or none."""
    first = matrices[0]
    if not isinstance(first, Packed):
        return torch.cat([require_plain(matrix) for matrix in matrices])
    parts = [require_packing(matrix, first.packing) for matrix in matrices]
    if any(part.inputs != first.inputs for part in parts):
        raise ValueError(f"cannot join rows of {[part.inputs for part in parts]} inputs")
    codes, scales = torch.cat([x.codes for x in parts]), torch.cat([x.scales for x in parts])
    return replace(first, codes=codes, scales=scales)
