"""`quant_method: fp8`, as DeepSeek and Qwen publish it: a scale for each block, or each tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from msgspec import Struct

from tailrace.worker.models.quantised.matrix import (
    CHANNEL,
    TENSOR,
    ScaleBlock,
    StoredMatrix,
    if_stored,
    unsupported,
)
from tailrace.worker.models.tensor_files import TensorFiles


class Fp8(Struct):
    fmt: str | None = None
    weight_block_size: tuple[int, int] | None = None

    def check(self) -> None:
        if self.fmt not in (None, "e4m3"):
            raise unsupported(f"FP8 in the format {self.fmt!r}")
        if self.weight_block_size:
            ScaleBlock(*self.weight_block_size).checked()

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        size = self.weight_block_size
        return fp8_matrices(files, [ScaleBlock(*size)] if size else [TENSOR, CHANNEL])


def fp8_matrices(files: TensorFiles, blocks: Collection[ScaleBlock]) -> Iterator[StoredMatrix]:
    for name, entry in files.stored.items():
        if entry.dtype == "F8_E4M3" and len(entry.shape) > 1 and not name.endswith("_scale"):
            # Despite its name, the first multiplies the codes too.
            scales = if_stored(files, f"{name}_scale_inv") or f"{name}_scale"
            yield StoredMatrix(
                files=files,
                name=name,
                shape=entry.shape,
                coding="fp8",
                blocks=blocks,
                codes=name,
                scales=scales,
            )
