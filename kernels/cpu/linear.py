"""The CPU's matrices: dense layers, the embedding table, and banks of experts.

Weights lie as csrc/ops/product.h reads them, or codes.h, groups.h or blocks.h if they are packed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cpu.calls import (
    FORMATS,
    SCALE_FORMATS,
    KernelCall,
    KernelRunner,
    Op,
    check,
    constant,
    encode_packing,
)
from tailrace.kernels.cpu.memory import WeightMemory, reserve
from tailrace.kernels.interface.blocks import BLOCK_TYPES
from tailrace.kernels.interface.experts import Expert, ExpertShape
from tailrace.kernels.interface.packed import BLOCK, GROUPS, Matrix, Packed, Packing, packing_of

_LANE_BYTES = 4
_PARTS = ("codes", "scales", "zeros", "row_scales", "minimums", "subscales")
_UNCLAMPED = (math.nan, math.nan, math.nan)


class PanelLayout(NamedTuple):
    """The layout of `parts` matrices of `[outputs, inputs]`, which share each panel equally."""

    runner: KernelRunner
    outputs: int
    inputs: int
    packing: Packing | None = None
    parts: int = 1

    @property
    def share(self) -> int:
        return self.runner.panel_width // self.parts

    @property
    def panels(self) -> int:
        return -(-self.outputs // self.share)

    @property
    def columns(self) -> int:
        return self.panels * self.runner.panel_width

    @property
    def nbytes(self) -> int:
        if self.packing is not None:
            return self.packing.nbytes(self.columns, self.inputs)
        steps = -(-self.inputs * self.runner.dtype.itemsize // _LANE_BYTES)
        return self.columns * steps * _LANE_BYTES

    def view(self, memory: Tensor) -> Tensor:
        """Turns a last axis of `nbytes` bytes into panels."""
        dtype = self.runner.dtype if self.packing is None else torch.uint8
        return torch.unflatten(memory.view(dtype), -1, (self.panels, -1))

    def pack(self, packed: Tensor, matrices: Sequence[Matrix]) -> None:
        """Takes any strides, device and floating dtype. The padding must be zero already."""
        for part, given in enumerate(matrices):
            place = (part * self.share, self.share)
            if isinstance(given, Packed):
                parts = (given.parts.get(name) for name in _PARTS)
                operands = [packed, *(None if x is None else _as_bytes(x) for x in parts)]
                call = KernelCall(
                    Op.PACK_CODES, operands, (), (encode_packing(self.packing), *place)
                )
            else:
                matrix = given.cpu() if given.dtype in FORMATS else given.cpu().float()
                source = FORMATS.index(matrix.dtype)
                call = KernelCall(Op.PACK, [packed, matrix[..., None]], (), (source, *place))
            self.runner.run_now(call)

    def pack_bias(self, biases: Sequence[Tensor]) -> Tensor:
        padded = torch.zeros(self.parts, self.panels * self.share, dtype=torch.float32)
        for row, bias in zip(padded, biases, strict=True):
            row[: self.outputs] = constant("bias", bias, self.outputs)
        return padded.view(self.parts, self.panels, self.share).transpose(0, 1).flatten()


def layout_of(runner: KernelRunner, matrices: Sequence[Matrix]) -> PanelLayout:
    shape = matrices[0].shape
    if len(shape) != 2 or 0 in shape or any(matrix.shape != shape for matrix in matrices):
        shapes = " and ".join(str(list(matrix.shape)) for matrix in matrices)
        raise ValueError(f"the native kernels cannot pack weights of shape {shapes}")
    packing = packing_of(matrices[0])
    if any(packing_of(matrix) != packing for matrix in matrices):
        raise ValueError("a gate and the matrix that it gates must be packed alike")
    check_packing(packing)
    return PanelLayout(runner, shape[0], shape[1], packing, len(matrices))


def check_packing(packing: Packing | None) -> None:
    if packing is None:
        return
    if packing.is_gguf:
        uncut = (x.packing for x in BLOCK_TYPES.values() if x.packing.group % packing.group == 0)
        is_served = packing.group >= BLOCK and any(
            packing == replace(whole, group=packing.group) for whole in uncut
        )
    else:
        integers = packing.codes in ("int8", "int4")
        is_served = (
            (integers or (packing.codes in ("fp8", "fp4") and not packing.has_zeros))
            and packing.group in GROUPS
            and packing.scale_dtype in SCALE_FORMATS
            and packing.subgroup is None
        )
    if not is_served:
        raise ValueError(f"the native kernels cannot serve {packing}; use --kernels reference")


def _as_bytes(part: Tensor) -> Tensor:
    # Torch calls a single column contiguous whatever its stride, and then refuses to view it.
    flat = part.cpu().contiguous().as_strided((part.numel(),), (1,))
    return flat.view(torch.uint8).view(len(part), -1)


class CpuLinear:
    """The CPU's `Linear`, of one matrix, or of a gate and the matrix that it gates."""

    def __init__(
        self,
        runner: KernelRunner,
        memory: WeightMemory,
        matrices: Sequence[Matrix],
        bias: Tensor | None = None,
    ) -> None:
        self._runner = runner
        self._op = Op.LINEAR if len(matrices) == 1 else Op.GATED_LINEAR
        self._layout = layout_of(runner, matrices)
        self._packing = encode_packing(self._layout.packing)
        self._bias = None if bias is None else self._layout.pack_bias([bias])
        self._weights = self._layout.view(memory.take(self._layout.nbytes))
        self._layout.pack(self._weights, matrices)

    def __call__(self, x: Tensor) -> Tensor:
        check("x", x, (None, self._layout.inputs))
        out = self._runner.output(len(x), self._layout.outputs)
        fixed = [self._weights, self._bias]
        self._runner.submit(KernelCall(self._op, [out, x], fixed, (self._packing,)))
        return out


