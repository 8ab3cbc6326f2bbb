"""The operations that carry state from one step to the next."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tailrace.kernels.cuda.attention import PlannedAttention
from tailrace.kernels.cuda.convolve import convolve
from tailrace.kernels.cuda.delta_choice import DeltaKernels, DeltaOperands
from tailrace.kernels.cuda.tables import SlotTables
from tailrace.kernels.interface import Convolution, Decay
from tailrace.kernels.state import Cache, State


@dataclass(frozen=True)
class CudaMetadata:
    attention: dict[State, PlannedAttention]
    slots: SlotTables
    delta: DeltaKernels
    resumes: bool  # Every span but a graph's padding has a source.

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, sinks: Tensor | None = None
    ) -> Tensor:
        return self.attention[cache.shape].run(q, k, v, cache.data, sinks)

    def convolve(self, x: Tensor, convolution: Convolution, cache: Cache) -> Tensor:
        return convolve(x, convolution, cache.data, self.slots)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, decay: Decay, cache: Cache
    ) -> Tensor:
        return self.delta.run(
            DeltaOperands(q, k, v, a, b, decay), cache.data, self.slots, self.resumes
        )
