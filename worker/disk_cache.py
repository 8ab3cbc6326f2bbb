"""Which of the blocks in the folder of `--disk-cache` are a model's own."""

from __future__ import annotations

import hashlib
import json
from importlib import metadata

from tailrace.kernels.interface.backend import Backend
from tailrace.worker.distributed.rendezvous import source_digest
from tailrace.worker.models.checkpoint import Checkpoint, TransformersCheckpoint
from tailrace.worker.models.digest import strict_fingerprint
from tailrace.worker.models.offload.interface import DiskCache
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.vision.vision import Vision


def disk_cache(
    settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend, vision: Vision | None
) -> DiskCache | None:
    """Of a checkpoint that is downloaded. Each rank adds its own layout to the identity."""
    if settings.disk_cache is None:
        return None
    identity = (
        strict_fingerprint(settings, checkpoint),
        source_digest(),  # A fix to a model must not meet the blocks that its fault made.
        isinstance(checkpoint, TransformersCheckpoint) and metadata.version("transformers"),
        vision and vision.fingerprint,
        backend.name,
        str(backend.dtype),
        str(backend.page_dtype),
        backend.page_size,
        settings.quantize,
        settings.tensor_parallel_size,
    )
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    return DiskCache(str(settings.disk_cache), settings.disk_cache_size, digest)