class Float32Linear:
    """A `Linear` whose weights stay in float32, whatever the dtype of the others."""

    def __init__(self, runner: KernelRunner, weight: Tensor) -> None:
        check("weight", weight, (None, None))
        self._runner = runner
        self._outputs, self._inputs = weight.shape
        padded = functional.pad(weight, (0, 0, 0, -len(weight) % runner.panel_width))
        self._panels = padded.view(-1, runner.panel_width, self._inputs).mT.contiguous().flatten(1)

    def __call__(self, x: Tensor) -> Tensor:
        check("x", x, (None, self._inputs))
        out = self._runner.output(len(x), self._outputs)
        self._runner.submit(KernelCall(Op.FLOAT32_LINEAR, [out, x], [self._panels]))
        return out


class CpuEmbedding(CpuLinear):
    """The CPU's `EmbeddingTable`."""

    precision = torch.float32

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        size, width = self._layout.outputs, self._layout.inputs
        check("tokens", tokens, (None,), torch.int64)
        embeddings = given_rows(self._runner, embeddings, width)
        out = self._runner.output(len(tokens), width)
        parameters = (self._packing, size)
        self._runner.submit(
            KernelCall(Op.EMBED, [out, tokens, embeddings], [self._weights], parameters)
        )
        return out

    def logits(self, x: Tensor) -> Tensor:
        return self(x)


def given_rows(runner: KernelRunner, embeddings: Tensor | None, width: int) -> Tensor | None:
    """A recording has only a stand-in, and the executor flattens each step's own."""
    if embeddings is None or runner.recording is not None:
        return embeddings
    return flat_embeddings(embeddings, width)


def flat_embeddings(embeddings: Tensor, width: int) -> Tensor:
    check("embeddings", embeddings, (None, width))
    return embeddings.cpu().contiguous().view(-1)


