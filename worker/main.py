"""Starts a worker, and runs it until a signal has drained it."""

from __future__ import annotations

import gc
import itertools
import signal
import sys
import time
from contextlib import nullcontext
from typing import NoReturn

import redis
import structlog

from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.cluster_consumer import open_queue
from tailrace.protocol.queue.connection import address, check_server
from tailrace.protocol.queue.consumer import AdapterOffer
from tailrace.protocol.queue.shards import Shards
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.liveness import DRAIN
from tailrace.worker.loading import attend, load
from tailrace.worker.runtime.loop import Heartbeat, WorkerLoop
from tailrace.worker.runtime.preprocess import PreprocessPool
from tailrace.worker.settings import WorkerSettings

_YOUNG_OBJECTS = 5000  # More than a full step makes and frees, so that none sets off a collection.
_DRAINING = signal.SIGTERM, signal.SIGINT, DRAIN

log = structlog.get_logger()


def run(settings: WorkerSettings) -> None:
    _clear_health_file(settings)
    with RankGroup() as group:
        if settings.node_rank:
            _follow(settings, group)
        check_server(settings.redis_url)
        _serve(settings, group, _find_shards(settings))


def _find_shards(settings: WorkerSettings) -> Shards:
    shards = Shards(settings.redis_url, settings.cell)
    try:
        shards.refresh()
    except redis.RedisError as error:
        raise SetupError(
            f"Cannot read the list of shards from {address(settings.redis_url)} "
            f"({str(error).rstrip('.')}); see that all of the cluster's masters are up"
        ) from None
    return shards


def _follow(settings: WorkerSettings, group: RankGroup) -> NoReturn:
    """A node other than 0 has no queue and no engine. It is ready while node 0 is."""
    node, leader = attend(settings)
    received, health_file = itertools.count(), settings.health_file

    def drain(number: int, _: object) -> None:
        if number != DRAIN and next(received) > 0:
            raise KeyboardInterrupt
        group.draining = True

    def leave() -> None:
        if health_file:
            health_file.unlink(missing_ok=True)

    for number in _DRAINING:
        signal.signal(number, drain)
    group.follow(node, leader)
    group.serving.wait()
    group.leave = leave
    log.info("node ready", node=node.number, ranks=[*node.ranks])
    while True:
        if health_file:
            health_file.touch()
        time.sleep(1)


def _serve(settings: WorkerSettings, group: RankGroup, shards: Shards) -> None:
    engine, model = load(settings, group)
    queue = open_queue(
        settings.redis_url,
        settings.cell,
        shards,
        names=settings.names,
        fingerprint=model.fingerprint,
        text_fingerprint=model.text_fingerprint,
        max_model_len=model.max_model_len,
        lease=settings.lease,
        has_vision=model.vision is not None,
        task=model.task,
        adapters=model.adapters.offer if model.adapters else AdapterOffer,
    )
    worker = WorkerLoop(queue, engine, model, settings.stream_interval, settings.log_prompts)
    _drain_on_signals(worker, settings.grace_period)
    tune_interpreter()
    watching = model.adapters.watching() if model.adapters else nullcontext()
    with Heartbeat(worker, settings, group) as heartbeat, PreprocessPool(worker, model), watching:
        group.leave = heartbeat.stop
        log.info("worker ready", worker=queue.id, model=settings.names[0])
        worker.run()
    log.info("worker stopped", worker=queue.id)


def tune_interpreter() -> None:
    """Call it once the model is loaded."""
    sys.setswitchinterval(0.0005)  # Rendering a long chat must not keep the engine from the GIL.
    gc.freeze()  # Or each full collection would walk torch's objects, and stall every stream.
    gc.set_threshold(_YOUNG_OBJECTS)


def _drain_on_signals(worker: WorkerLoop, grace_period: float) -> None:
    received = itertools.count()

    def drain(number: int, _: object) -> None:
        # One signal to the whole process group also comes through each follower, in any order.
        is_second = number != DRAIN and next(received) > 0
        if is_second or not worker.draining:
            worker.drain(grace_period)

    for number in _DRAINING:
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
