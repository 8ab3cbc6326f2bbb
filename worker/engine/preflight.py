"""Makes the refusals of loading a model from its headers alone, so before its weights download."""

from dataclasses import replace

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.ranks import Ranks
from tailrace.worker.engine.build import Drafts, step_budget
from tailrace.worker.engine.cache.sizing import (
    CacheSizing,
    fit_context,
    min_cache_size,
    wanted_context,
)
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint, TransformersCheckpoint
from tailrace.worker.models.layers.builder import Builder
from tailrace.worker.models.loader import memory_need, state_on
from tailrace.worker.models.paged import footprint_of
from tailrace.worker.models.pooling.loader import check_pooling_tensors
from tailrace.worker.models.weights.outline import OutlineReader
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.utils.devices import free_memory, require_memory
from tailrace.worker.vision.vision import load_vision


def preflight(
    settings: WorkerSettings, checkpoint: Checkpoint, drafts: Drafts, backend: Backend
) -> None:
    """With every weight on disk there is nothing to save: loading makes the same checks."""
    if not (checkpoint.is_remote or (isinstance(drafts, Checkpoint) and drafts.is_remote)):
        return
    step_budget(backend, settings.max_sequences, settings.max_step_tokens)
    wanted_context(checkpoint.max_positions, settings.max_model_len)
    check_tensors(settings, checkpoint, backend)
    if isinstance(drafts, Checkpoint):
        text_alone = replace(
            settings, language_model_only=True, expert_cache=None, tensor_parallel_size=1
        )
        check_tensors(text_alone, drafts, backend)
    _check_memory(settings, checkpoint, backend)


def check_tensors(settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend) -> None:
    """Builds the model with no values, which finds tensors that are missing, odd or left over."""
    if checkpoint.pooling is not None:
        check_pooling_tensors(checkpoint)
        return
    if isinstance(checkpoint, TransformersCheckpoint):
        from tailrace.worker.models.transformers import weights

        weights.check_tensors(checkpoint.architecture, checkpoint.weights, checkpoint.unused)
        if settings.expert_cache is not None:
            reader = MatrixReader(checkpoint.weights, backend, settings.quantize)
            weights.check_expert_cache(checkpoint.architecture, reader, settings.expert_cache)
        return
    assert isinstance(checkpoint, NativeCheckpoint)
    matrices = OutlineReader.of(checkpoint.weights, settings.quantize)
    ranks = Ranks(0, settings.tensor_parallel_size)
    builder = Builder(checkpoint.config, matrices, 1, ranks, checkpoint.shared_table)
    checkpoint.family.build(checkpoint.config, builder)
    checkpoint.unused.check_text(builder.unread)
    if settings.expert_cache is not None:
        builder.expert_loader.slots_in(settings.expert_cache, backend)
    if not settings.language_model_only:
        load_vision(replace(checkpoint, weights=matrices.weights), matrices.backend)


def _check_memory(settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend) -> None:
    device, ranks = backend.device, settings.tensor_parallel_size
    matrices = MatrixReader(checkpoint.weights, backend, settings.quantize)
    weights, remedy = memory_need(checkpoint, matrices, settings.expert_cache, ranks)
    require_memory(weights * (settings.node_size if device.type == "cpu" else 1), device, remedy)
    free = free_memory(device) - weights
    if settings.kv_cache_size is None:
        size, remedy = free, "free some memory"  # A bound: loading decides how much is less.
    else:
        size, remedy = min_cache_size(device, free, settings.kv_cache_size), "raise --kv-cache-size"
    if state := state_on(backend, checkpoint.description, ranks):
        sizing = CacheSizing(footprint_of(state, backend), backend.page_size)
        fit_context(sizing, size, settings.max_model_len or 1, remedy, required=True)
