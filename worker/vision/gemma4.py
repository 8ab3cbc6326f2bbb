"""The towers of Gemma 4: an image keeps its shape, and is scaled to fill a budget of tokens."""

import math
from abc import abstractmethod

import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tailrace.protocol.errors import SetupError
from tailrace.worker.utils.files import Count, Positive
from tailrace.worker.vision.images import ImageSize
from tailrace.worker.vision.tower import (
    Activation,
    ImageLayout,
    LayerNorm,
    ProcessorConfig,
    TowerSource,
    VisionLinear,
    VisionTower,
    Work,
    average_squares,
    cut_patches,
    gelu,
    map_rows,
    pieces,
    require_resizing,
    require_same,
    rms_norm,
    rotate,
)

_TOWER = "model.vision_tower"
_EMBEDDER = "model.embed_vision"
_PATCH_EMBEDDER = "model.vision_embedder"
_LAYER_NORM_EPS = 1e-5


class _PatchRope(Struct, frozen=True):
    rope_theta: Positive = 100.0


class _VisionConfig(Struct, frozen=True):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    rms_norm_eps: float = 1e-6
    # Of a tower with layers.
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 16
    num_attention_heads: Count = 12
    num_key_value_heads: Count = 12
    head_dim: Count = 64
    hidden_activation: Activation = "gelu_pytorch_tanh"
    rope_parameters: _PatchRope | None = None
    position_embedding_size: Count = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    # Of one without.
    mm_embed_dim: Count = 3840
    mm_posemb_size: Count = 1120


class _Gemma4Text(Struct, frozen=True):
    hidden_size: Count = 2304


class _Gemma4Fields(Struct, frozen=True):
    vision_config: _VisionConfig
    text_config: _Gemma4Text
    boi_token_id: int = 255999
    eoi_token_id: int = 258882
    image_token_id: int = 258880


class _Gemma4Processor(ProcessorConfig, frozen=True, kw_only=True):
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_normalize: bool = False
    image_mean: float | tuple[float, float, float] = 0.0
    image_std: float | tuple[float, float, float] = 1.0
    do_resize: bool = True
    max_soft_tokens: Count = 280
    patch_size: Count | None = None
    pooling_kernel_size: Count | None = None


