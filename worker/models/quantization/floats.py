"""The methods whose codes are floats, stored row by row: FP8, ModelOpt and MXFP4."""

import math
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from tailrace.worker.models.quantization.joined import joined_matrices
from tailrace.worker.models.quantization.matrix import (
    CHANNEL,
    DRAFTING_HEAD,
    POWERS,
    TENSOR,
    ScaleBlock,
    StoredMatrix,
    ceil,
    unsupported,
)
from tailrace.worker.utils.tensor_files import TensorFiles

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_GROUP = 32


class Fp8(Struct):
    """The settings of FP8 as DeepSeek and Qwen publish it: a scale for each block or tensor."""

    fmt: str | None = None
    weight_block_size: tuple[int, int] | None = None

    def check(self) -> None:
        if self.fmt not in (None, "e4m3", "float8_e4m3fn"):
            raise unsupported(f"FP8 in the format {self.fmt!r}")
        if self.weight_block_size:
            ScaleBlock(*self.weight_block_size).checked()

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        size = self.weight_block_size
        joined = {x.name: x for x in joined_matrices(files, *size)} if size else {}
        yield from joined.values()
        yield from fp8_matrices(files, [ScaleBlock(*size)] if size else [TENSOR, CHANNEL], joined)
        yield from _fp4_matrices(files)
        yield from _nvfp4_matrices(files)  # NVIDIA may convert the experts alone.


def _fp4_matrices(files: TensorFiles) -> Iterator[StoredMatrix]:
    """The experts of DeepSeek V4: MXFP4, whose pairs of codes are stored as signed bytes."""
    for name in files.stems("_scale_inv"):
        if name in files.stored and files.stored[name].dtype == "I8":
            outputs, pairs = files.expect(name, ("I8",), None, None).shape
            files.expect(scales := f"{name}_scale_inv", POWERS)
            yield StoredMatrix(
                files=files,
                name=name,
                shape=(outputs, 2 * pairs),
                coding="fp4",
                blocks=[ScaleBlock(1, _GROUP)],
                codes=name,
                scales=scales,
            )


def fp8_matrices(
    files: TensorFiles, blocks: Collection[ScaleBlock], but: Collection[str] = ()
) -> Iterator[StoredMatrix]:
    for name, entry in files.stored.items():
        if name in but:
            continue
        if entry.dtype == "F8_E4M3" and len(entry.shape) > 1 and not name.endswith("_scale"):
            # Despite its name, the first multiplies the codes too.
            scales = files.if_stored(f"{name}_scale_inv") or f"{name}_scale"
            kind, shape = StoredMatrix, entry.shape
            if shape[2:] and (whole := files.if_stored(f"{name}_weight_scale")):
                kind, shape, scales = _Fp8Stack, (shape[0], shape[2], shape[1]), whole
                if shape[1] == shape[2]:  # Nothing could tell a reader that it had been turned.
                    raise unsupported("a square stack of experts in ModelOpt's FP8")
            yield kind(
                files=files,
                name=name,
                shape=shape,
                coding="fp8",
                blocks=blocks,
                codes=name,
                scales=scales,
                fp8_activations=True,
            )


class _QuantizedLayer(Struct):
    quant_algo: str


class ModelOpt(Struct):
    """The settings of NVIDIA Model Optimizer's NVFP4 and FP8."""

    quant_algo: str
    quantized_layers: dict[str, _QuantizedLayer] = {}

    def check(self) -> None:
        mixed = self.quant_algo == "MIXED_PRECISION"
        layers = self.quantized_layers if mixed else {"": _QuantizedLayer(self.quant_algo)}
        for name, layer in layers.items():
            if layer.quant_algo.upper() not in _ALGORITHMS and not name.startswith(DRAFTING_HEAD):
                raise unsupported(f"ModelOpt's {layer.quant_algo!r}")

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        if any(files.stems(".pre_quant_scale")):
            raise unsupported("ModelOpt's pre_quant_scale")
        # A layer that it left alone keeps the blocks of the release that was converted.
        yield from fp8_matrices(files, [TENSOR, CHANNEL, ScaleBlock(128, 128)])
        yield from _nvfp4_matrices(files)


