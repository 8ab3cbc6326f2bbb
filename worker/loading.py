"""Refuses the settings that a model cannot honour, before its weights are downloaded.

From a worker's settings to a warm engine, and the model that it serves.
"""

from __future__ import annotations

from functools import partial

import msgspec
import structlog

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.model import start_ranks
from tailrace.worker.distributed.placement import rank_devices, rank_threads
from tailrace.worker.engine.build import Loader, build_engine
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.speculation.choose import Drafts, choose_drafts
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.config.parallel import check_size
from tailrace.worker.models.loader import load_model
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.text.grammar.matcher import Grammars
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tailrace.worker.vision.vision import Vision, load_vision

# A setting, the values of it that the transformers path takes, and why it takes no other.
_NATIVE_ONLY = (
    ("kernels", ("auto", "reference"), "which cannot use the {} kernels"),
    ("kv_cache_dtype", ("auto",), "which has no {} KV cache"),
    ("quantize", (None,), "whose weights Tailrace cannot round"),
    ("expert_cache", (None,), "which keeps every expert in memory"),
    ("tensor_parallel_size", (1,), "which Tailrace cannot split over devices"),
)


def check_options(settings: WorkerSettings, config: ModelConfig | None) -> None:
    """A model that runs through transformers has no `config`."""
    if config is not None:
        check_size(config, settings.tensor_parallel_size)
        return
    for name, allowed, reason in _NATIVE_ONLY:
        if (value := getattr(settings, name)) not in allowed:
            raise SetupError(
                f"This model runs through transformers, {reason.format(value)}; "
                f"leave out --{name.replace('_', '-')}"
            )


log = structlog.get_logger()


def load(settings: WorkerSettings, group: RankGroup | None = None) -> tuple[Engine, ServedModel]:
    """Several ranks need a `group`."""
    device, *others = rank_devices(settings)
    checkpoint = Checkpoint.open(
        settings.model,
        settings.revision,
        settings.hf_overrides,
        settings.trust_remote_code,
        vet=partial(check_options, settings),
    )
    tokenizer, template = load_text(settings, checkpoint)
    drafts = choose_drafts(settings.speculate, settings.draft_model, checkpoint, tokenizer)
    backend = _backend(settings, device, checkpoint, drafts)
    loader: Loader = load_model
    if others:
        assert group is not None
        loader = start_ranks(group, settings, checkpoint, backend)
    vision = None
    if isinstance(checkpoint, NativeCheckpoint) and not settings.language_model_only:
        # First, so that the KV cache is sized by the memory that the tower leaves.
        vision = load_vision(checkpoint, backend, settings.threads)
    engine, max_model_len = build_engine(
        checkpoint,
        backend,
        max_model_len=settings.max_model_len,
        kv_cache_size=settings.kv_cache_size,
        max_sequences=settings.max_sequences,
        max_step_tokens=settings.max_step_tokens,
        expert_cache=settings.expert_cache,
        quantize=settings.quantize,
        drafts=drafts,
        vision=vision,
        load=loader,
    )
    log.info(
        "model loaded",
        implementation=engine.model.implementation,
        kernels=backend.name,
        device=str(backend.device),
        ranks=settings.tensor_parallel_size,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=settings.quantize,
        dialect=template.dialect.name,
        max_model_len=max_model_len,
    )
    return engine, _served(settings, checkpoint, tokenizer, template, vision, max_model_len)


def load_text(settings: WorkerSettings, checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate]:
    checkpoint.generation.check()
    tokenizer = Tokenizer.load(checkpoint.folder)
    template = ChatTemplate.load(
        checkpoint.folder,
        tokenizer,
        settings.chat_template,
        dialect=settings.dialect,
        defaults=settings.default_template_kwargs,
    )
    return tokenizer, template


def _backend(
    settings: WorkerSettings, device: str, checkpoint: Checkpoint, drafts: Drafts
) -> Backend:
    draft_shapes = drafts.shapes if isinstance(drafts, Checkpoint) else []
    try:
        return select_backend(
            device=device,
            dtype=settings.dtype,
            # transformers needs torch's threads, which the native kernels would take.
            kernels=settings.kernels if isinstance(checkpoint, NativeCheckpoint) else "reference",
            threads=rank_threads(settings),
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.rank_shapes(settings.tensor_parallel_size) + draft_shapes,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
    except BackendError as error:
        raise SetupError(str(error)) from error


def _served(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    vision: Vision | None,
    max_model_len: int,
) -> ServedModel:
    own_stop_ids = frozenset(i for i in checkpoint.stop_ids | {tokenizer.eos_id} if i is not None)
    stop_ids = frozenset(
        i for i in template.dialect.stop_ids(tokenizer, own_stop_ids) if i < checkpoint.vocab_size
    )
    return ServedModel(
        tokenizer=tokenizer,
        template=template,
        weights_fingerprint=checkpoint.fingerprint,
        vocab_size=checkpoint.vocab_size,
        max_model_len=max_model_len,
        stop_ids=stop_ids,
        stop_strings=checkpoint.generation.stop_strings,
        grammars=Grammars(tokenizer, checkpoint.vocab_size, stop_ids),
        sampling_defaults=msgspec.structs.replace(
            checkpoint.generation.sampling, **settings.default_sampling
        ),
        thinking_budget=settings.thinking_budget,
        max_output_tokens=settings.max_output_tokens,
        vision=vision,
    )
