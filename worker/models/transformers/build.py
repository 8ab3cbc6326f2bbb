"""Loads a checkpoint through transformers: as a traced program, or to run its sequences in turn."""

from __future__ import annotations

import structlog
import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.models.paged import PagedModel
from tailrace.worker.models.transformers.architecture import Architecture
from tailrace.worker.models.transformers.batching import examine, trace
from tailrace.worker.models.transformers.model import (
    SequenceRunner,
    TransformersModel,
    probe,
    require_finite,
)
from tailrace.worker.models.transformers.weights import StoredLayers
from tailrace.worker.models.weights.reader import MatrixReader, UnusedTensors
from tailrace.worker.utils.files import explained
from tailrace.worker.utils.memory import trim_heap

log = structlog.get_logger()


def build(
    architecture: Architecture,
    matrices: MatrixReader,
    unused: UnusedTensors,
    max_positions: int,
    expert_cache: int | None,
) -> LanguageModel:
    backend, batching = matrices.backend, examine(architecture)
    batching.state_on(backend)  # May refuse it.
    ones = torch.ones(1, 64, device=backend.device)
    activations = backend.rms_norm(ones, ones[0], 1.0).dtype
    layers = StoredLayers(architecture, matrices, unused, activations, expert_cache)
    if batching.obstacle:
        return _serial(architecture, layers, activations)
    return _batched(architecture, layers, max_positions)


def _batched(architecture: Architecture, layers: StoredLayers, max_positions: int) -> PagedModel:
    backend = layers.backend
    with explained("run this model on text", "use another model, or another --dtype"):
        program, batching = trace(architecture, layers.module, layers, max_positions)
    trim_heap()
    forward = program.bind(layers)
    expert_cache = layers.load_experts()
    caches = [backend.allocate(shape, 1) for shape in batching.state]
    step = ForwardBatch([0], [SequenceMetadata(0, 1, [0], [0])], [0])
    with torch.no_grad():
        require_finite(forward(backend.inputs(step, caches), caches))
    return PagedModel(
        backend,
        batching.state,
        forward,
        expert_cache,
        implementation="transformers",
        replays=layers.replays,
        rope_switch=architecture.rope_switch,
    )


def _serial(
    architecture: Architecture, layers: StoredLayers, dtype: torch.dtype
) -> TransformersModel:
    backend = layers.backend
    runner = SequenceRunner(layers.fill_module(), backend.device, architecture.vocab_size)
    layers.load_experts()
    traits = probe(runner, dtype, architecture.max_positions)
    if not (traits.takes_chunks and traits.copies):
        log.warning(
            "The model's cache cannot always be restored, so some tokens will be recomputed",
            continues=traits.continues,
            takes_chunks=traits.takes_chunks,
            copies=traits.copies,
        )
    return TransformersModel(runner, traits, backend.page_size, architecture.rope_switch)