def _nvfp4_matrices(files: TensorFiles) -> Iterator[StoredMatrix]:
    for layer in files.stems(".weight_scale_2"):
        files.expect(f"{layer}.weight", ("U8",), None, None)
        yield _nvfp4_matrix(files, f"{layer}.weight", f"{layer}.weight_scale")
    for stack in files.stems("_weight_scale_2"):
        files.expect(stack, ("U8",), None, None, None)
        yield _nvfp4_matrix(files, stack, f"{stack}_weight_scale")


def _nvfp4_matrix(files: TensorFiles, codes: str, scales: str) -> StoredMatrix:
    kind, (*stack, outputs, pairs) = StoredMatrix, files.stored[codes].shape
    if stack and files.entry(scales).shape[-1:] == (pairs,):
        kind, outputs, pairs = _TransposedStack, pairs, outputs
    return kind(
        files=files,
        name=codes,
        shape=(*stack, outputs, 2 * pairs),
        coding="fp4",
        blocks=[ScaleBlock(1, 16)],
        codes=codes,
        scales=scales,
        multiplier=f"{scales}_2",
    )


class _TransposedStack(StoredMatrix):
    """Experts with a row for each pair of inputs, as those of gpt-oss and Llama 4 are saved."""

    @property
    def scales_shape(self) -> tuple[int, ...]:
        *stack, groups, outputs = super().scales_shape
        return *stack, outputs, groups

    def read_codes(self, rows: range) -> Tensor:
        return self._read_turned(self.codes, rows).view(torch.uint8)

    def read_scales(self, grid: range) -> Tensor:
        return self._read_turned(self.scales, grid)

    def _read_turned(self, name: str, rows: range) -> Tensor:
        experts, outputs, _ = self.shape
        wanted = range(rows.start // outputs, ceil(rows.stop, outputs))
        stored = self.files.read_rows(name, experts, wanted).view(len(wanted), -1, outputs)
        return stored.mT.flatten(0, 1)[rows.start % outputs :][: len(rows)]


def turned_stack(stack: object) -> StoredMatrix:
    """Of experts in FP8 that prove to have a row for each input, as Qwen3-VL's have."""
    if type(stack) is not StoredMatrix or stack.coding != "fp8" or len(stack.scales_shape) != 3:
        raise unsupported("a stack of experts with a row for each input, unless in blocks of FP8")
    experts, inputs, outputs = stack.shape
    changes: dict[str, Any] = {
        "shape": (experts, outputs, inputs),
        "blocks": [ScaleBlock(x.inputs, x.outputs).checked() for x in stack.blocks],
    }
    return _TurnedBlocks(**{x.name: getattr(stack, x.name) for x in fields(stack)} | changes)


class _TurnedBlocks(_TransposedStack):
    """Its grid of scales has fewer rows than its codes."""

    def read_scales(self, grid: range) -> Tensor:
        return self.files.read(self.scales).mT.flatten(0, 1)[grid.start : grid.stop]


class _Fp8Stack(_TransposedStack):
    """ModelOpt gives all of its experts one scale."""

    @property
    def scales_shape(self) -> tuple[int, ...]:
        if math.prod(self.files.stored[self.scales].shape) != 1:
            raise self.files.bad_tensor(self.scales)
        return self.shape[0], 1, 1

    def read_scales(self, grid: range) -> Tensor:
        return self.files.read(self.scales).expand(len(grid), 1)


class Mxfp4(Struct):
    """The format of gpt-oss's experts: four-bit floats, with a power of two for each 32."""

    def check(self) -> None:
        """The format has no settings."""

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        for name in files.stems("_proj_blocks"):
            codes, scales = f"{name}_proj_blocks", f"{name}_proj_scales"
            experts, outputs, groups, _ = files.expect(
                codes, ("U8",), None, None, None, _GROUP // 2
            ).shape
            files.expect(scales, POWERS, experts, outputs, groups)
            yield StoredMatrix(
                files=files,
                name=f"{name}_proj",
                shape=(experts, outputs, groups * _GROUP),
                coding="fp4",
                blocks=[ScaleBlock(1, _GROUP)],
                codes=codes,
                scales=scales,
            )
