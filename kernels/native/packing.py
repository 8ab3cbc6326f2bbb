"""Lays weights out as csrc/ops/product.h reads them, or codes.h or groups.h if they are packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.native.calls import (
    FORMATS,
    SCALE_FORMATS,
    KernelCall,
    KernelRunner,
    Op,
    encode_packing,
)
from tailrace.kernels.native.checks import constant
from tailrace.kernels.packed import GROUPS, Matrix, Packed, Packing, packing_of

_LANE_BYTES = 4


class PanelLayout(NamedTuple):
    """Of `parts` matrices, each `[outputs, inputs]`, that take equal shares of every panel."""

    machine: KernelRunner
    outputs: int
    inputs: int
    packing: Packing | None = None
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
        if self.packing is not None:
            return self.packing.nbytes(self.columns, self.inputs)
        steps = -(-self.inputs * self.machine.dtype.itemsize // _LANE_BYTES)
        return self.columns * steps * _LANE_BYTES

    def view(self, memory: Tensor) -> Tensor:
        """Turns a last axis of `nbytes` bytes into panels."""
        dtype = self.machine.dtype if self.packing is None else torch.uint8
        return torch.unflatten(memory.view(dtype), -1, (self.panels, -1))

    def pack(self, packed: Tensor, matrices: Sequence[Matrix]) -> None:
        """Takes any strides, device and floating dtype. The padding must be zero already."""
        for part, given in enumerate(matrices):
            place = (part * self.share, self.share)
            if isinstance(given, Packed):
                parts = (given.codes, given.scales, given.zeros, given.row_scales)
                operands = [packed, *(None if x is None else _as_bytes(x) for x in parts)]
                call = KernelCall(
                    Op.PACK_CODES, operands, (), (encode_packing(self.packing), *place)
                )
            else:
                matrix = given.cpu() if given.dtype in FORMATS else given.cpu().float()
                source = FORMATS.index(matrix.dtype)
                call = KernelCall(Op.PACK, [packed, matrix[..., None]], (), (source, *place))
            self.machine.run_now(call)

    def pack_bias(self, biases: Sequence[Tensor]) -> Tensor:
        padded = torch.zeros(self.parts, self.panels * self.share, dtype=torch.float32)
        for row, bias in zip(padded, biases, strict=True):
            row[: self.outputs] = constant("bias", bias, self.outputs)
        return padded.view(self.parts, self.panels, self.share).transpose(0, 1).flatten()


def layout_of(machine: KernelRunner, matrices: Sequence[Matrix]) -> PanelLayout:
    shape = matrices[0].shape
    if len(shape) != 2 or 0 in shape or any(matrix.shape != shape for matrix in matrices):
        shapes = " and ".join(str(list(matrix.shape)) for matrix in matrices)
        raise ValueError(f"the native kernels cannot pack weights of shape {shapes}")
    packing = packing_of(matrices[0])
    if any(packing_of(matrix) != packing for matrix in matrices):
        raise ValueError("a gate and the matrix that it gates must be packed alike")
    check_packing(packing)
    return PanelLayout(machine, shape[0], shape[1], packing, len(matrices))


def check_packing(packing: Packing | None) -> None:
    if packing is not None and (
        packing.group not in GROUPS
        or packing.scale_dtype not in SCALE_FORMATS
        or (packing.has_zeros and packing.codes not in ("int8", "int4"))
    ):
        raise ValueError(f"the native kernels cannot serve {packing}; use --kernels reference")


def _as_bytes(part: Tensor) -> Tensor:
    # Torch calls a single column contiguous whatever its stride, and then refuses to view it.
    flat = part.cpu().contiguous().as_strided((part.numel(),), (1,))
    return flat.view(torch.uint8).view(len(part), -1)
