"""From a worker's settings to a warm engine, and the model that it serves."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import structlog

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Sampling
from tailrace.worker.disk_cache import disk_cache
from tailrace.worker.distributed import rendezvous
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.model import start_ranks
from tailrace.worker.distributed.placement import Node, rank_devices, rank_threads
from tailrace.worker.engine.adapters import AdapterSlots
from tailrace.worker.engine.build import Drafts, Loader, build_engine
from tailrace.worker.engine.cache.sizing import default_host_size
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.pooling.build import build_pooling_engine
from tailrace.worker.engine.pooling.engine import PoolingEngine
from tailrace.worker.engine.preflight import preflight
from tailrace.worker.engine.tiers import TierOptions
from tailrace.worker.jobs.adapters import AdapterCatalog, base_of
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.models.adapters import is_adapter
from tailrace.worker.models.checkpoint import (
    Checkpoint,
    EncoderCheckpoint,
    NativeCheckpoint,
    TransformersCheckpoint,
)
from tailrace.worker.models.config.model import ModelConfig
from tailrace.worker.models.config.parallel import check_size
from tailrace.worker.models.digest import strict_fingerprint
from tailrace.worker.models.loader import load_model, obstacle_to_batching
from tailrace.worker.models.pooling.text import PoolingText
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.text.grammar.matcher import GrammarCompiler
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tailrace.worker.utils.devices import bytes_of, has_own_memory, limit_memory, total_memory
from tailrace.worker.vision.vision import Vision, load_vision

if TYPE_CHECKING:
    from tailrace.worker.models.transformers.architecture import Architecture

# The options that only batched models support. For each: the value that a model has when it runs
# one sequence at a time, and why it refuses any other but `auto`. With no reason, it only warns.
_BATCHED_ONLY: dict[str, tuple[Any, str | None]] = {
    # transformers needs torch's threads, which the native kernels would take.
    "kernels": ("reference", "cannot use the {} kernels"),
    "kv_cache_dtype": ("auto", "has no {} KV cache"),
    "speculate": ("off", None),
    "draft_model": (None, None),
}

log = structlog.get_logger()


def load(
    settings: WorkerSettings, group: RankGroup | None = None
) -> tuple[Engine | PoolingEngine, ServedModel]:
    """Several ranks need a `group`."""
    device = rank_devices(settings)[0]
    settings, checkpoint, adapters = describe(settings)
    layers = adapters.layers if adapters else None
    if checkpoint.task != "generate":
        return _load_pooling(settings, checkpoint, device)
    tokenizer, template = load_text(settings, checkpoint)
    if isinstance(checkpoint, TransformersCheckpoint):
        settings = transformers_options(settings, checkpoint.architecture)
    drafts = choose_drafts(settings, tokenizer)
    backend = _backend(settings, checkpoint, drafts, device)
    preflight(settings, checkpoint, drafts, backend)
    checkpoint = checkpoint.downloaded()
    drafts = drafts.downloaded() if isinstance(drafts, Checkpoint) else drafts
    loader: Loader = partial(load_model, adapters=layers)
    if settings.tensor_parallel_size > 1:
        assert group is not None
        loader = start_ranks(group, settings, checkpoint, backend, layers)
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
        adapters=AdapterSlots(layers) if layers else None,
        tiers=_tiers(settings, checkpoint, backend, vision),
    )
    if adapters:
        adapters.start(settings.names[0])
    log.info(
        "model loaded",
        implementation=engine.model.implementation,
        batched=engine.model.batched,
        kernels=backend.name,
        device=str(backend.device),
        ranks=settings.tensor_parallel_size,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=settings.quantize,
        kv_cache_dtype=settings.kv_cache_dtype,
        dialect=template.dialect.name,
        max_model_len=max_model_len,
    )
    return engine, _served(
        settings, checkpoint, tokenizer, template, vision, max_model_len, adapters
    )


def attend(settings: WorkerSettings) -> tuple[Node, rendezvous.Peer]:
    """For a node other than 0: gets the weights, and waits until the group is complete."""
    rank_devices(settings)
    # Adapters come from rank 0.
    settings, checkpoint, _ = describe(replace(settings, loras=(), lora_dir=None))
    if checkpoint.task != "generate":
        check_pooling_options(settings, checkpoint)
    checkpoint = checkpoint.downloaded()
    terms = rendezvous.terms_of(settings, strict_fingerprint(settings, checkpoint))
    network, leader = rendezvous.attend(settings, terms)
    return Node.of(settings, checkpoint, network), leader


def describe(settings: WorkerSettings) -> tuple[WorkerSettings, Checkpoint, AdapterCatalog | None]:
    """What will be loaded. If `--model` is an adapter, the settings come back naming its base."""
    try:
        checkpoint, own_adapter = _describe(settings), None
    except SetupError:  # Asking first would cost every other model more requests to the hub.
        if not is_adapter(settings.model, settings.revision):
            raise
        settings, own_adapter = base_of(settings)
        checkpoint = _describe(settings)
    return settings, checkpoint, _adapters(settings, checkpoint, own_adapter)


def _describe(settings: WorkerSettings) -> Checkpoint:
    return Checkpoint.describe(
        settings.model,
        settings.revision,
        settings.hf_overrides,
        settings.trust_remote_code,
        check_config=partial(check_options, settings),
        native=settings.model_impl != "transformers",
    )


def _load_pooling(
    settings: WorkerSettings, checkpoint: Checkpoint, device: str
) -> tuple[PoolingEngine, ServedModel]:
    check_pooling_options(settings, checkpoint)
    text = PoolingText.load(checkpoint)
    backend = _backend(settings, checkpoint, None, device)
    preflight(settings, checkpoint, None, backend)
    checkpoint = checkpoint.downloaded()
    engine, max_model_len = build_pooling_engine(checkpoint, backend, settings)
    log.info(
        "model loaded",
        task=checkpoint.task,
        dimensions=checkpoint.dimensions,
        kernels=backend.name,
        device=str(backend.device),
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=settings.quantize,
        max_model_len=max_model_len,
    )
    return engine, ServedModel(
        tokenizer=text.tokenizer,
        template=ChatTemplate(None, text.tokenizer),
        weights_fingerprint=checkpoint.fingerprint,
        vocab_size=checkpoint.vocab_size,
        max_model_len=max_model_len,
        stop_ids=frozenset(),
        grammars=GrammarCompiler(text.tokenizer, checkpoint.vocab_size, ()),
        sampling_defaults=Sampling(),
        task=checkpoint.task,
        pooling=text,
        dimensions=checkpoint.dimensions,
    )


def _backend(
    settings: WorkerSettings, checkpoint: Checkpoint, drafts: Drafts, device: str
) -> Backend:
    draft_shapes = drafts.shapes if isinstance(drafts, Checkpoint) else []
    try:
        backend = select_backend(
            device=device,
            dtype=settings.dtype,
            kernels=settings.kernels,
            threads=rank_threads(settings),
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.rank_shapes(settings.tensor_parallel_size) + draft_shapes,
            kv_cache_dtype=settings.kv_cache_dtype,
            overflows_float16=checkpoint.description.overflows_float16,
            prefers_float16=isinstance(checkpoint, EncoderCheckpoint),
        )
    except BackendError as error:
        raise SetupError(str(error)) from error
    limit_memory(backend.device, settings.device_memory)
    return backend


def _tiers(
    settings: WorkerSettings, checkpoint: Checkpoint, backend: Backend, vision: Vision | None
) -> TierOptions:
    size, device, ranks = settings.host_cache_size, backend.device, settings.tensor_parallel_size
    if size is None and has_own_memory(device):
        share = bytes_of(settings.device_memory or 1.0, device) / total_memory(device)
        size = default_host_size(ranks * min(1.0, share))
    disk = disk_cache(settings, checkpoint, backend, vision)
    return TierOptions(size or 0, settings.host_cache_size is None, disk, ranks)


def check_pooling_options(settings: WorkerSettings, checkpoint: Checkpoint) -> None:
    """Options of generation do no harm here, and one command may give them to all its models."""
    if settings.tensor_parallel_size > 1:
        raise SetupError(
            f"A model whose task is `{checkpoint.task}` runs on one device; leave out "
            "--tensor-parallel-size, and start a worker on each"
        )
    if settings.speculate != "off" or settings.draft_model is not None:
        log.warning(f"This model's task is `{checkpoint.task}`, so it runs without drafts")
    if settings.host_cache_size or settings.disk_cache:
        log.warning(f"This model's task is `{checkpoint.task}`, so it runs without cache tiers")


def check_options(settings: WorkerSettings, config: ModelConfig | Architecture) -> None:
    """Refuses what a model cannot do, before its download."""
    if settings.draft_model is not None and settings.speculate != "off":
        raise SetupError(
            f"--speculate {settings.speculate} and --draft-model both make drafts; "
            "leave out one of them"
        )
    if isinstance(config, ModelConfig):
        check_size(config, settings.tensor_parallel_size)
        return
    if settings.tensor_parallel_size > 1:
        raise SetupError(
            "This model runs through transformers, which Tailrace cannot split over devices; "
            "leave out --tensor-parallel-size"
        )
    obstacle = obstacle_to_batching(config)
    for name, (fixed, reason) in _BATCHED_ONLY.items():
        if obstacle and reason and (value := getattr(settings, name)) not in (fixed, "auto"):
            raise SetupError(
                f"This model runs through transformers one sequence at a time, since {obstacle}, "
                f"and so {reason.format(value)}; leave out --{name.replace('_', '-')}"
            )


def _adapters(
    settings: WorkerSettings, checkpoint: Checkpoint, own: Path | None
) -> AdapterCatalog | None:
    if not (own or settings.loras or settings.lora_dir):
        return None
    remedy = "merge the adapter into the model with PEFT, and serve that"
    if checkpoint.task != "generate":
        raise SetupError(f"A model whose task is `{checkpoint.task}` takes no adapter; {remedy}")
    if isinstance(checkpoint, TransformersCheckpoint):
        raise SetupError(f"A model that runs through transformers takes no adapter; {remedy}")
    return AdapterCatalog(settings, checkpoint.weights, own)


def transformers_options(settings: WorkerSettings, architecture: Architecture) -> WorkerSettings:
    """The settings with which a model runs through transformers, after `check_options`."""
    if not obstacle_to_batching(architecture):
        return settings
    if settings.speculate != "off" or settings.draft_model is not None:
        log.warning("This model runs one sequence at a time, and so without drafts")
    return replace(settings, **{name: fixed for name, (fixed, _) in _BATCHED_ONLY.items()})


def choose_drafts(settings: WorkerSettings, tokenizer: Tokenizer) -> Drafts:
    """Checks a draft model against the served model's tokenizer, before any weight is loaded."""
    if (name := settings.draft_model) is None:
        return None if settings.speculate == "off" else "ngram"
    try:
        draft = Checkpoint.describe(name)
        own = draft.source.tokenizer()
    except SetupError as error:
        raise SetupError(f"Cannot use --draft-model {name}: {error}") from error
    if draft.task != "generate":
        raise SetupError(
            f"The draft model {name} has the task `{draft.task}`; use one that generates"
        )
    if isinstance(draft, TransformersCheckpoint) and obstacle_to_batching(draft.architecture):
        raise SetupError(
            f"The draft model {name} would run through transformers one sequence at a time, and "
            "so cannot take tokens back; use one that is batched"
        )
    for id in range(max(own.size, tokenizer.size)):
        theirs, ours = own.backend.id_to_token(id), tokenizer.backend.id_to_token(id)
        if theirs != ours:
            raise SetupError(
                f"The draft model {name} has another vocabulary than the served one: its token "
                f"{id} is {theirs!r}, not {ours!r}; use a smaller model with the same tokenizer"
            )
    return draft


