"""Qwen3-VL's tower: Qwen3.5's, some of whose blocks also give features to the first layers."""

import torch
from msgspec import Struct
from PIL import Image
from torch import Tensor

from tailrace.protocol.errors import SetupError
from tailrace.worker.vision.qwen3_5 import Merger, Qwen35Tower
from tailrace.worker.vision.tower import TowerSource, Work


class _Deepstack(Struct, frozen=True):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class _Fields(Struct, frozen=True):
    vision_config: _Deepstack
    image_token_id: int = 151655


class Qwen3VLTower(Qwen35Tower):
    """The `VisionTower` of Qwen3-VL. A token's embedding is followed by those blocks' features."""

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        config = source.parse_config(_Fields)
        self.placeholder_id = config.image_token_id
        blocks = config.vision_config.deepstack_visual_indexes
        if len({*blocks} & {*range(len(self._blocks))}) < len(blocks):
            raise SetupError(
                f"config.json's deepstack_visual_indexes {list(blocks)} must name different blocks "
                f"of the tower's {len(self._blocks)}; correct it"
            )
        self._mergers = {
            block: Merger(source, self._config, f"deepstack_merger_list.{index}", joint_norm=True)
            for index, block in enumerate(blocks)
        }

    def encode(self, part: Image.Image) -> Work[Tensor]:
        x, angles = yield from self._embed_patches(part)
        size = len(x) // self._merge**2, 1 + len(self._mergers), self._config.out_hidden_size
        # All at once, since the warm-up that measures memory may stop after the first blocks.
        out = x.new_empty(size, dtype=torch.float32)
        features = iter(out.unbind(1)[1:])
        for index, block in enumerate(self._blocks):
            yield from block(x, angles)
            if merger := self._mergers.get(index):
                next(features).copy_((yield from merger(x)))
        out[:, 0] = yield from self._merger(x)
        return out
