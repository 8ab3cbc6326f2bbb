"""Dense layers, and the vocabulary."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.kernels.native.calls import KernelCall, KernelRunner, Op, encode_packing
from tailrace.kernels.native.checks import check
from tailrace.kernels.native.memory import WeightMemory
from tailrace.kernels.native.packing import layout_of
from tailrace.kernels.packed import Matrix


class CpuLinear:
    """Of one matrix, or of a gate and the matrix that it gates."""

    def __init__(
        self,
        machine: KernelRunner,
        memory: WeightMemory,
        matrices: Sequence[Matrix],
        bias: Tensor | None = None,
    ) -> None:
        self._machine = machine
        self._op = Op.LINEAR if len(matrices) == 1 else Op.GATED_LINEAR
        self._layout = layout_of(machine, matrices)
        self._packing = encode_packing(self._layout.packing)
        self._bias = None if bias is None else self._layout.pack_bias([bias])
        self._weights = self._layout.view(memory.take(self._layout.nbytes))
        self._layout.pack(self._weights, matrices)

    def __call__(self, x: Tensor) -> Tensor:
        check("x", x, (None, self._layout.inputs))
        out = self._machine.output(len(x), self._layout.outputs)
        fixed = [self._weights, self._bias]
        self._machine.submit(KernelCall(self._op, [out, x], fixed, (self._packing,)))
        return out


class CpuEmbedding(CpuLinear):
    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        size, width = self._layout.outputs, self._layout.inputs
        check("tokens", tokens, (None,), torch.int64)
        # A recording has only a stand-in, and the executor flattens each step's own.
        if embeddings is not None and self._machine.recording is None:
            embeddings = flat_embeddings(embeddings, width)
        out = self._machine.output(len(tokens), width)
        parameters = (self._packing, size)
        self._machine.submit(
            KernelCall(Op.EMBED, [out, tokens, embeddings], [self._weights], parameters)
        )
        return out

    def logits(self, x: Tensor) -> Tensor:
        return self(x)


def flat_embeddings(embeddings: Tensor, width: int) -> Tensor:
    check("embeddings", embeddings, (None, width))
    return embeddings.cpu().contiguous().view(-1)
