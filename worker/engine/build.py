"""Loads a checkpoint, sizes its state, and puts an engine together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import structlog

from tailrace.kernels.interface.backend import NOWHERE, Backend, Executor, SequenceMetadata
from tailrace.kernels.interface.packed import Scheme
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.profiling import ProfiledModel, profile_memory
from tailrace.worker.engine.recovery import cpu_cache_size, gpu_cache_size, min_cache_size
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.scheduler import Scheduler, StepBudget
from tailrace.worker.engine.speculation.choose import Drafts
from tailrace.worker.engine.speculation.draft_model import DraftModelProposer
from tailrace.worker.engine.speculation.ngram import NgramProposer
from tailrace.worker.engine.speculation.proposer import Proposer
from tailrace.worker.engine.speculation.speculator import Speculator
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.models.loader import load_model
from tailrace.worker.utils.devices import gib
from tailrace.worker.vision.vision import Vision

Loader = Callable[[Checkpoint, Backend, int, int | None, Scheme | None], LanguageModel]

_DEFAULT_BUDGETS = {
    "cpu": StepBudget(sequences=128, tokens=512, scored_tokens=64, prompt_tokens=192),
    "cuda": StepBudget(sequences=256, tokens=8192, scored_tokens=256),
}

log = structlog.get_logger()


def build_engine(
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    max_model_len: int | None = None,
    kv_cache_size: int | None = None,
    max_sequences: int | None = None,
    max_step_tokens: int | None = None,
    expert_cache: int | None = None,
    quantize: Scheme | None = None,
    drafts: Drafts = None,
    vision: Vision | None = None,
    load: Loader = load_model,
) -> tuple[Engine, int]:
    """Returns a warm engine, and the most tokens that one of its sequences may hold."""
    default = _DEFAULT_BUDGETS[backend.device.type]
    budget = step_budget(backend, max_sequences, max_step_tokens)
    length = wanted_context(checkpoint.max_positions, max_model_len)
    model = load(checkpoint, backend, length, expert_cache, quantize)
    sizing = CacheSizing(model.footprint, backend.page_size)

    trial = [ProfiledModel(model, checkpoint.vocab_size, length, lambda budget: budget)]
    if isinstance(drafts, Checkpoint):
        reach = min(length, drafts.max_positions)
        small = load_model(drafts, backend, reach, quantize=quantize)
        trial.append(
            ProfiledModel(small, drafts.vocab_size, reach, partial(_draft_budget, default))
        )

    model.room()  # What loading took for a while does not count.
    free = model.room()
    size = min_cache_size(backend.device, free, kv_cache_size)
    remedy = "raise --kv-cache-size"
    if backend.device.type == "cuda":
        log.info("warming up; the first start compiles kernels, which takes minutes")
        if max_model_len and kv_cache_size is None:  # It was asked for, so the step gives way.
            size = max(size, sizing.bytes_of(sizing.least(length)))
        left, budget = gpu_cache_size(partial(profile_memory, backend, trial, vision), budget, size)
        model.room()  # Hands back what the warm-up held.
        if kv_cache_size is None:
            size, remedy = left, "add GPU memory (see --tensor-parallel-size)"
    elif kv_cache_size is None:
        models = [CacheSizing(each.model.footprint, backend.page_size) for each in trial]
        free -= expert_cache or 0  # It fills later, and looks free until then.
        size = max(size, cpu_cache_size(free, models, length, required=max_model_len is not None))

    proposer: Proposer | None = NgramProposer() if drafts == "ngram" else None
    if isinstance(drafts, Checkpoint):
        share = sizing.share_of(small.footprint, size, length)
        size -= share
        if not (reach := CacheSizing(small.footprint, backend.page_size).longest(share, reach)):
            raise SetupError(f"The KV cache has no room for the draft model; {remedy}")
        state = _allocate(small, backend, share, reach, _draft_budget(default, budget), "draft")
        proposer = DraftModelProposer(*state, backend, drafts.vocab_size, checkpoint.vocab_size)
    length = fit_context(sizing, size, length, remedy, required=max_model_len is not None)

    scheduler, executor = _allocate(model, backend, size, length, budget, "served")
    if (sequences := scheduler.budget.sequences) < budget.sequences and max_sequences:
        log.warning(f"the KV cache limits the batch; {remedy}", max_sequences=sequences)
    speculator = Speculator(scheduler, proposer)
    return Engine(scheduler, ModelRunner(backend, executor), model, speculator), length


def wanted_context(max_positions: int, max_model_len: int | None) -> int:
    if max_model_len and max_model_len > max_positions:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but the model has {max_positions} positions; "
            "lower it, or scale RoPE with --hf-overrides"
        )
    return max_model_len or max_positions


def fit_context(sizing: CacheSizing, size: int, length: int, remedy: str, *, required: bool) -> int:
    """As much of `length` as a KV cache of `size` bytes holds."""
    if (room := sizing.longest(size, length)) < length:
        if required or not room:
            raise SetupError(
                f"A context of {length} tokens needs a KV cache of "
                f"{gib(sizing.bytes_of(sizing.least(length)))}, and this one holds {room} tokens; "
                f"{remedy}{' or lower --max-model-len' if room else ''}"
            )
        log.warning(f"the KV cache limits the context; {remedy}", max_model_len=room)
    return room


def _draft_budget(default: StepBudget, budget: StepBudget) -> StepBudget:
    # Its reading of a prompt holds up every stream, and the watchdog allows no time for it. So a
    # larger --max-step-tokens does not apply.
    tokens = max(budget.sequences, min(budget.tokens, default.tokens, default.prompt_tokens))
    return replace(budget, tokens=tokens)


def _allocate(
    model: LanguageModel, backend: Backend, size: int, length: int, budget: StepBudget, role: str
) -> tuple[Scheduler, Executor]:
    capacity = CacheSizing(model.footprint, backend.page_size).divide(size, length, budget)
    store = KVCacheManager(
        capacity,
        backend.page_size,
        window=model.footprint.window,
        private_pages=model.footprint.private_pages,
        step_tokens=budget.tokens,
        max_length=length,
    )
    scheduler = Scheduler(store, budget)
    sequences = scheduler.budget.sequences
    log.info(
        "KV cache divided", model=role, size=gib(size), **asdict(capacity), max_sequences=sequences
    )

    executor = model.executor(capacity, sequences)
    for tokens in (min(length, budget.tokens, backend.page_size), 1):
        ModelRunner(backend, executor).exercise(SequenceMetadata(0, tokens, [0], [0], NOWHERE, 0))
    return scheduler, executor


def step_budget(backend: Backend, sequences: int | None, tokens: int | None) -> StepBudget:
    default = _DEFAULT_BUDGETS[backend.device.type]
    if tokens is not None:  # Whoever sets it has chosen how long a step may take.
        default = replace(default, prompt_tokens=tokens)
    tokens = tokens or max(default.tokens, sequences or 0)
    if sequences is not None and sequences > tokens:
        raise SetupError(
            f"--max-sequences ({sequences}) exceeds --max-step-tokens ({tokens}), but every "
            "running sequence takes a token of each step; raise the second"
        )
    return replace(default, sequences=sequences or min(default.sequences, tokens), tokens=tokens)
