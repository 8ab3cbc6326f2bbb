"""Loads a checkpoint, sizes its state, and puts an engine together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Literal

import structlog

from tailrace.kernels.interface.backend import Backend, Executor
from tailrace.kernels.interface.copies import STAGING_BYTES
from tailrace.kernels.interface.packed import Scheme
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.adapters import AdapterSlots
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.cache.sizing import (
    CacheSizing,
    cpu_cache_size,
    fit_context,
    min_cache_size,
    wanted_context,
)
from tailrace.worker.engine.cache.tiered import TieredCacheManager
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.profiling import ProfiledModel, gpu_cache_size
from tailrace.worker.engine.runner import ModelRunner
from tailrace.worker.engine.sampling import Sampler
from tailrace.worker.engine.scheduler import Scheduler, StepBudget
from tailrace.worker.engine.speculation.draft_model import DraftModelProposer
from tailrace.worker.engine.speculation.proposer import NgramProposer, Proposer
from tailrace.worker.engine.speculation.speculator import Speculator
from tailrace.worker.engine.tiers import TierOptions, open_tiers
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import LanguageModel
from tailrace.worker.models.loader import load_model
from tailrace.worker.utils.devices import gib
from tailrace.worker.vision.vision import Vision

Loader = Callable[[Checkpoint, Backend, int, int | None, Scheme | None], LanguageModel]
Drafts = Checkpoint | Literal["ngram"] | None  # Where drafts come from.

_DEFAULT_BUDGETS = {
    "cpu": StepBudget(
        sequences=128, tokens=512, scored_tokens=64, prompt_tokens=192, saturating_sequences=32
    ),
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
    adapters: AdapterSlots | None = None,
    tiers: TierOptions | None = None,
) -> tuple[Engine, int]:
    """Returns a warm engine, and the most tokens that one of its sequences may hold."""
    budget = step_budget(backend, max_sequences, max_step_tokens)
    budget = replace(budget, longest_block=vision.longest_block if vision else 0)
    length = wanted_context(checkpoint.max_positions, max_model_len)
    model = load(checkpoint, backend, length, expert_cache, quantize)
    sizing = CacheSizing(model.footprint, backend.page_size, budget.longest_block)

    profiled = [ProfiledModel(model, checkpoint.vocab_size, length, budget.tokens)]
    if isinstance(drafts, Checkpoint):
        draft_length = min(length, drafts.max_positions)
        draft = load_model(drafts, backend, draft_length, quantize=quantize)
        draft_length = min(draft_length, draft.footprint.rope_switch or length)
        # Its prefill holds up every stream, and the watchdog allows no time for it. So a larger
        # --max-step-tokens does not apply.
        default = _DEFAULT_BUDGETS[backend.device.type]
        draft_tokens = min(default.tokens, default.prompt_tokens)
        profiled.append(ProfiledModel(draft, drafts.vocab_size, draft_length, draft_tokens))

    model.spare_memory()  # What loading took for a while does not count.
    free = model.spare_memory()
    size = min_cache_size(backend.device, free, kv_cache_size)
    remedy = "raise --kv-cache-size"
    if backend.device.type == "cuda":
        log.info("warming up; the first start compiles kernels, which takes minutes")
        if max_model_len and kv_cache_size is None:  # Shrink the step rather than the context.
            size = max(size, sizing.bytes_for(length))
        left, budget = gpu_cache_size(backend, profiled, vision, budget, size)
        model.spare_memory()  # Hands back what the warm-up held.
        if kv_cache_size is None:
            size = max(left - STAGING_BYTES, left // 2) if tiers else left
            remedy = "add GPU memory (see --tensor-parallel-size)"
    elif kv_cache_size is None:
        models = [sizing]
        models += [CacheSizing(each.model.footprint, backend.page_size) for each in profiled[1:]]
        free -= expert_cache or 0  # It fills later, and looks free until then.
        size = max(size, cpu_cache_size(free, models, length, required=max_model_len is not None))

    proposer: Proposer | None = NgramProposer() if drafts == "ngram" else None
    if isinstance(drafts, Checkpoint):
        # Both models get room for as many sequences.
        draft_sizing = CacheSizing(draft.footprint, backend.page_size)
        needs = draft_sizing.bytes_for(length)
        share = size * needs // (sizing.bytes_for(length) + needs)
        size -= share
        if not (draft_length := draft_sizing.longest(share, draft_length)):
            raise SetupError(f"The KV cache has no room for the draft model; {remedy}")
        draft_budget = budget.capped(draft_tokens)
        state = allocate(draft, backend, draft_sizing, share, draft_length, draft_budget, "draft")
        sampler = Sampler(backend.sampler(budget.sampler_limits(checkpoint.vocab_size)))
        sizes = drafts.vocab_size, checkpoint.vocab_size
        proposer = DraftModelProposer(*state, sampler, *sizes, runs_ahead=backend.runs_ahead)
    length = fit_context(sizing, size, length, remedy, required=max_model_len is not None)

    scheduler, executor = allocate(
        model, backend, sizing, size, length, budget, "served", adapters, tiers
    )
    if (sequences := scheduler.budget.sequences) < budget.sequences and max_sequences:
        log.warning(f"the KV cache limits the batch; {remedy}", max_sequences=sequences)
    runner, speculator = ModelRunner(backend, executor, adapters), Speculator(scheduler, proposer)
    sampler = Sampler(backend.sampler(scheduler.budget.sampler_limits(checkpoint.vocab_size)))
    runs_ahead = backend.runs_ahead and model.batched  # Any other takes token ids on the host.
    return Engine(model, scheduler, runner, sampler, speculator, runs_ahead=runs_ahead), length


def allocate(
    model: LanguageModel,
    backend: Backend,
    sizing: CacheSizing,
    size: int,
    length: int,
    budget: StepBudget,
    role: str,
    adapters: AdapterSlots | None = None,
    tiers: TierOptions | None = None,
) -> tuple[Scheduler, Executor]:
    capacity = sizing.divide(size, length, budget.sequences, budget.tokens)
    options: dict[str, Any] = {
        "window": model.footprint.window,
        "private_pages": model.footprint.private_pages,
        "rope_switch": model.footprint.rope_switch,
        "step_tokens": budget.tokens,
        "longest_block": sizing.longest_block,
        "max_length": length,
    }
    cache = KVCacheManager(capacity, backend.page_size, **options)
    sequences = min(budget.sequences, cache.max_sequences)
    log.info(
        "KV cache divided", model=role, size=gib(size), **asdict(capacity), max_sequences=sequences
    )

    executor = model.executor(capacity, sequences)
    for tokens in (min(length, budget.tokens, backend.page_size), 1):
        ModelRunner(backend, executor).dummy_step(SequenceMetadata(0, tokens, [0], [0], NOWHERE, 0))
    longest_step = min(length, budget.tokens)
    if tiers and (opened := open_tiers(tiers, model, backend, executor, capacity, longest_step)):
        cache = TieredCacheManager(opened, capacity, backend.page_size, **options)
    return Scheduler(cache, budget, role, adapters), executor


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