class _BudgetTower(VisionTower):
    """What both towers do before they have features of `width`, and after."""

    def __init__(self, source: TowerSource, config: _Gemma4Fields, width: int, cells: int) -> None:
        """`cells` is how many tokens along a side the learnt positions reach."""
        self._source, self._config, self._encoder = source, config, config.vision_config
        self._settings = settings = source.parse_preprocessor(_Gemma4Processor)
        self.placeholder_id = config.image_token_id
        self.longest_part = settings.max_soft_tokens
        self._unit = self._encoder.patch_size * self._encoder.pooling_kernel_size
        require_resizing(settings.do_resize)
        for name in ("patch_size", "pooling_kernel_size"):
            require_same(name, getattr(settings, name), getattr(self._encoder, name))
        if self.longest_part > cells:
            raise SetupError(
                f"The image preprocessor's max_soft_tokens is past the tower's {cells}; lower it"
            )
        shape = config.text_config.hidden_size, width
        self._project = VisionLinear(
            source.read(f"{_EMBEDDER}.embedding_projection.weight", *shape)
        )

    def layout(self, size: ImageSize) -> ImageLayout:
        run = [self.placeholder_id] * math.prod(self._grid(size))
        return ImageLayout(
            [self._config.boi_token_id, *run, self._config.eoi_token_id], 1, len(run)
        )

    def scale(self, image: Image.Image) -> list[Image.Image]:
        columns, rows = self._grid(ImageSize(*image.size))
        return [image.resize((columns * self._unit, rows * self._unit), self._settings.resample)]

    def encode(self, part: Image.Image) -> Work[Tensor]:
        features = (yield from self._features(part)).to(self._source.dtype)
        x = self._project(rms_norm(features, self._encoder.rms_norm_eps))
        return x.float() / math.sqrt(x.shape[1])  # The decoder scales them as it does a token's.

    @abstractmethod
    def _features(self, part: Image.Image) -> Work[Tensor]:
        """`[tokens, width]`."""

    def _patches(self, part: Image.Image, side: int) -> tuple[Tensor, Tensor]:
        """Each patch's pixels in float32, with their colours last, and its column and row."""
        grid = cut_patches(part, side).to(self._source.device)
        pixels = self._settings.normalize(grid.flatten(0, 1), torch.float32)
        cells = torch.cartesian_prod(*(torch.arange(n, device=grid.device) for n in grid.shape[:2]))
        return pixels.view(len(cells), 3, -1).mT.flatten(1), cells.flip(1)

    def _grid(self, size: ImageSize) -> ImageSize:
        """In tokens. The order of operations decides one."""
        budget, unit = self.longest_part, self._unit
        factor = math.sqrt(budget * unit**2 / math.prod(size))
        columns, rows = (math.floor(factor * side / unit) for side in size)
        if not rows:
            return ImageSize(min(size.width // size.height, budget), 1)
        if not columns:
            return ImageSize(1, min(size.height // size.width, budget))
        return ImageSize(columns, rows)


class Gemma4Tower(_BudgetTower):
    """The `VisionTower` of Gemma 4: a transformer with RoPE, and an average over squares."""

    roots = _TOWER, _EMBEDDER

    def __init__(self, source: TowerSource) -> None:
        config = source.parse_config(_Gemma4Fields)
        encoder, width = config.vision_config, config.vision_config.hidden_size
        positions = encoder.position_embedding_size
        super().__init__(source, config, width, positions // encoder.pooling_kernel_size)
        name = f"{_TOWER}.patch_embedder"
        self._embed = VisionLinear(
            source.read(f"{name}.input_proj.weight", width, 3 * encoder.patch_size**2)
        )
        self._positions = source.read(f"{name}.position_embedding_table", 2, positions, width)
        half, theta = encoder.head_dim // 2, (encoder.rope_parameters or _PatchRope()).rope_theta
        self._frequencies = 1 / theta ** (torch.arange(0, half, 2, device=source.device) / half)
        self._blocks = [
            _VisionLayer(source, f"{_TOWER}.encoder.layers.{index}", encoder)
            for index in range(encoder.num_hidden_layers)
        ]
        names = ("std_bias", "std_scale") if encoder.standardize else ()
        self._standard = [source.read(f"{_TOWER}.{name}", width) for name in names]

    def _features(self, part: Image.Image) -> Work[Tensor]:
        encoder = self._encoder
        pixels, cells = self._patches(part, encoder.patch_size)
        x = self._embed((2 * pixels - 1).to(self._source.dtype))
        for table, places in zip(self._positions, cells.T, strict=True):
            x += table[places]
        angles = cells[:, None, :, None] * self._frequencies
        for block in self._blocks:
            yield from block(x, angles)
        grid = x.view(part.height // encoder.patch_size, -1, encoder.hidden_size)
        x = average_squares(grid, encoder.pooling_kernel_size) * math.sqrt(encoder.hidden_size)
        return (x - self._standard[0]) * self._standard[1] if self._standard else x


class UnifiedTower(_BudgetTower):
    """The `VisionTower` of the Gemma 4 with no layers for images: a token is one large patch."""

    roots = _PATCH_EMBEDDER, _EMBEDDER

    def __init__(self, source: TowerSource) -> None:
        config = source.parse_config(_Gemma4Fields)
        width, positions = config.vision_config.mm_embed_dim, config.vision_config.mm_posemb_size
        super().__init__(source, config, width, positions)
        name, inputs = _PATCH_EMBEDDER, 3 * self._unit**2
        self._before = LayerNorm(source, f"{name}.patch_ln1", inputs, _LAYER_NORM_EPS)
        self._embed = VisionLinear.read(source, f"{name}.patch_dense", inputs, width)
        self._after = LayerNorm(source, f"{name}.patch_ln2", width, _LAYER_NORM_EPS)
        self._positions = source.read(f"{name}.pos_embedding", positions, 2, width)
        self._norm = LayerNorm(source, f"{name}.pos_norm", width, _LAYER_NORM_EPS)

    def _features(self, part: Image.Image) -> Work[Tensor]:
        pixels, cells = self._patches(part, self._unit)
        x = yield from map_rows(self._embed_patches, pixels, self._embed.weight.numel())
        for table, places in zip(self._positions.unbind(1), cells.T, strict=True):
            x += table[places]
        return self._norm(x)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        return self._after(self._embed(self._before(pixels.to(self._source.dtype))))


class _ClippedLinear:
    """A linear layer whose inputs and outputs may have bounds, which training left."""

    def __init__(
        self, source: TowerSource, name: str, inputs: int, outputs: int, clipped: bool
    ) -> None:
        self.cost = inputs * outputs
        self._linear = VisionLinear(source.read(f"{name}.linear.weight", outputs, inputs))
        self._bounds = [
            [source.read(f"{name}.{side}_{end}") for end in ("min", "max")]
            for side in ("input", "output")
            if clipped
        ]

    def __call__(self, x: Tensor) -> Tensor:
        if not self._bounds:
            return self._linear(x)
        return self._linear(x.clamp(*self._bounds[0])).clamp_(*self._bounds[1])


class _VisionLayer:
    """One layer, which is as the language model's, but in which every patch attends to all."""

    def __init__(self, source: TowerSource, name: str, config: _VisionConfig) -> None:
        width, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
        queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head

        def linear(part: str, inputs: int, outputs: int) -> _ClippedLinear:
            name_of_part, clipped = f"{name}.{part}_proj", config.use_clipped_linears
            return _ClippedLinear(source, name_of_part, inputs, outputs, clipped)

        self._config = config
        self._qkv = [
            linear(f"self_attn.{x}", width, outputs)
            for x, outputs in zip("qkv", (queries, keys, keys), strict=True)
        ]
        self._head_norms = [source.read(f"{name}.self_attn.{x}_norm.weight", head) for x in "qk"]
        self._output = linear("self_attn.o", queries, width)
        self._gate, self._up = (linear(f"mlp.{x}", width, inner) for x in ("gate", "up"))
        self._down = linear("mlp.down", inner, width)
        self._norms = [
            source.read(f"{name}.{place}_layernorm.weight", width)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]

    def __call__(self, x: Tensor, angles: Tensor) -> Work[None]:
        """Updates `[patches, width]` in place. `angles` is `[patches, 1, 2, head_dim / 4]`."""
        eps = self._config.rms_norm_eps
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        heads = []
        for rows in pieces(x, sum(linear.cost for linear in self._qkv)):
            heads.append(self._heads(rms_norm(x[rows], eps, before_attention), angles[rows]))
            yield
        q, k, v = (torch.cat(parts).transpose(0, 1)[None] for parts in zip(*heads, strict=True))
        for rows in pieces(x, 2 * q.numel() + self._output.cost):
            mixed = functional.scaled_dot_product_attention(
                q[:, :, rows], k, v, scale=1.0, enable_gqa=q.shape != k.shape
            )
            x[rows] += rms_norm(
                self._output(mixed[0].transpose(0, 1).flatten(1)), eps, after_attention
            )
            yield
        for rows in pieces(x, 3 * self._down.cost):
            x[rows] += rms_norm(self._mlp(rms_norm(x[rows], eps, before_mlp)), eps, after_mlp)
            yield

    def _heads(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One half of a query or a key turns by the patch's column, and the other by its row."""
        eps, head = self._config.rms_norm_eps, self._config.head_dim
        q, k, v = (linear(x).view(len(x), -1, head) for linear in self._qkv)
        q, k = (
            rotate(rms_norm(y, eps, norm).view(len(x), -1, 2, head // 2), angles).flatten(2)
            for y, norm in zip((q, k), self._head_norms, strict=True)
        )
        return q.to(x.dtype), k.to(x.dtype), rms_norm(v, eps)

    def _mlp(self, x: Tensor) -> Tensor:
        return self._down(gelu(self._gate(x), self._config.hidden_activation) * self._up(x))
