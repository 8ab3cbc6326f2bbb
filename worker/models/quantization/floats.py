"""NVIDIA Model Optimizer's NVFP4 and FP8."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from tailrace.worker.models.quantised.fp8 import fp8_matrices
from tailrace.worker.models.quantised.matrix import (
    CHANNEL,
    DRAFTING_HEAD,
    TENSOR,
    ScaleBlock,
    StoredMatrix,
    expect,
    stems,
    unsupported,
)
from tailrace.worker.models.tensor_files import TensorFiles

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")


class _QuantizedLayer(Struct):
    quant_algo: str


class ModelOpt(Struct):
    quant_algo: str
    quantized_layers: dict[str, _QuantizedLayer] = {}

    def check(self) -> None:
        mixed = self.quant_algo == "MIXED_PRECISION"
        layers = self.quantized_layers if mixed else {"": _QuantizedLayer(self.quant_algo)}
        for name, layer in layers.items():
            if layer.quant_algo.upper() not in _ALGORITHMS and not name.startswith(DRAFTING_HEAD):
                raise unsupported(f"ModelOpt's {layer.quant_algo!r}")

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        if any(stems(files, ".pre_quant_scale")):
            raise unsupported("ModelOpt's pre_quant_scale")
        yield from fp8_matrices(files, [TENSOR, CHANNEL])
        for layer in stems(files, ".weight_scale_2"):
            outputs, pairs = expect(files, f"{layer}.weight", ("U8",), None, None).shape
            yield StoredMatrix(
                files=files,
                name=f"{layer}.weight",
                shape=(outputs, 2 * pairs),
                coding="fp4",
                blocks=[ScaleBlock(1, 16)],
                codes=f"{layer}.weight",
                scales=f"{layer}.weight_scale",
                multiplier=f"{layer}.weight_scale_2",
            )
