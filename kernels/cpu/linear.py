"""A bank of experts. A slot is the packed gate and up matrices, the down one, and any biases."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tailrace.kernels.experts import Expert, ExpertShape
from tailrace.kernels.native.calls import KernelCall, KernelRunner, Op, encode_packing
from tailrace.kernels.native.checks import check
from tailrace.kernels.native.memory import reserve
from tailrace.kernels.native.packing import PanelLayout, check_packing
from tailrace.kernels.packed import packing_of

_UNCLAMPED = (math.nan, math.nan)


def slot_bytes(machine: KernelRunner, shape: ExpertShape) -> int:
    return sum(_part_bytes(machine, shape))


class CpuExpertBank:
    def __init__(self, machine: KernelRunner, shape: ExpertShape, slots: int) -> None:
        self._machine = machine
        self._shape = shape
        self._slots = slots
        self._layouts = _layouts(machine, shape)
        self._packing = encode_packing(shape.packing)
        sizes = _part_bytes(machine, shape)
        memory = reserve(slots * sum(sizes), huge_pages=True).view(slots, sum(sizes))
        gated, down, *biases = memory.split_with_sizes(sizes, dim=1)
        self._weights = [self._layouts[0].view(gated), self._layouts[1].view(down)]
        self._biases = [bias.view(torch.float32) for bias in biases]

    def load(self, slot: int, expert: Expert) -> None:
        self._check(slot, expert)
        gated, down = self._layouts
        if expert.biases is not None:
            biases = [bias.to("cpu", self._machine.dtype) for bias in expert.biases]
            packed = gated.pack_bias(biases[:2]), down.pack_bias(biases[2:])
            with torch.inference_mode():  # The bank may have been made in that mode.
                self._biases[0][slot], self._biases[1][slot] = packed
        gated.pack(self._weights[0][slot], [expert.gate, expert.up])
        down.pack(self._weights[1][slot], [expert.down])

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        shape = self._shape
        check("x", x, (None, shape.hidden))
        check("slots", slots, (len(x), None), torch.int32)
        if out is None:
            out = self._machine.output(*slots.shape, shape.hidden)
        check("out", out, (*slots.shape, shape.hidden))
        gated_bias, down_bias = self._biases or (None, None)
        fixed = [self._weights[0], gated_bias, self._weights[1], down_bias]
        parameters = (self._packing, shape.inner, *(shape.clamped or _UNCLAMPED))
        self._machine.submit(KernelCall(Op.EXPERTS, [out, x, slots], fixed, parameters))
        return out

    def _check(self, slot: int, expert: Expert) -> None:
        shape = self._shape
        if not 0 <= slot < self._slots:
            raise ValueError(f"expert slot {slot} is out of range; there are {self._slots}")
        wide = [shape.inner, shape.hidden]
        for name, matrix, size in (
            ("gate", expert.gate, wide),
            ("up", expert.up, wide),
            ("down", expert.down, wide[::-1]),
        ):
            if list(matrix.shape) != size:
                raise ValueError(f"{name} must be {size}, not {list(matrix.shape)}")
            if packing_of(matrix) != shape.packing:
                raise ValueError(f"{name} must have the bank's packing, {shape.packing}")
        if (expert.biases is not None) != shape.bias:
            raise ValueError(
                f"an expert of this bank must have {'' if shape.bias else 'no '}biases"
            )


def _layouts(machine: KernelRunner, shape: ExpertShape) -> tuple[PanelLayout, PanelLayout]:
    if min(shape.hidden, shape.inner) < 1:
        raise ValueError(f"the native kernels cannot serve {shape}")
    check_packing(shape.packing)
    gated = PanelLayout(machine, shape.inner, shape.hidden, shape.packing, parts=2)
    return gated, PanelLayout(machine, shape.hidden, shape.inner, shape.packing)


def _part_bytes(machine: KernelRunner, shape: ExpertShape) -> list[int]:
    layouts = _layouts(machine, shape)
    biases = [layout.columns * torch.float32.itemsize for layout in layouts if shape.bias]
    return [layout.nbytes for layout in layouts] + biases
