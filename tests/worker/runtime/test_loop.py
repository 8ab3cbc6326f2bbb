"""A worker's loop, preprocessing and heartbeat in this process, on a real Redis."""

import math
import threading
from unittest.mock import Mock

import pytest

from tailrace.protocol.events import Done, Rendered, Tokens
from tailrace.protocol.jobs import Constraint, Job, new_job_id
from tailrace.protocol.queue.cell import CANCELLED
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.records import unpack
from tailrace.protocol.tenants import unnamed
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.scheduler import Scheduler, StepBudget
from tailrace.worker.jobs.running import RunningJob
from tailrace.worker.models.interface import Capacity
from tailrace.worker.runtime.loop import Heartbeat, WorkerLoop
from tailrace.worker.runtime.preprocess import PreprocessPool
from tailrace.worker.settings import WorkerSettings
from tests.protocol.support import CARD, Hands, events_of, eventually
from tests.worker.engine.support import engine_of
from tests.worker.support import task


def broken_device(batch):
    raise RuntimeError("device lost")


@pytest.fixture
def new_worker(bench, redis_server, cell):
    def new_worker(pages=64):
        queue = Hands(redis_server.url, cell, max_model_len=bench.model.max_model_len, lease=60)
        scheduler = Scheduler(KVCacheManager(Capacity(pages), 16), StepBudget(4, 64, 4))
        engine = engine_of(bench.engine.model, bench.engine.backend, scheduler, broken_device)
        return WorkerLoop(queue, engine, bench.model)

    return new_worker


@pytest.fixture
async def producer(redis_server, cell):
    async with Producer(redis_server.url, cell) as producer:
        yield producer


@pytest.fixture
def leave(producer, bench):
    """Queues a job, has `preparer` prepare it, and returns its id."""

    async def leave(task, preparer=None, owner=""):
        job = Job(new_job_id(), task)
        terms = DetachOptions(view=b"view", retention=60)
        async with producer.submit(job, CARD, tenant=unnamed(owner), detached=terms):
            assert not preparer or not PreprocessPool(preparer, bench.model)._take().result()
        return job.id

    return leave


async def end_of(producer, job_id):
    assert (await producer.status(job_id)).state == "ended"
    async with producer.attach(job_id) as feed:
        return (await events_of(feed))[-1]


@pytest.fixture
def work(bench, redis_server, cell, leave, monkeypatch):
    """Runs a job of six tokens on the real engine. `during(worker, step)` precedes each step."""

    async def work(during, stream_interval=0):
        queue = Hands(redis_server.url, cell, max_model_len=bench.model.max_model_len, lease=60)
        worker = WorkerLoop(queue, bench.engine, bench.model, stream_interval)
        step, claims = bench.engine.step, []

        def watched_step():
            claims.append(worker.runs[0].claim)
            if len(claims) == 1:
                worker.drain(60)  # So that `run` returns when the job is gone.
            during(worker, len(claims))
            step()

        monkeypatch.setattr(bench.engine, "step", watched_step)
        await leave(task("[plain]", max_tokens=6), worker)
        worker.run()
        assert not bench.engine.has_sequences
        stored = redis_server.client.get(queue._keys.log(claims[0].job_id))
        return len(claims), [event for record in unpack(stored) for event in record.events]

    monkeypatch.setattr("tailrace.worker.runtime.loop._LONG_STEP", math.inf)
    return work


def claim(worker):
    worker._claim()
    worker._admit()


def unconfirmed(worker):
    """How many records of its first job a worker does not know to be in Redis."""
    claim = worker.runs[0].claim
    return len(unpack(claim.log)) - len(unpack(claim.log[: claim.committed]))


@pytest.mark.parametrize(
    ("stream_interval", "expected"), [(0, [0, 1, 1, 1, 1, 1]), (60, [0, 1, 1, 2, 3, 4])]
)
async def test_steps_run_ahead_of_redis_but_the_first_and_last_output_wait_for_none(
    work, stream_interval, expected
):
    seen = []
    _, events = await work(lambda worker, _: seen.append(unconfirmed(worker)), stream_interval)
    assert seen == expected
    assert isinstance(events[-1], Done)


