"""Each thing counts once in a model's totals, whatever befalls its worker or Redis."""

import contextlib
from importlib import resources

import pytest

from tailrace.protocol.events import Done, Failed, Finish, Tokens
from tailrace.protocol.metrics.recording import InterTokenLatency
from tailrace.protocol.metrics.totals import BOUNDS, Totals
from tailrace.protocol.queue.producer import Producer
from tests.protocol.support import CARD, Hands, events_of, eventually, job
from tests.support.processes import RedisServer

FIRST, NEXT, DONE = Tokens(0, (7,), (), 2), Tokens(0, (8,)), Done(3, 2, 2)


@pytest.fixture
async def submit(producer):
    async with contextlib.AsyncExitStack() as stack:
        yield lambda: stack.enter_async_context(producer.submit(job(), CARD))


async def totals_of(producer):
    stored = await producer.client.hgetall(producer.keys.totals("m"))
    return Totals({name.decode(): int(value) for name, value in stored.items()})


def usage(totals):
    return Done(*map(totals.count, ["prompt_tokens", "cached_tokens", "generated_tokens"]))


def observations(totals):
    return [sum(totals.histogram(each).counts) for each in ("queue", "first_token", "request")]


async def test_commit_whose_reply_was_lost_counts_once(submit, producer, hands, monkeypatch):
    worker, _ = hands(), await submit()
    (claim,) = worker.claim_all()
    receive = worker._commit_script.receive
    monkeypatch.setattr(worker._commit_script, "receive", lambda: receive() and None)
    worker.say(claim, FIRST)
    worker.say(claim, NEXT, Finish(0, "stop", None, 2, 1), DONE)

    totals = await totals_of(producer)
    assert usage(totals) == DONE
    assert observations(totals) == [1, 1, 1]
    assert totals.requests == totals.count("requests", "online", "completed") == 1
    assert (totals.count("malformed_calls"), totals.count("undeclared_calls")) == (2, 1)


@pytest.mark.parametrize("cause", ["death", "handover"])
async def test_takeover_counts_neither_its_replay_nor_the_old_worker(
    submit, producer, hands, cause
):
    old, heir, _ = hands(lease=0.1 if cause == "death" else 60), hands(lease=60), await submit()
    (stale,) = old.claim_all()
    old.say(stale, FIRST)
    if cause == "handover":
        old.release([stale])
    (claim,) = await eventually(heir.claim_all)
    old.say(stale, NEXT, DONE)
    heir.say(claim, NEXT, DONE)

    totals = await totals_of(producer)
    assert usage(totals) == DONE
    assert observations(totals) == [1, 1, 1]
    assert {k: n for k, n in totals.fields.items() if "takeovers" in k} == {f"takeovers:{cause}": 1}


async def test_a_lost_tail_counts_as_it_is_rewritten(submit, producer, hands, redis_server):
    worker, _ = hands(), await submit()
    (claim,) = worker.claim_all()
    accepted = bytes(claim.log)
    worker.say(claim, FIRST)
    redis_server.client.set(producer.keys.log(claim.job_id), accepted)
    redis_server.client.delete(producer.keys.totals("m"))  # Redis loses both, or neither.
    worker.say(claim, NEXT, DONE)
    assert usage(await totals_of(producer)) == DONE


async def test_jobs_that_do_not_complete_count_by_outcome_with_their_tokens(
    submit, producer, hands
):
    worker, feeds = hands(), [await submit() for _ in range(3)]
    cancelled, rejected, failed = worker.claim_all()
    worker.say(cancelled, FIRST)
    for _ in range(2):
        await producer.cancel(feeds[0].job_id)
    worker.say(rejected, Failed(400, "bad", ""))
    worker.say(failed, Failed(500, "worse", ""))

    totals = await totals_of(producer)
    outcomes = [totals.count("requests", "online", o) for o in ("cancelled", "rejected", "failed")]
    assert (outcomes, totals.requests) == ([1, 1, 1], 3)
    assert usage(totals) == Done(3, 2, 1)
    assert observations(totals) == [3, 1, 0]


async def test_job_that_nobody_takes_counts_as_timed_out(redis_server, cell):
    async with (
        Producer(redis_server.url, cell, queue_timeout=0.01) as producer,
        producer.submit(job(), CARD) as feed,
    ):
        await events_of(feed)
        assert (await totals_of(producer)).fields == {"requests:online:queue_timeout": 1}


async def test_workers_counters_add_up_through_repeats_and_restarts(producer, hands, redis_server):
    first, restarted = hands(), hands()
    for worker, value in [(first, 3), (first, 3), (first, 5), (first, 4), (restarted, 1)]:
        worker.count({"preemptions": value, "expert_cache_bytes_copied": value * 10**15})
    fields = (await totals_of(producer)).fields
    assert fields == {"preemptions": 6, "expert_cache_bytes_copied": 6 * 10**15}
    kept = redis_server.client.keys(f"{producer.keys.prefix}[tc]o*")
    assert [redis_server.client.ttl(key) > 0 for key in kept] == [True] * 3


async def test_full_redis_goes_on_counting(tmp_path, cell):
    with RedisServer(tmp_path) as server:
        async with Producer(server.url, cell) as producer, producer.submit(job(), CARD):
            server.client.config_set("maxmemory", 1)
            (claim,) = (worker := Hands(server.url, cell)).claim_all()
            worker.say(claim, FIRST, NEXT, DONE)
            worker.count({"preemptions": 1})
            totals = await totals_of(producer)
    assert (usage(totals), totals.count("preemptions")) == (DONE, 1)


async def test_totals_that_cannot_be_written_cost_no_job(submit, producer, hands, redis_server):
    redis_server.client.set(producer.keys.totals("m"), "not a hash")
    worker, feed = hands(), await submit()
    (claim,) = worker.claim_all()
    worker.say(claim, FIRST, NEXT, DONE)
    assert (await events_of(feed))[1:] == [FIRST, NEXT, DONE]


def test_scripts_and_python_have_the_same_buckets(redis_server):
    def bound_of(micros):
        folder = resources.files("tailrace.protocol.queue") / "lua"
        prelude = "".join((folder / name).read_text() for name in ("base.lua", "common.lua"))
        script = f"{prelude}\nreturn bound_of({micros})"
        return redis_server.client.eval(script, 1, "unused").decode()

    assert [bound_of(bound) for bound in BOUNDS] == list(map(str, BOUNDS))
    assert [bound_of(bound + 1) for bound in BOUNDS] == [*map(str, BOUNDS[1:]), "inf"]


def test_percentiles_are_of_what_happened_between_two_readings():
    gaps = InterTokenLatency()
    gaps.observe("online", 5000.0, 100)
    before = Totals(gaps.fields())
    gaps.observe("online", 0.025, 8)
    gaps.observe("online", 0.6, 2)
    recent = Totals(gaps.fields()).since(before).histogram("inter_token")
    assert [recent.quantile(share) for share in (0.4, 0.9)] == pytest.approx([0.025, 0.6])
    assert recent.seconds == pytest.approx(1.4)
    assert before.histogram("inter_token").quantile(0.5) == 700
    assert before.histogram("inter_token", "batch").quantile(0.5) is None
