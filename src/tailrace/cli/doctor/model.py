"""Whether a model is supported and fits. No weight is downloaded or loaded."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import huggingface_hub

from tailrace.cli.common.options import Values
from tailrace.cli.doctor.host import worker_settings
from tailrace.cli.doctor.kernels import backend_for, time_to_compile
from tailrace.cli.doctor.runner import Finding, Findings, MoreTime
from tailrace.cli.serve.demands import measure
from tailrace.cli.serve.memory import divide
from tailrace.kernels.interface.backend import Backend
from tailrace.worker.engine.build import step_budget
from tailrace.worker.engine.cache.sizing import (
    CacheSizing,
    cpu_cache_size,
    fit_context,
    min_cache_size,
    wanted_context,
)
from tailrace.worker.engine.preflight import check_tensors
from tailrace.worker.jobs.adapters import base_of
from tailrace.worker.loading import (
    check_options,
    check_pooling_options,
    choose_drafts,
    load_text,
    transformers_options,
)
from tailrace.worker.models.adapters import is_adapter
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.config.encoder import BertConfig
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.loader import MemoryNeed, memory_need, obstacle_to_batching, state_on
from tailrace.worker.models.paged import footprint_of
from tailrace.worker.models.pooling.text import PoolingText
from tailrace.worker.models.source import AssumedSource
from tailrace.worker.models.weights.assumed import AssumedWeights
from tailrace.worker.models.weights.formats import NoWeights
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.text.templates.detection import UNKNOWN
from tailrace.worker.utils.devices import bytes_of, free_memory, gib, require_memory

if TYPE_CHECKING:
    from tailrace.worker.models.transformers.architecture import Architecture

_TRIAL_TIME = 120.0  # Seconds, for the trial that shows whether a model can be batched.


def model(values: Values) -> Findings:
    yield MoreTime(time_to_compile(values).seconds + _TRIAL_TIME)
    settings = worker_settings(values)
    if "model" not in values and not (huggingface_hub.is_offline_mode() or _is_cached(settings)):
        yield Finding("skipped", f"{settings.model} is not downloaded yet; --model checks it")
        return
    if is_adapter(settings.model, settings.revision):
        settings, _ = base_of(settings)
    describe = partial(
        Checkpoint.describe,
        settings.model,
        settings.revision,
        settings.hf_overrides,
        settings.trust_remote_code,
        native=settings.model_impl != "transformers",
    )
    try:
        checkpoint = describe()
    except NoWeights as error:
        yield Finding.of("failure", error)
        checkpoint = describe(folder_source=AssumedSource)
        # A tower cannot be built without the settings for its images.
        if not any(checkpoint.folder.glob("*processor_config.json")):
            settings = replace(settings, language_model_only=True)
    config, weights = checkpoint.description, checkpoint.weights
    if checkpoint.pooling:
        check_pooling_options(settings, checkpoint)
    check_options(settings, config)
    if not isinstance(config, ModelConfig):
        settings = transformers_options(settings, config)

    ranks, values = settings.tensor_parallel_size, {**values, "kernels": settings.kernels}
    shapes, is_encoder = checkpoint.rank_shapes(ranks), isinstance(config, BertConfig)
    backend = backend_for(values, checkpoint.dtype, shapes, config.overflows_float16, is_encoder)
    index = weights.index if isinstance(weights, AssumedWeights) else None
    check_tensors(settings, checkpoint, backend)
    yield _implementation(settings.model, config)
    if index:
        yield Finding("ok", f"The model reads the tensors that {index.name} lists")
    step_budget(backend, settings.max_sequences, settings.max_step_tokens)
    wanted = wanted_context(checkpoint.max_positions, settings.max_model_len)
    matrices = MatrixReader(weights, backend, settings.quantize)
    need = memory_need(checkpoint, matrices, settings.expert_cache, ranks)
    if isinstance(weights, AssumedWeights):
        yield _fit(settings, config, backend, need, wanted, "about ")
        return
    yield _fit(settings, config, backend, need, wanted)
    yield from _pooling(checkpoint, wanted) if checkpoint.pooling else _text(settings, checkpoint)


def sharing(values: Values) -> Findings:
    """Whether the `models` fit together."""
    workers = [worker_settings(each) for each in values["models"]]
    yield MoreTime(_TRIAL_TIME * len(workers))
    demands, free = measure(workers, values.get("device_memory"))
    shares = zip(demands, divide(demands, free), strict=True)
    yield Finding("ok", ", ".join(f"{each.model} gets {gib(size)}" for each, size in shares))


def _is_cached(settings: WorkerSettings) -> bool:
    name, revision = settings.model, settings.revision
    found = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return isinstance(found, str)


def _implementation(name: str, config: ModelConfig | Architecture) -> Finding:
    if isinstance(config, ModelConfig):
        facts = {"implementation": "native", "batched": True}
        return Finding("ok", f"{name} runs natively", facts=facts)
    obstacle = obstacle_to_batching(config)
    how = f"one sequence at a time, since {obstacle}" if obstacle else "in batches"
    facts = {"implementation": "transformers", "batched": not obstacle}
    return Finding("ok", f"{name} runs through transformers, {how}", facts=facts)


def _text(settings: WorkerSettings, checkpoint: Checkpoint) -> Findings:
    tokenizer, template = load_text(settings, checkpoint)
    if template.dialect.name == UNKNOWN:
        cause = "No dialect reads its template's tool calls, so requests with tools are refused"
        yield Finding("warning", cause, "pass --dialect or --chat-template")
    else:
        yield Finding("ok", f"Its tokenizer loads, and its dialect is {template.dialect.name}")
    choose_drafts(settings, tokenizer)


def _pooling(checkpoint: Checkpoint, length: int) -> Findings:
    PoolingText.load(checkpoint)
    does = f"reranks pairs of up to {length:,} tokens"
    facts: dict[str, object] = {"task": checkpoint.task}
    if checkpoint.task == "embed":
        does = f"embeds inputs of up to {length:,} tokens in {checkpoint.dimensions} dimensions"
        facts["dimensions"] = checkpoint.dimensions
    yield Finding("ok", f"Its tokenizer loads, and it {does}", facts=facts)


def _fit(
    settings: WorkerSettings,
    config: ModelConfig | Architecture,
    backend: Backend,
    need: MemoryNeed,
    wanted: int,
    about: str = "",
) -> Finding:
    device, ranks = backend.device, settings.tensor_parallel_size
    sharing = settings.node_size if device.type == "cpu" else 1
    weights = need.size * sharing
    free = free_memory(device)
    if settings.device_memory is not None:
        free = min(free, bytes_of(settings.device_memory, device))
    require_memory(weights, device, need.remedy, free)
    fits = f"Its weights take {about}{gib(weights)} of the {gib(free)} free on {device}"
    left = max(free - weights, 0) // sharing
    size, remedy = min_cache_size(device, left, settings.kv_cache_size), "raise --kv-cache-size"
    if not (state := state_on(backend, config, ranks)):
        return Finding("ok", fits)
    if device.type == "cuda" and settings.kv_cache_size is None:
        size, remedy = left, "add GPU memory"  # A bound: the warm-up decides how much is less.
    sizing = CacheSizing(footprint_of(state, backend), backend.page_size)
    required = settings.max_model_len is not None
    if device.type == "cpu" and settings.kv_cache_size is None:
        size = max(size, cpu_cache_size(left, [sizing], wanted, required=required))
    length = fit_context(sizing, size, wanted, remedy, required=required)
    return Finding("ok", f"{fits}, which leaves room for a context of up to {length:,} tokens")