def load_text(settings: WorkerSettings, checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate]:
    checkpoint.generation.check()
    tokenizer = checkpoint.source.tokenizer()
    template = ChatTemplate.load(
        checkpoint.source.templates(),
        tokenizer,
        settings.chat_template,
        dialect=settings.dialect,
        defaults=settings.default_template_kwargs,
    )
    return tokenizer, template


def _served(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    vision: Vision | None,
    max_model_len: int,
    adapters: AdapterCatalog | None,
) -> ServedModel:
    own_stop_ids = frozenset(i for i in checkpoint.stop_ids | {tokenizer.eos_id} if i is not None)
    stop_ids = frozenset(
        i for i in template.dialect.stop_ids(tokenizer, own_stop_ids) if i < checkpoint.vocab_size
    )
    own_adapter = adapters.own.fingerprint if adapters and adapters.own else ""
    return ServedModel(
        adapters=adapters,
        tokenizer=tokenizer,
        template=template,
        weights_fingerprint=checkpoint.pool_fingerprint + own_adapter,
        vocab_size=checkpoint.vocab_size,
        max_model_len=max_model_len,
        stop_ids=stop_ids,
        stop_strings=checkpoint.generation.stop_strings,
        grammars=GrammarCompiler(tokenizer, checkpoint.vocab_size, stop_ids),
        sampling_defaults=msgspec.structs.replace(
            checkpoint.generation.sampling, **settings.default_sampling
        ),
        thinking_budget=settings.thinking_budget,
        max_output_tokens=settings.max_output_tokens,
        vision=vision,
    )
