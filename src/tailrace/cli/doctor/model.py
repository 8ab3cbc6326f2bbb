"""Whether a model is supported and fits. No weight is downloaded or loaded."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from tailrace.cli.common.options import Values
from tailrace.cli.doctor.host import worker_settings
from tailrace.cli.doctor.kernels import backend_for, time_to_compile
from tailrace.cli.doctor.runner import Finding, Findings
from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.packed import PACKINGS
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.build import step_budget
from tailrace.worker.engine.cache.sizing import (
    CacheSizing,
    cpu_cache_size,
    fit_context,
    min_cache_size,
    wanted_context,
)
from tailrace.worker.loading import check_options, choose_drafts, load_text, transformers_options
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint, local_folder
from tailrace.worker.models.config.model import ModelConfig, with_overrides
from tailrace.worker.models.config.parallel import config_share
from tailrace.worker.models.loader import MemoryNeed, footprint_of, memory_need
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.weights import hub
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.text.templates.detection import UNKNOWN
from tailrace.worker.utils.devices import SMALLER_MODEL, free_memory, gib, require_memory
from tailrace.worker.utils.files import read_json
from tailrace.worker.utils.tensor_files import NoWeights, weight_files


def model(values: Values) -> Findings:
    yield time_to_compile(values)
    settings = worker_settings(values)
    if folder := local_folder(settings.model, settings.revision):
        yield from _examine(values, folder, downloads=False)
        return
    if "model" in values or huggingface_hub.is_offline_mode():
        folder = hub.fetch_config(settings.model, settings.revision)
    elif not (folder := _cached(settings)):
        yield Finding("skipped", f"{settings.model} is not downloaded yet; --model checks it")
        return
    if all((folder / name).exists() for name in [*weight_files(folder), "tokenizer.json"]):
        yield from _examine(values, folder, downloads=False)
    elif settings.trust_remote_code and "auto_map" in read_json(folder / "config.json"):
        yield Finding("skipped", f"{settings.model} has code of its own, not downloaded yet")
    else:
        with tempfile.TemporaryDirectory() as alone:  # Apart from what half a download has left.
            shutil.copy(folder / "config.json", alone)
            yield from _examine(values, Path(alone), not huggingface_hub.is_offline_mode())


def _cached(settings: WorkerSettings) -> Path | None:
    name, revision = settings.model, settings.revision
    found = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(found).parent if isinstance(found, str) else None


def _examine(values: Values, folder: Path, downloads: bool) -> Findings:
    """`downloads` says that a worker would fetch the weights that the folder lacks."""
    settings, config = worker_settings(values), None

    def check_config(found: ModelConfig | None) -> None:
        nonlocal config
        check_options(settings, config := found)

    checkpoint = None
    try:
        checkpoint = Checkpoint.open(
            os.fspath(folder), None, settings.hf_overrides, settings.trust_remote_code, check_config
        )
    except NoWeights as error:
        if local_folder(settings.model, settings.revision):
            yield Finding.of("failure", error)
        elif not downloads:
            yield Finding("failure", "The weights are not downloaded", "unset HF_HUB_OFFLINE")
    yield Finding("ok", f"{settings.model} runs {'natively' if config else 'through transformers'}")

    fields = with_overrides(read_json(folder / "config.json"), settings.hf_overrides)
    stored = checkpoint.dtype if checkpoint else _declared_dtype(fields)
    if config is None:
        settings = transformers_options(settings)
        backend = backend_for({**values, "kernels": settings.kernels}, stored, [])
    else:
        share = config_share(config, settings.tensor_parallel_size)
        backend = backend_for(values, stored, share.state)
    step_budget(backend, settings.max_sequences, settings.max_step_tokens)
    if described := checkpoint or config:
        wanted_context(described.max_positions, settings.max_model_len)
    if checkpoint:
        yield _fit(settings, config, backend, _measured(settings, checkpoint, backend))
        yield from _text(settings, checkpoint)
    elif estimate := _estimated(settings, fields, backend):
        yield _fit(settings, config, backend, estimate, "about ")
    else:
        yield Finding("skipped", "Its size cannot be told until its weights are downloaded")


def _text(settings: WorkerSettings, checkpoint: Checkpoint) -> Findings:
    tokenizer, template = load_text(settings, checkpoint)
    if template.dialect.name == UNKNOWN:
        cause = "No dialect reads its template's tool calls, so requests with tools are refused"
        yield Finding("warning", cause, "pass --dialect or --chat-template")
    else:
        yield Finding("ok", f"Its tokenizer loads, and its dialect is {template.dialect.name}")
    draft = settings.draft_model
    if draft and not local_folder(draft, None):
        yield Finding("skipped", f"The draft model {draft} is checked only if it is a folder")
    else:
        choose_drafts(settings, tokenizer)


def _declared_dtype(fields: dict[str, Any]) -> torch.dtype:
    name = fields.get("dtype") or fields.get("torch_dtype")
    return {"float32": torch.float32, "float16": torch.float16}.get(str(name), torch.bfloat16)


def _measured(settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend) -> MemoryNeed:
    if not isinstance(checkpoint, NativeCheckpoint):
        return MemoryNeed(checkpoint.parameters * backend.dtype.itemsize, SMALLER_MODEL)
    matrices = MatrixReader(checkpoint.weights, backend, settings.quantize)
    return memory_need(checkpoint, matrices, settings.expert_cache, settings.tensor_parallel_size)


def _estimated(
    settings: WorkerSettings, fields: dict[str, Any], backend: Backend
) -> MemoryNeed | None:
    """Counts the parameters of transformers' own model, built with no memory behind it."""
    import transformers

    from tailrace.worker.models.transformers.architecture import Architecture

    if settings.expert_cache or methods.in_config(fields):  # It takes each tensor's own size.
        return None
    try:
        with torch.device("meta"):
            build: Any = transformers.AutoModelForCausalLM.from_config
            count = build(Architecture.built_in(fields).text).num_parameters()
    except (SetupError, ValueError):  # transformers does not know every family of ours.
        return None
    count //= settings.tensor_parallel_size
    if settings.quantize:
        return MemoryNeed(PACKINGS[settings.quantize].nbytes(1, count), SMALLER_MODEL)
    remedy = "free some, round them with --quantize, or use a smaller model"
    return MemoryNeed(count * backend.dtype.itemsize, remedy)


