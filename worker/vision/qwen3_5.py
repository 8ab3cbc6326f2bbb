"""Qwen3.5's tower: the whole image at about its own size, with places by row and column."""

import math
from typing import Literal

import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor

from tailrace.worker.utils.files import Count
from tailrace.worker.vision.images import ImageSize
from tailrace.worker.vision.tower import (
    Activation,
    ImageLayout,
    LayerNorm,
    ProcessorConfig,
    TowerSource,
    VisionBlock,
    VisionLinear,
    VisionMLP,
    VisionTower,
    Work,
    by_squares,
    cut_patches,
    map_rows,
    pieces,
    require_resizing,
    require_same,
)

_ROOT = "model.visual"
_EPS = 1e-6


class _VisionRope(Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float | None = None


class _QwenVisionConfig(Struct, frozen=True):
    depth: Count = 27
    hidden_size: Count = 1152
    hidden_act: Activation = "gelu_pytorch_tanh"
    intermediate_size: Count = 4304
    num_heads: Count = 16
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584
    num_position_embeddings: Count = 2304
    rope_parameters: _VisionRope | None = None
    rope_scaling: _VisionRope | None = None
    rope_theta: float = 10_000.0
    # transformers' other names for `depth` and `num_heads`, which outrank those.
    num_hidden_layers: Count | None = None
    num_attention_heads: Count | None = None

    @property
    def heads(self) -> int:
        return self.num_attention_heads or self.num_heads


class _QwenFields(Struct, frozen=True):
    vision_config: _QwenVisionConfig
    image_token_id: int = 248056


class _Areas(Struct, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: Count = 56 * 56
    longest_edge: Count = 28 * 28 * 1280


class _QwenProcessor(ProcessorConfig, frozen=True, kw_only=True):
    resample: Image.Resampling = Image.Resampling.BICUBIC
    image_mean: float | tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: float | tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    size: _Areas = _Areas()
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    do_resize: bool = True
    patch_size: Count | None = None
    merge_size: Count | None = None


class Merger:
    """Makes a token of each square of patches. A `joint_norm` spans the square, not each patch."""

    def __init__(
        self, source: TowerSource, config: _QwenVisionConfig, name: str, *, joint_norm: bool = False
    ) -> None:
        merged = config.hidden_size * config.spatial_merge_size**2
        width = merged if joint_norm else config.hidden_size
        self._shape = -1, merged // width, width
        self._norm = LayerNorm(source, f"{_ROOT}.{name}.norm", width, _EPS)
        widths = merged, merged, config.out_hidden_size
        self._mlp = VisionMLP(source, f"{_ROOT}.{name}.linear_fc", widths, "gelu")

    def __call__(self, x: Tensor) -> Work[Tensor]:
        return map_rows(self._merge, x.view(self._shape), self._mlp.cost)

    def _merge(self, squares: Tensor) -> Tensor:
        return self._mlp(self._norm(squares).flatten(1))


class Qwen35Tower(VisionTower):
    """The `VisionTower` of Qwen3.5."""

    roots: tuple[str, ...] = (_ROOT,)

    def __init__(self, source: TowerSource) -> None:
        config = source.parse_config(_QwenFields)
        self._config = encoder = config.vision_config
        width, patch = encoder.hidden_size, encoder.patch_size
        self.placeholder_id = config.image_token_id
        self._source = source
        self._settings = source.parse_preprocessor(_QwenProcessor)
        self._patch, self._merge = patch, encoder.spatial_merge_size
        require_resizing(self._settings.do_resize)
        require_same("patch_size", self._settings.patch_size, self._patch)
        require_same("merge_size", self._settings.merge_size, self._merge)

        name = f"{_ROOT}.patch_embed.proj"
        kernel = source.read(f"{name}.weight", width, 3, encoder.temporal_patch_size, patch, patch)
        # A still image is the same in every frame.
        self._embed = VisionLinear(
            kernel.float().sum(2).flatten(1), source.read(f"{name}.bias", width)
        )
        count = encoder.num_position_embeddings
        table = source.read(f"{_ROOT}.pos_embed.weight", count, width)
        self._positions = table.float().view(math.isqrt(count), -1, width)
        half = width // encoder.heads // 2
        theta = (encoder.rope_scaling or encoder.rope_parameters or _VisionRope()).rope_theta
        theta = theta or encoder.rope_theta
        self._frequencies = 1 / theta ** (torch.arange(0, half, 2, device=source.device) / half)
        depth = encoder.num_hidden_layers or encoder.depth
        self._blocks = [_block(source, encoder, index) for index in range(depth)]
        self._merger = Merger(source, encoder, "merger")

    def layout(self, size: ImageSize) -> ImageLayout:
        columns, rows = self._grid(size)
        return ImageLayout([self.placeholder_id] * (rows * columns), 1, rows * columns, columns)

    def scale(self, image: Image.Image) -> list[Image.Image]:
        columns, rows = self._grid(ImageSize(*image.size))
        unit = self._patch * self._merge
        return [image.resize((columns * unit, rows * unit), self._settings.resample)]

    def encode(self, part: Image.Image) -> Work[Tensor]:
        x, angles = yield from self._embed_patches(part)
        for block in self._blocks:
            yield from block(x, angles)
        return (yield from self._merger(x))

    def _embed_patches(self, part: Image.Image) -> Work[tuple[Tensor, Tensor]]:
        """The first block's input, square by square, and each patch's angles."""
        device, dtype = self._source.device, self._source.dtype
        grid = cut_patches(part, self._patch).to(device)
        shape = grid.shape[:2]
        cells = torch.cartesian_prod(*(torch.arange(side, device=device) for side in shape))
        cells = by_squares(cells.view(*shape, 2), self._merge)
        patches = by_squares(grid, self._merge)
        x = patches.new_empty(len(patches), len(self._embed.weight), dtype=dtype)
        for rows in pieces(x, self._embed.weight.numel()):
            x[rows] = self._embed(self._settings.normalize(patches[rows], dtype))
            x[rows] += self._interpolate(cells[rows], shape)
            yield
        return x, (cells[..., None] * self._frequencies).flatten(1)

    def _interpolate(self, cells: Tensor, shape: torch.Size) -> Tensor:
        """The learnt positions at these cells, with their table stretched over the whole grid."""
        table, last = self._positions, len(self._positions) - 1
        exact = cells * last / (cells.new_tensor(shape) - 1).clamp(min=1)
        (top, left), (bottom, right) = exact.floor().long().T, exact.ceil().long().T
        down, across = exact.frac().T[..., None]
        upper = table[top, left].lerp(table[top, right], across)
        return upper.lerp(table[bottom, left].lerp(table[bottom, right], across), down)

    def _grid(self, size: ImageSize) -> ImageSize:
        """In tokens: the nearest to the image's own size whose area the preprocessor allows."""
        settings, unit = self._settings, self._patch * self._merge
        least = settings.min_pixels or settings.size.shortest_edge
        most = settings.max_pixels or settings.size.longest_edge
        nearest = ImageSize(*(round(side / unit) for side in size))
        area = math.prod(nearest) * unit**2
        if area > most:
            shrink = math.sqrt(math.prod(size) / most)
            return ImageSize(*(max(1, math.floor(side / shrink / unit)) for side in size))
        if area < least:
            grow = math.sqrt(least / math.prod(size))
            return ImageSize(*(math.ceil(side * grow / unit) for side in size))
        return nearest


def _block(source: TowerSource, encoder: _QwenVisionConfig, index: int) -> VisionBlock:
    name, width = f"{_ROOT}.blocks.{index}", encoder.hidden_size
    widths = width, encoder.intermediate_size, width
    return VisionBlock(
        heads=encoder.heads,
        attention_norm=LayerNorm(source, f"{name}.norm1", width, _EPS),
        qkv=VisionLinear.read(source, f"{name}.attn.qkv", width, 3 * width),
        output=VisionLinear.read(source, f"{name}.attn.proj", width, width),
        mlp_norm=LayerNorm(source, f"{name}.norm2", width, _EPS),
        mlp=VisionMLP(source, f"{name}.mlp.linear_fc", widths, encoder.hidden_act),
    )
