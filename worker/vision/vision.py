"""What a worker asks of a vision model, and the table of towers."""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.state import PagedKV
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.utils.files import read_json, read_settings
from tailrace.worker.utils.memory import LRUCache
from tailrace.worker.vision.encoder import ImagePart, PromptMedia, VisionEncoder
from tailrace.worker.vision.gemma3 import Gemma3Tower
from tailrace.worker.vision.gemma4 import Gemma4Tower, UnifiedTower
from tailrace.worker.vision.idefics3 import Idefics3Tower
from tailrace.worker.vision.images import (
    MAX_PIXELS,
    CheckedImage,
    DecodeBudget,
    ImageError,
    ImageSize,
)
from tailrace.worker.vision.qwen3_5 import Qwen35Tower
from tailrace.worker.vision.qwen3_vl import Qwen3VLTower
from tailrace.worker.vision.tower import TowerSource, VisionTower

MAX_REQUEST_PIXELS = 8 * MAX_PIXELS  # Bounds the time that one request takes to preprocess.
_VERIFIED_IMAGES = 4096
TOWERS: dict[str, Callable[[TowerSource], VisionTower]] = {  # By `model_type`.
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4_unified": UnifiedTower,
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "qwen3_vl": Qwen3VLTower,
    "qwen3_vl_moe": Qwen3VLTower,
}


class Vision:
    """A model's support for images: it checks a request's, and makes room for them in a prompt."""

    def __init__(
        self,
        tower: VisionTower,
        encoder: VisionEncoder,
        max_tokens: int,
        fingerprint: str,
        bidirectional: bool = False,
    ) -> None:
        """`bidirectional` says that an image's tokens attend to all of that image."""
        self.placeholder_id = tower.placeholder_id
        self.marker_id = tower.marker_id
        self.longest_block = tower.longest_part if bidirectional else 0  # See `Media`.
        self.fingerprint = fingerprint  # Of the preprocessing, which the model's leaves out.
        self.encoder = encoder
        self._tower = tower
        self._max_tokens = max_tokens
        self._verified = LRUCache[bytes, bool](_VERIFIED_IMAGES)  # Each turn sends them all again.

    def check(
        self, files: Sequence[bytes], optional: Collection[int] = ()
    ) -> list[CheckedImage | None]:
        """Raises `ImageError` unless one request may show all of these. Thread-safe.

        A file whose number, from 1, is in `optional` gives `None` in place of an error.
        """

        @contextmanager
        def trying(number: int) -> Iterator[None]:
            try:
                yield
            except ImageError:
                if number not in optional:
                    raise

        opened: dict[bytes, CheckedImage] = {}
        admitted: dict[int, CheckedImage] = {}
        budget, used = DecodeBudget(), (0, 0)
        # If room runs out, the oldest of the optional files go without.
        required = [number for number in range(1, len(files) + 1) if number not in optional]
        for number in [*required, *sorted(optional, reverse=True)]:
            with trying(number):
                if (data := files[number - 1]) not in opened:
                    opened[data] = CheckedImage.open(number, data, budget)
                used = self._add(number, opened[data].size, *used)
                admitted[number] = opened[data]
        checked: list[CheckedImage | None] = [None] * len(files)
        for number, image in admitted.items():
            with trying(number):
                if not self._verified.get(image.digest):
                    image.decode(budget)
                    self._verified.put(image.digest, True)
                checked[number - 1] = image
        return checked

    def _add(self, number: int, size: ImageSize, pixels: int, tokens: int) -> tuple[int, int]:
        """A request's pixels and tokens, with those of one more image."""
        if (pixels := pixels + math.prod(size)) > MAX_REQUEST_PIXELS:
            raise ImageError(
                number,
                f"takes the request past {MAX_REQUEST_PIXELS:,} pixels in all; "
                "send fewer images, or scale them down",
            )
        if (tokens := tokens + len(self._tower.layout(size).ids)) > self._max_tokens:
            raise ImageError(
                number,
                f"takes the images to {tokens} tokens, past the model's maximum context "
                f"length of {self._max_tokens}; send fewer or smaller images",
            )
        return pixels, tokens

    def expand(self, ids: list[int], images: Sequence[CheckedImage]) -> tuple[list[int], list[int]]:
        """The ids with each image's tokens in place of its marker, and where those start."""
        expanded: list[int] = []
        starts: list[int] = []
        for token in self._tower.set_off(ids):
            if token == self.marker_id:
                size = images[len(starts)].size
                starts.append(len(expanded))
                expanded += self._tower.layout(size).ids
            else:
                expanded.append(token)
        return expanded, starts

    def media(self, prompt_ids: Sequence[int], images: Sequence[CheckedImage]) -> PromptMedia:
        """For a prompt from `expand`. Reads no file, as every stream would wait for that."""
        layouts = [self._tower.layout(image.size) for image in images]
        wanted = sum(layout.parts * layout.part_length for layout in layouts)
        if (count := prompt_ids.count(self.placeholder_id)) != wanted:
            raise ValueError(f"room for {count} image tokens, but its images take {wanted}")
        parts, end = [], 0
        for image, layout in zip(images, layouts, strict=True):
            for index in range(layout.parts):
                start = prompt_ids.index(self.placeholder_id, end)
                end = start + layout.part_length
                parts.append(ImagePart(image, index, start, end, layout.columns))
        return PromptMedia(parts, self.encoder, bidirectional=self.longest_block > 0)


def load_vision(
    checkpoint: Checkpoint, backend: Backend, threads: int | None = None
) -> Vision | None:
    """`None` for a model with no tower of ours."""
    config = checkpoint.fields
    build = TOWERS.get(str(config.get("model_type")))
    if build is None or not config.get("vision_config"):
        return None
    folder, device = checkpoint.folder, backend.device
    # On most CPUs, torch multiplies 16-bit matrices many times more slowly.
    dtype = torch.float32 if device.type == "cpu" else backend.dtype
    try:
        preprocessor = _read_preprocessor(folder)
        source = TowerSource(folder, config, preprocessor, checkpoint.weights, device, dtype)
        tower = build(source)
        unread = checkpoint.weights.stored.keys() - source.names_read
        checkpoint.unused.check(name for name in unread if name.startswith(tower.roots))
    except SetupError as error:
        raise SetupError(f"{error}. To serve text alone, give --language-model-only") from error
    encoder = VisionEncoder(tower, device, threads or usable_cores())
    fingerprint = hashlib.sha256(json.dumps(preprocessor, sort_keys=True).encode()).hexdigest()
    bidirectional = any(isinstance(x, PagedKV) and x.bidirectional for x in checkpoint.shapes)
    return Vision(tower, encoder, checkpoint.max_positions, fingerprint[:32], bidirectional)


def _read_preprocessor(folder: Path) -> dict[str, Any]:
    """transformers 5 saves it inside the processor's config, and looks there first."""
    nested = read_settings(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")
