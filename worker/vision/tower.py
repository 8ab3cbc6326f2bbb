"""What a kind of vision tower must say about itself, and what it is built from."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor

from tailrace.worker.files import convert
from tailrace.worker.models.weights import Weights
from tailrace.worker.vision.decoding import ImageSize

T = TypeVar("T")


Work = Generator[None, None, T]
"""Pauses after each short piece, so that the engine can step in between."""


class ImageLayout(NamedTuple):
    """How a picture stands in a prompt. A part is a run of placeholders that is encoded alone."""

    ids: list[int]
    parts: int
    part_length: int
    columns: int | None = None  # Of a part whose tokens take places by row and column.


class VisionTower(Protocol):
    placeholder_id: int
    roots: tuple[str, ...]  # What the names of its tensors start with.

    def layout(self, size: ImageSize) -> ImageLayout:
        """Called from any thread."""

    def scale(self, image: Image.Image) -> list[Image.Image]:
        """The pixels of each part. Called from another thread than `encode`."""

    def encode(self, part: Image.Image) -> Work[Tensor]:
        """`[part_length, hidden]`."""


@dataclass(frozen=True)
class TowerSource:
    folder: Path
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    weights: Weights
    device: torch.device
    dtype: torch.dtype  # Of activations.
    names_read: set[str] = field(default_factory=set)

    def parse_config(self, kind: type[T]) -> T:
        return convert(self.config, kind, "config.json", "correct it")

    def parse_preprocessor(self, kind: type[T]) -> T:
        return convert(self.preprocessor, kind, "The picture preprocessor's config", "correct it")

    def read(self, name: str, *shape: int) -> Tensor:
        """In the narrower of its own dtype and the activations', to be widened on each use."""
        self.names_read.add(name)
        tensor = self.weights.read(name, shape)
        narrower = tensor.dtype.itemsize < self.dtype.itemsize
        return tensor.to(self.device, tensor.dtype if narrower else self.dtype)


class ProcessorConfig(Struct, frozen=True, kw_only=True):
    """The fields that all of transformers' image processors share."""

    resample: Image.Resampling
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5

    def normalize(self, patches: Tensor, dtype: torch.dtype) -> Tensor:
        """From `[patches, 3, pixels]` of bytes to one row for each patch."""
        x = patches.float()
        if self.do_rescale:
            x *= self.rescale_factor
        if self.do_normalize:
            x -= x.new_tensor(self.image_mean).view(-1, 1)
            x /= x.new_tensor(self.image_std).view(-1, 1)
        return x.flatten(1).to(dtype)


def cut_patches(image: Image.Image, side: int) -> Tensor:
    """`[rows, columns, 3, side * side]` of bytes. What is left over at the edges is dropped."""
    pixels = torch.from_numpy(np.array(image))
    return pixels.unfold(0, side, side).unfold(1, side, side).flatten(3)


def by_squares(grid: Tensor, side: int) -> Tensor:
    """Lists the cells of `[rows, columns, ...]` so that those of each square lie together."""
    squares = grid.reshape(len(grid) // side, side, -1, side, *grid.shape[2:])
    return squares.transpose(1, 2).flatten(0, 3)
