"""Reads one expert at a time, from each of the layouts in which checkpoints store them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from tailrace.kernels.experts import Expert, ExpertShape
from tailrace.protocol.errors import SetupError
from tailrace.worker.models import mxfp4
from tailrace.worker.models.matrices import Matrices
from tailrace.worker.models.weights import Weights

_Reader = Callable[[int], Tensor]  # Takes an expert's number.


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to routed experts."""
    return ".experts." in name


def expert_parameters(weights: Weights) -> int:
    return sum(count for name, count in weights.parameters.items() if is_expert(name))


class StoredExperts:
    """One layer's experts. Every tensor is checked at once, though some may be read much later."""

    def __init__(self, matrices: Matrices, name: str, shape: ExpertShape, count: int) -> None:
        self.shape = replace(shape, packing=matrices.packing)
        self.count = count
        self.tensors: set[str] = set()
        self._weights = matrices.weights
        self._round = matrices.round
        self._name = name
        self.read: Callable[[int], Expert]
        if shape.clamped:
            self.read = self._interleaved()
        elif f"{name}.gate_up_proj" in self._weights.stored:
            self.read = self._stacked()
        else:
            self.read = self._separate()

    def _separate(self) -> Callable[[int], Expert]:
        hidden, inner = self.shape.hidden, self.shape.inner
        sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        experts = [
            [self._tensor(f"{index}.{part}_proj.weight", *size) for part, size in sizes.items()]
            for index in range(self.count)
        ]

        def read(index: int) -> Expert:
            gate, up, down = experts[index]
            return Expert(self._round(gate()), self._round(up()), self._round(down()))

        return read

    def _stacked(self) -> Callable[[int], Expert]:
        hidden, inner = self.shape.hidden, self.shape.inner
        gate_up = self._stack("gate_up_proj", 2 * inner, hidden)
        down = self._stack("down_proj", hidden, inner)

        def read(index: int) -> Expert:
            both = self._round(gate_up(index))
            return Expert(both[:inner], both[inner:], self._round(down(index)))

        return read

    def _interleaved(self) -> Callable[[int], Expert]:
        """gpt-oss: the gate has the even outputs of one matrix, and all have biases."""
        hidden, inner = self.shape.hidden, self.shape.inner
        packed = f"{self._name}.gate_up_proj{mxfp4.BLOCKS}" in self._weights.stored
        matrix = self._packed if packed else self._transposed
        gate_up = matrix("gate_up_proj", 2 * inner, hidden)
        down = matrix("down_proj", hidden, inner)
        gate_up_bias = self._stack("gate_up_proj_bias", 2 * inner)
        down_bias = self._stack("down_proj_bias", hidden)

        def read(index: int) -> Expert:
            both, bias = self._round(gate_up(index)), gate_up_bias(index)
            biases = bias[0::2], bias[1::2], down_bias(index)
            return Expert(both[0::2], both[1::2], self._round(down(index)), biases)

        return read

    def _transposed(self, part: str, outputs: int, inputs: int) -> _Reader:
        stack = self._stack(part, inputs, outputs)
        return lambda index: stack(index).T

    def _packed(self, part: str, outputs: int, inputs: int) -> _Reader:
        if inputs % mxfp4.BLOCK:
            raise SetupError(
                f"MXFP4 cannot hold rows of {inputs}, which the config implies for "
                f"{self._name}.{part}; check that config.json belongs to these weights"
            )
        size = outputs, inputs // mxfp4.BLOCK
        blocks = self._stack(part + mxfp4.BLOCKS, *size, mxfp4.BLOCK // 2)
        scales = self._stack(part + mxfp4.SCALES, *size)
        return lambda index: mxfp4.unpack(blocks(index), scales(index))

    def _stack(self, part: str, *size: int) -> _Reader:
        return self._tensor(part, self.count, *size)

    def _tensor(self, part: str, *size: int) -> Callable[..., Tensor]:
        name = f"{self._name}.{part}"
        self._weights.check(name, size)
        self.tensors.add(name)
        return partial(self._weights.read, name, size)