async def test_output_that_is_held_back_does_not_wait_for_a_new_jobs_prefill(
    leave, new_worker, bench
):
    worker = WorkerLoop(new_worker().queue, bench.engine, bench.model, 60)
    await leave(task("[plain]"), worker)
    claim(worker)
    for _ in range(3):
        bench.engine.step()
        worker._commit()
    assert unconfirmed(worker) == 2
    await leave(task("y"), worker)
    claim(worker)
    worker._settle()
    assert unconfirmed(worker) == 0
    worker._hand_over()


@pytest.mark.parametrize("stream_interval", [0, 60])
async def test_hand_over_keeps_the_tokens_of_the_last_step(work, stream_interval):
    steps, events = await work(lambda worker, step: step == 3 and worker.drain(0), stream_interval)
    assert steps == sum(isinstance(event, Tokens) for event in events) == 3


@pytest.mark.parametrize(("long_step", "steps"), [(math.inf, 3), (0, 2)])
async def test_cancelled_job_gets_one_more_step_only_if_steps_are_short(
    work, monkeypatch, long_step, steps
):
    def during(worker, step):
        if step == 2:
            worker.queue._run("cancel", worker.runs[0].claim.job_id, "", CANCELLED)

    monkeypatch.setattr("tailrace.worker.runtime.loop._LONG_STEP", long_step)
    taken, events = await work(during)
    assert (taken, events[-1].code) == (steps, "cancelled")


@pytest.fixture
def ahead(bench, monkeypatch):
    """The loop takes the engine for one that leaves a GPU at work."""
    monkeypatch.setattr(bench.engine.backend, "runs_ahead", True)


@pytest.mark.parametrize(
    ("lag", "expected"), [(math.inf, [0, 1, 2, 3, 4, 5]), (0, [0, 1, 1, 1, 1, 1])]
)
async def test_gpu_steps_on_for_a_while_without_redis_reply(
    work, ahead, monkeypatch, lag, expected
):
    monkeypatch.setattr("tailrace.worker.runtime.loop._MOST_LAG", lag)
    monkeypatch.setattr(Hands, "is_committing", lambda queue: bool(queue._unsettled))
    seen = []
    _, events = await work(lambda worker, _: seen.append(unconfirmed(worker)))
    assert seen == expected
    assert events[-1].completion_tokens == sum(isinstance(e, Tokens) for e in events) == 6


async def test_hand_over_keeps_the_tokens_that_waited_for_redis_reply(work, ahead, monkeypatch):
    monkeypatch.setattr("tailrace.worker.runtime.loop._MOST_LAG", math.inf)
    monkeypatch.setattr(Hands, "is_committing", lambda queue: bool(queue._unsettled))
    steps, events = await work(lambda worker, step: step == 4 and worker.drain(0))
    assert steps == sum(isinstance(event, Tokens) for event in events) == 4


async def test_slow_replay_holds_up_no_step_and_its_job_is_handed_over_at_a_drain(
    producer, leave, new_worker, bench, redis_server, monkeypatch
):
    worker = WorkerLoop(new_worker().queue, bench.engine, bench.model)
    first = await leave(task("[plain]", max_tokens=3), worker)
    claim(worker)
    monkeypatch.setattr(RunningJob, "_load_into", lambda *_: None)
    monkeypatch.setattr(worker.runs[0], "stop", lambda: worker.drain(0))
    second = await leave(task("y", n=9), worker)
    claim(worker)
    worker.drain(60)
    worker.run()
    assert isinstance(await end_of(producer, first), Done)
    stored = redis_server.client.hmget(producer.keys.job(second), "state", "deaths")
    assert stored == [b"ready", None]


async def test_job_that_breaks_every_device_becomes_a_dead_letter(producer, leave, new_worker):
    job_id = await leave(task("x"), new_worker())
    for _ in range(4):
        worker = new_worker()
        with pytest.raises(RuntimeError), Heartbeat(worker, WorkerSettings(model="m")):
            worker.run()
    assert (await end_of(producer, job_id)).code == "dead_letter"


