"""Keys and values that were rounded to FP8 side by side, and then stored apart, as MiMo-V2's are.

Each shard of the model that was rounded had its keys' rows and then its values' in one matrix. So
the block in which a shard's keys end also holds its first values, whose scale lies with the keys'.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.worker.models.quantization.matrix import ScaleBlock, StoredMatrix, ceil
from tailrace.worker.utils.tensor_files import TensorFiles


@dataclass(kw_only=True)
class _JoinedMatrix(StoredMatrix):
    """Reads as if each row had scales of its own."""

    grids: tuple[str, str]  # The scales stored for the keys, and those for the values.
    places: Tensor  # For each row, its row of the two grids end to end.

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return self.shape[0], super().scales_shape[-1]

    def read_scales(self, grid: range) -> Tensor:
        both = torch.cat([self.files.read(name) for name in self.grids])
        return both[self.places[grid.start : grid.stop]]


def joined_matrices(files: TensorFiles, high: int, wide: int) -> Iterator[StoredMatrix]:
    """Those of the layers whose keys have more scales than blocks of that size would need."""
    for layer in files.stems(".k_proj.weight_scale_inv"):
        names = f"{layer}.k_proj.weight", f"{layer}.v_proj.weight"
        grids = f"{names[0]}_scale_inv", f"{names[1]}_scale_inv"
        shapes = [files.entry(x).shape for x in (*names, *grids) if x in files.stored]
        if [len(shape) for shape in shapes] != [2] * 4:
            continue
        keys, values, key_blocks, value_blocks = (shape[0] for shape in shapes)
        if key_blocks <= ceil(keys, high):
            continue
        fitting = [
            count
            for count in range(2, key_blocks + 1)
            if not (keys % count or values % count)
            and count * ceil(keys // count, high) == key_blocks
            and count * ceil((keys + values) // count, high) == key_blocks + value_blocks
        ]
        if len(fitting) != 1 or shapes[2][1] != shapes[3][1]:
            raise files.bad_tensor(grids[0])
        (shards,) = fitting
        stored = torch.arange(key_blocks + value_blocks).tensor_split([key_blocks])
        blocks = torch.cat([x.view(shards, len(x) // shards) for x in stored], dim=1)
        rows = blocks.repeat_interleave(high, dim=1)[:, : (keys + values) // shards]
        for name, grid, places in zip(
            names, grids, rows.tensor_split([keys // shards], dim=1), strict=True
        ):
            yield _JoinedMatrix(
                files=files,
                name=name,
                shape=files.expect(name, ("F8_E4M3",)).shape,
                coding="fp8",
                blocks=[ScaleBlock(1, wide)],
                codes=name,
                scales=grid,
                fp8_activations=True,
                grids=grids,
                places=places.flatten(),
            )
