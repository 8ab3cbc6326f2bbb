"""Starts a worker, and runs it until a signal has drained it."""

from __future__ import annotations

import gc
import itertools
import signal
import sys
from functools import partial

import msgspec
import structlog

from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.connection import check_server
from tailrace.protocol.consumer import Consumer
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.build import Loader, build_engine
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.grammar import Grammars
from tailrace.worker.engine.speculation.choose import choose_drafts
from tailrace.worker.heartbeat import Heartbeat
from tailrace.worker.intake import Intake
from tailrace.worker.loop import Worker
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.sizes import rank_shapes
from tailrace.worker.options import check_options
from tailrace.worker.ranks.group import Group
from tailrace.worker.ranks.model import start_ranks
from tailrace.worker.ranks.placement import rank_devices, rank_threads
from tailrace.worker.ranks.vigil import DRAIN
from tailrace.worker.served import ServedModel
from tailrace.worker.settings import WorkerSettings
from tailrace.worker.text.template import ChatTemplate
from tailrace.worker.text.tokenizer import Tokenizer
from tailrace.worker.vision import load_vision

log = structlog.get_logger()


def run(settings: WorkerSettings) -> None:
    check_server(settings.redis_url)
    _clear_health_file(settings)
    with Group() as group:
        _serve(settings, group)


def _serve(settings: WorkerSettings, group: Group) -> None:
    engine, model = load(settings, group)
    queue = Consumer(
        settings.redis_url,
        settings.cell,
        names=settings.names,
        fingerprint=model.fingerprint,
        max_model_len=model.max_model_len,
        lease=settings.lease,
        has_vision=model.vision is not None,
    )
    worker = Worker(queue, engine, model, settings.stream_interval)
    _drain_on_signals(worker, settings.grace_period)
    sys.setswitchinterval(0.0005)  # Rendering a long chat must not keep the engine from the GIL.
    gc.freeze()  # Or each full collection would walk torch's objects, and stall every stream.
    with Heartbeat(worker, settings, group) as heartbeat, Intake(worker, model):
        group.leave = heartbeat.stop
        log.info("worker ready", worker=queue.id, model=settings.names[0])
        worker.run()
    log.info("worker stopped", worker=queue.id)


def load(settings: WorkerSettings, group: Group | None = None) -> tuple[Engine, ServedModel]:
    """Several ranks need a `group`."""
    ranks = settings.tensor_parallel_size
    device, *others = rank_devices(settings)
    checkpoint = Checkpoint.open(
        settings.model,
        settings.revision,
        settings.hf_overrides,
        settings.trust_remote_code,
        vet=partial(check_options, settings),
    )
    tokenizer = Tokenizer.load(checkpoint.folder)
    template = ChatTemplate.load(
        checkpoint.folder,
        tokenizer,
        settings.chat_template,
        dialect=settings.dialect,
        defaults=settings.default_template_kwargs,
    )
    drafts = choose_drafts(settings.speculate, settings.draft_model, checkpoint, tokenizer)
    draft_shapes = drafts.shapes if isinstance(drafts, Checkpoint) else []
    try:
        backend = select_backend(
            device=device,
            dtype=settings.dtype,
            # transformers needs torch's threads, which the native kernels would take.
            kernels=settings.kernels if isinstance(checkpoint, NativeCheckpoint) else "reference",
            threads=rank_threads(settings),
            stored_dtype=checkpoint.dtype,
            shapes=rank_shapes(checkpoint, ranks) + draft_shapes,
            kv_cache_dtype=settings.kv_cache_dtype,
        )
    except BackendError as error:
        raise SetupError(str(error)) from error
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
        ranks=ranks,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantize=settings.quantize,
        dialect=template.dialect.name,
        max_model_len=max_model_len,
    )
    own_stop_ids = frozenset(i for i in checkpoint.stop_ids | {tokenizer.eos_id} if i is not None)
    stop_ids = frozenset(
        i for i in template.dialect.stop_ids(tokenizer, own_stop_ids) if i < checkpoint.vocab_size
    )
    return engine, ServedModel(
        tokenizer=tokenizer,
        template=template,
        weights_fingerprint=checkpoint.fingerprint,
        vocab_size=checkpoint.vocab_size,
        max_model_len=max_model_len,
        stop_ids=stop_ids,
        grammars=Grammars(tokenizer, checkpoint.vocab_size, stop_ids),
        sampling_defaults=msgspec.structs.replace(
            checkpoint.sampling_defaults, **settings.default_sampling
        ),
        thinking_budget=settings.thinking_budget,
        max_output_tokens=settings.max_output_tokens,
        vision=vision,
    )


def _drain_on_signals(worker: Worker, grace_period: float) -> None:
    received = itertools.count()

    def drain(number: int, _: object) -> None:
        # One signal to the whole process group also comes through each follower, in any order.
        is_second = number != DRAIN and next(received) > 0
        if is_second or not worker.draining:
            worker.drain(grace_period)

    for number in (signal.SIGTERM, signal.SIGINT, DRAIN):
        signal.signal(number, drain)


def _clear_health_file(settings: WorkerSettings) -> None:
    if (path := settings.health_file) is not None:
        try:
            path.unlink(missing_ok=True)
            path.with_name(f"{path.name}.probe").touch()
            path.with_name(f"{path.name}.probe").unlink()
        except OSError as error:
            raise SetupError(
                f"Cannot write {path} ({error.strerror}); choose another --health-file"
            ) from error