def _fit(
    settings: WorkerSettings,
    config: ModelConfig | None,
    backend: Backend,
    need: MemoryNeed,
    about: str = "",
) -> Finding:
    device, ranks = backend.device, settings.tensor_parallel_size
    sharing = ranks if device.type == "cpu" else 1
    weights = need.size * sharing
    require_memory(weights, device, need.remedy)
    free = free_memory(device)
    fits = f"Its weights take {about}{gib(weights)} of the {gib(free)} free on {device}"
    left = max(free - weights, 0) // sharing
    size, remedy = min_cache_size(device, left, settings.kv_cache_size), "raise --kv-cache-size"
    if config is None:
        return Finding("ok", fits)
    if device.type == "cuda" and settings.kv_cache_size is None:
        size, remedy = left, "add GPU memory"  # A bound: the warm-up decides how much is less.
    sizing = CacheSizing(
        footprint_of(config_share(config, ranks).state, backend), backend.page_size
    )
    wanted = wanted_context(config.max_positions, settings.max_model_len)
    required = settings.max_model_len is not None
    if device.type == "cpu" and settings.kv_cache_size is None:
        size = max(size, cpu_cache_size(left, [sizing], wanted, required=required))
    length = fit_context(sizing, size, wanted, remedy, required=required)
    return Finding("ok", f"{fits}, which leaves room for a context of up to {length:,} tokens")