class CpuExpertBank:
    """The CPU's `ExpertBank`. A slot is any gate, the up and down matrices, and any biases."""

    def __init__(self, runner: KernelRunner, shape: ExpertShape, slots: int) -> None:
        self._runner = runner
        self._shape = shape
        self._slots = slots
        self._layouts = _layouts(runner, shape)
        sizes = expert_part_bytes(runner, shape)
        memory = reserve(slots * sum(sizes), huge_pages=True).view(slots, sum(sizes))
        parts = iter(memory.split_with_sizes(sizes, dim=1))
        self._weights = {first: x.view(next(parts)) for first, x in self._layouts.items()}
        self._biases = {x: next(parts).view(torch.float32) for x in self._layouts if shape.bias}

    def load(self, slot: int, expert: Expert) -> None:
        self._check(slot, expert)
        matrices = [expert.gate, expert.up, expert.down]
        for first, layout in self._layouts.items():
            shared = slice(first, first + layout.parts)
            if expert.biases is not None:
                biases = [bias.to("cpu", self._runner.dtype) for bias in expert.biases[shared]]
                with torch.inference_mode():  # The bank may have been made in that mode.
                    self._biases[first][slot] = layout.pack_bias(biases)
            layout.pack(self._weights[first][slot], [x for x in matrices[shared] if x is not None])

    def __call__(self, x: Tensor, slots: Tensor, out: Tensor | None = None) -> Tensor:
        shape = self._shape
        check("x", x, (None, shape.hidden))
        check("slots", slots, (len(x), None), torch.int32)
        if out is None:
            out = self._runner.output(*slots.shape, shape.hidden)
        check("out", out, (*slots.shape, shape.hidden))
        fixed = [part.get(matrix) for matrix in range(3) for part in (self._weights, self._biases)]
        packings = map(encode_packing, shape.packings)
        parameters = (*packings, shape.inner, *(shape.clamped or _UNCLAMPED), shape.gelu)
        self._runner.submit(KernelCall(Op.EXPERTS, [out, x, slots], fixed, parameters))
        return out

    def _check(self, slot: int, expert: Expert) -> None:
        shape = self._shape
        if not 0 <= slot < self._slots:
            raise ValueError(f"expert slot {slot} is out of range; there are {self._slots}")
        if (expert.gate is not None) != shape.gated:
            raise ValueError(
                f"an expert of this bank must have {'a' if shape.gated else 'no'} gate"
            )
        wide = [shape.inner, shape.hidden]
        for name, matrix, size, packing in zip(
            ("gate", "up", "down"),
            expert[:3],
            (wide, wide, wide[::-1]),
            shape.packings,
            strict=True,
        ):
            if matrix is None:
                continue
            if list(matrix.shape) != size:
                raise ValueError(f"{name} must be {size}, not {list(matrix.shape)}")
            if packing_of(matrix) != packing:
                raise ValueError(f"{name} must have the bank's packing, {packing}")
        if (expert.biases is not None) != shape.bias:
            raise ValueError(
                f"an expert of this bank must have {'' if shape.bias else 'no '}biases"
            )


def _layouts(runner: KernelRunner, shape: ExpertShape) -> dict[int, PanelLayout]:
    """Under the number of the first matrix that each holds. A gate shares one if it can."""
    if min(shape.hidden, shape.inner) < 1:
        raise ValueError(f"the native kernels cannot serve {shape}")
    for packing in shape.packings:
        check_packing(packing)
    gate, up, down = shape.packings
    wide = partial(PanelLayout, runner, shape.inner, shape.hidden)
    if not shape.gated:
        first = {1: wide(up)}
    else:
        first = {0: wide(gate, parts=2)} if gate == up else {0: wide(gate), 1: wide(up)}
    return first | {2: PanelLayout(runner, shape.hidden, shape.inner, down)}


def expert_part_bytes(runner: KernelRunner, shape: ExpertShape) -> list[int]:
    layouts = _layouts(runner, shape).values()
    biases = [layout.columns * torch.float32.itemsize for layout in layouts if shape.bias]
    return [layout.nbytes for layout in layouts] + biases