async def test_job_larger_than_a_worker_does_not_wait_for_it_to_empty(
    leave, new_worker, monkeypatch
):
    monkeypatch.setattr("tailrace.worker.runtime.loop._STARVATION", 0)
    worker, ids = new_worker(), []
    for n in (1, 8, 1):
        ids.append(await leave(task("x", n=n), worker))
        claim(worker)
    assert [run.claim.job_id for run in worker.runs] == ids[:2]


async def test_job_that_waits_for_its_grammar_keeps_its_room(leave, new_worker, monkeypatch):
    monkeypatch.setattr(RunningJob, "_load_into", lambda *_: None)
    worker = new_worker(pages=8)
    for _ in range(2):
        await leave(task("x" * 40, constraint=Constraint("choice", ["a"], "choice")), worker)
        claim(worker)
    assert len(worker.runs) == 1


@pytest.mark.parametrize("method", ["__init__", "start", "poll"])
async def test_job_that_raises_before_its_first_step_fails_with_the_cause(
    producer, leave, new_worker, monkeypatch, method
):
    monkeypatch.setattr(RunningJob, method, lambda *_: 1 / 0)
    worker = new_worker()
    job_id = await leave(task("x"), worker)
    claim(worker)
    worker._poll_loading()
    worker._commit()
    failure = await end_of(producer, job_id)
    assert (failure.status, "ZeroDivisionError" in failure.message) == (500, True)


async def test_full_worker_claims_for_another_key_up_to_half_of_itself(leave, new_worker):
    worker = new_worker()
    for owner in "ab":
        for _ in range(6):
            await leave(task("x"), worker, owner)
        claim(worker)
    assert [run.claim.owner for run in worker.runs] == [*"aaaabb"]


@pytest.mark.parametrize(("signals", "steps"), [(1, 6), (2, 2)])
async def test_drain_outlasts_its_grace_period_beside_new_weights_until_a_second_signal(
    work, redis_server, cell, signals, steps
):
    def during(worker, step):
        if step == 2:
            worker.deadline = 0
            for _ in range(signals - 1):
                worker.drain(0)

    Hands(redis_server.url, cell, fingerprint="new", lease=60).heartbeat(4)
    assert (await work(during))[0] == steps


class Panic(BaseException):
    """As PyO3 raises it."""


def panic(*arguments):
    raise Panic


@pytest.mark.parametrize("prepare", [panic, lambda *_: Rendered("\ud800")])
async def test_preparation_that_goes_wrong_ends_its_job(
    producer, leave, new_worker, monkeypatch, prepare
):
    monkeypatch.setattr("tailrace.worker.runtime.preprocess.prepare", prepare)
    job_id = await leave(task("x"), new_worker())
    assert (await end_of(producer, job_id)).status == 500


async def test_drain_hands_over_a_job_that_is_still_being_prepared(
    producer, leave, new_worker, bench, redis_server, monkeypatch
):
    worker, gone = new_worker(), threading.Event()
    monkeypatch.setattr("tailrace.worker.runtime.preprocess._POLL", 0.01)
    monkeypatch.setattr(
        "tailrace.worker.runtime.preprocess.prepare", lambda *_: gone.wait(20) and Rendered("")
    )
    key = producer.keys.job(await leave(task("x")))
    with Heartbeat(worker, WorkerSettings(model="m")), PreprocessPool(worker, bench.model):
        await eventually(lambda: worker.queue._held)
        worker.drain(0)
    gone.set()
    assert redis_server.client.hmget(key, "state", "deaths") == [b"queued", None]


async def test_worker_whose_engine_hangs_prepares_nothing(leave, new_worker, bench, monkeypatch):
    monkeypatch.setattr("tailrace.worker.runtime.loop.Watchdog.overrun", 1.0)
    await leave(task("x"))
    assert not PreprocessPool(new_worker(), bench.model)._take()


def test_worker_that_was_needed_outlasts_a_redis_that_is_away():
    worker = WorkerLoop(Mock(is_needed=Mock(side_effect=[True, None, False, None])), None, None)
    assert [worker.is_needed() for _ in range(4)] == [True, True, False, False]
