"""The table of vision towers, and their loader."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tailrace.kernels.host import usable_cores
from tailrace.kernels.interface import Backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.files import read_json, read_settings
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.vision.encoder import VisionEncoder
from tailrace.worker.vision.idefics3 import Idefics3Tower
from tailrace.worker.vision.qwen3_5 import Qwen35Tower
from tailrace.worker.vision.tower import TowerSource, VisionTower
from tailrace.worker.vision.vision import Vision

TOWERS: dict[str, Callable[[TowerSource], VisionTower]] = {  # By `model_type`.
    "idefics3": Idefics3Tower,
    "smolvlm": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
}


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
        checkpoint.spare.check(name for name in unread if name.startswith(tower.roots))
    except SetupError as error:
        raise SetupError(f"{error}. To serve text alone, give --language-model-only") from error
    encoder = VisionEncoder(tower, device, threads or usable_cores())
    fingerprint = hashlib.sha256(json.dumps(preprocessor, sort_keys=True).encode()).hexdigest()
    return Vision(tower, encoder, checkpoint.max_positions, fingerprint[:32])


def _read_preprocessor(folder: Path) -> dict[str, Any]:
    """transformers 5 saves it inside the processor's config, and looks there first."""
    nested = read_settings(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")
