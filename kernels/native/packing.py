"""Lays weights out as csrc/ops/product.h reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.native.calls import FORMATS, Call, Machine, Op
from tailrace.kernels.native.checks import constant
from tailrace.kernels.packed import Matrix, Packed

_LANE_BYTES = 4


class Layout(NamedTuple):
    """Of `parts` matrices, each `[outputs, inputs]`, that take equal shares of every panel."""

    machine: Machine
    outputs: int
    inputs: int
    parts: int = 1

    @property
    def share(self) -> int:
        return self.machine.panel_width // self.parts

    @property
    def panels(self) -> int:
        return -(-self.outputs // self.share)

    @property
    def columns(self) -> int:
        return self.panels * self.machine.panel_width

    @property
    def nbytes(self) -> int:
        steps = -(-self.inputs * self.machine.dtype.itemsize // _LANE_BYTES)
        return self.columns * steps * _LANE_BYTES

    def view(self, memory: Tensor) -> Tensor:
        """Turns a last axis of `nbytes` bytes into panels."""
        return torch.unflatten(memory.view(self.machine.dtype), -1, (self.panels, -1))

    def pack(self, packed: Tensor, matrices: Sequence[Matrix]) -> None:
        """Takes any strides, device and floating dtype. The padding must be zero already."""
        for part, given in enumerate(matrices):
            given = given.unpack() if isinstance(given, Packed) else given
            matrix = given.cpu() if given.dtype in FORMATS else given.cpu().float()
            parameters = (FORMATS.index(matrix.dtype), part * self.share, self.share)
            self.machine.run_now(Call(Op.PACK, [packed, matrix[..., None]], (), parameters))

    def pack_bias(self, biases: Sequence[Tensor]) -> Tensor:
        padded = torch.zeros(self.parts, self.panels * self.share, dtype=torch.float32)
        for row, bias in zip(padded, biases, strict=True):
            row[: self.outputs] = constant("bias", bias, self.outputs)
        return padded.view(self.parts, self.panels, self.share).transpose(0, 1).flatten()


def layout_of(machine: Machine, matrices: Sequence[Matrix]) -> Layout:
    shape = matrices[0].shape
    if len(shape) != 2 or 0 in shape or any(matrix.shape != shape for matrix in matrices):
        shapes = " and ".join(str(list(matrix.shape)) for matrix in matrices)
        raise ValueError(f"the native kernels cannot pack weights of shape {shapes}")
    return Layout(machine, shape[0], shape[1], len(matrices))
