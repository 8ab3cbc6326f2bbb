"""MXFP4 as gpt-oss stores its experts: four-bit floats, with a power of two for each 32."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from tailrace.worker.models.quantised.matrix import POWERS, ScaleBlock, StoredMatrix, expect, stems
from tailrace.worker.models.tensor_files import TensorFiles

_GROUP = 32


class Mxfp4(Struct):
    def check(self) -> None:
        """The format has no settings."""

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]:
        for name in stems(files, "_proj_blocks"):
            codes, scales = f"{name}_proj_blocks", f"{name}_proj_scales"
            experts, outputs, groups, _ = expect(
                files, codes, ("U8",), None, None, None, _GROUP // 2
            ).shape
            expect(files, scales, POWERS, experts, outputs, groups)
            yield StoredMatrix(
                files=files,
                name=f"{name}_proj",
                shape=(experts, outputs, groups * _GROUP),
                coding="fp4",
                blocks=[ScaleBlock(1, _GROUP)],
                codes=codes,
                scales=scales,
            )
