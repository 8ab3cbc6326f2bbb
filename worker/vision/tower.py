"""The interface of a vision tower, and the layers that towers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.weights.reader import Weights
from tailrace.worker.utils.files import convert
from tailrace.worker.vision.images import ImageSize

T = TypeVar("T")


Work = Generator[None, None, T]
"""Pauses after each short piece, so that the engine can step in between."""
Activation = Literal["gelu", "gelu_pytorch_tanh"]
_CPU_PIECE = 2**31  # Multiplications between two pauses: about 0.1 s of one core.
_GPU_PIECE = 2**39
_LEAST_ROWS = 32


class ImageLayout(NamedTuple):
    """How an image stands in a prompt. A part is a run of placeholders that is encoded alone."""

    ids: list[int]
    parts: int
    part_length: int
    columns: int | None = None  # Of a part whose tokens take places by row and column.


class VisionTower(ABC):
    """One family's preprocessing and vision transformer: from an image to embeddings."""

    placeholder_id: int
    roots: tuple[str, ...]  # What the names of its tensors start with.
    longest_part: int  # In tokens. Needed only where attention is bidirectional.

    @property
    def marker_id(self) -> int:
        """What a chat template writes for an image."""
        return self.placeholder_id

    def set_off(self, ids: list[int]) -> list[int]:
        """A prompt with any text that the family's processor puts around each marker."""
        return ids

    @abstractmethod
    def layout(self, size: ImageSize) -> ImageLayout:
        """Called from any thread."""

    @abstractmethod
    def scale(self, image: Image.Image) -> list[Image.Image]:
        """The pixels of each part. Called from another thread than `encode`."""

    @abstractmethod
    def encode(self, part: Image.Image) -> Work[Tensor]:
        """`[part_length, hidden]`, or `[part_length, rows, hidden]`: see `add_embeddings`."""


@dataclass(frozen=True)
class TowerSource:
    """The configs and weights from which a tower is built."""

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
        return convert(self.preprocessor, kind, "The image preprocessor's config", "correct it")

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


def require_resizing(do_resize: bool) -> None:
    if not do_resize:
        raise SetupError(
            "The image preprocessor's do_resize is false, which suits only images that are cut to "
            "whole patches; set it to true"
        )


def require_same(name: str, of_preprocessor: int | None, of_config: int) -> None:
    if of_preprocessor not in (None, of_config):
        raise SetupError(
            f"The image preprocessor's {name} is not config.json's {of_config}; "
            "use the preprocessor that was published with the model"
        )


def cut_patches(image: Image.Image, side: int) -> Tensor:
    """`[rows, columns, 3, side * side]` of bytes. What is left over at the edges is dropped."""
    pixels = torch.from_numpy(np.array(image))
    return pixels.unfold(0, side, side).unfold(1, side, side).flatten(3)


def by_squares(grid: Tensor, side: int) -> Tensor:
    """Lists the cells of `[rows, columns, ...]` so that those of each square lie together."""
    squares = grid.reshape(len(grid) // side, side, -1, side, *grid.shape[2:])
    return squares.transpose(1, 2).flatten(0, 3)


def average_squares(grid: Tensor, side: int) -> Tensor:
    """One row for each square of `[rows, columns, width]`, in float32."""
    return by_squares(grid, side).view(-1, side * side, grid.shape[2]).float().mean(1)


@dataclass(frozen=True)
class VisionLinear:
    """A tower's linear layer, whose weights are widened on each use."""

    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def read(cls, source: TowerSource, name: str, inputs: int, outputs: int) -> VisionLinear:
        weight = source.read(f"{name}.weight", outputs, inputs)
        return cls(weight, source.read(f"{name}.bias", outputs))

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


class LayerNorm:
    """A tower's layer norm."""

    def __init__(self, source: TowerSource, name: str, width: int, eps: float) -> None:
        self._weight = source.read(f"{name}.weight", width).to(source.dtype)
        self._bias = source.read(f"{name}.bias", width).to(source.dtype)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


def gelu(x: Tensor, kind: Activation) -> Tensor:
    return functional.gelu(x, approximate="none" if kind == "gelu" else "tanh")


def rms_norm(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    """Computed in float32."""
    unit = functional.rms_norm(x.float(), x.shape[-1:], eps=eps)
    return (unit if weight is None else unit * weight).to(x.dtype)


class VisionMLP:
    """A tower's feed-forward layer, with a GELU."""

    def __init__(
        self, source: TowerSource, stem: str, widths: tuple[int, int, int], activation: Activation
    ) -> None:
        self._up = VisionLinear.read(source, f"{stem}1", *widths[:2])
        self._down = VisionLinear.read(source, f"{stem}2", *widths[1:])
        self._activation = activation
        self.cost = self._up.weight.numel() + self._down.weight.numel()  # For each row.

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(gelu(self._up(x), self._activation))


@dataclass(frozen=True, kw_only=True)
class VisionBlock:
    """One layer of a vision transformer, in which every patch attends to all."""

    heads: int
    attention_norm: LayerNorm
    qkv: VisionLinear
    output: VisionLinear
    mlp_norm: LayerNorm
    mlp: VisionMLP

    def __call__(self, x: Tensor, angles: Tensor | None = None) -> Work[None]:
        """Updates `[patches, width]` in place. `angles` is `[patches, head_dim / 2]`."""
        count, width = x.shape
        qkv = x.new_empty(3, 1, self.heads, count, width // self.heads)
        for rows in pieces(x, self.qkv.weight.numel()):
            fresh = torch.unflatten(
                self.qkv(self.attention_norm(x[rows])), 1, (3, 1, self.heads, -1)
            )
            qkv[..., rows, :] = fresh.movedim(0, 3)
            if angles is not None:
                qkv[:2, ..., rows, :] = rotate(qkv[:2, ..., rows, :], angles[rows])
            yield
        q, k, v = qkv
        for rows in pieces(x, (2 * count + width) * width):
            mixed = functional.scaled_dot_product_attention(q[:, :, rows], k, v)
            x[rows] += self.output(mixed[0].transpose(0, 1).flatten(1))
            yield
        for rows in pieces(x, self.mlp.cost):
            x[rows] += self.mlp(self.mlp_norm(x[rows]))
            yield


def pieces(x: Tensor, row_cost: int) -> list[slice]:
    """Cuts the rows evenly, by the multiplications that each takes."""
    most = max(_LEAST_ROWS, (_CPU_PIECE if x.is_cpu else _GPU_PIECE) // row_cost)
    count = -(-len(x) // most)
    return [slice(len(x) * i // count, len(x) * (i + 1) // count) for i in range(count)]


def map_rows(function: Callable[[Tensor], Tensor], x: Tensor, row_cost: int) -> Work[Tensor]:
    results = []
    for rows in pieces(x, row_cost):
        results.append(function(x[rows]))
        yield
    return torch.cat(results)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
