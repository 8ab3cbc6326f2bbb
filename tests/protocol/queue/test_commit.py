"""A record that a permit covers skips the look at its job, and keeps every guarantee."""

import contextlib

import pytest

from tailrace.protocol.events import Text, Tokens
from tailrace.protocol.metrics.usage import read_total_usage
from tailrace.protocol.queue.cell import Keys, Scripts
from tailrace.protocol.queue.commit import Committer
from tailrace.protocol.queue.producer import DetachOptions, Producer
from tailrace.protocol.queue.storage import read_storage
from tailrace.protocol.records import deliveries
from tailrace.protocol.tenants import KeyLimits, Tenant
from tests.protocol.support import CARD, job

TOKEN = Tokens(0, (7,)), Text(0, "x" * 40)
TENANTS = [Tenant(owner=name, name=name, limits=KeyLimits(storage=2**20)) for name in "aab"]


class Rig:
    """A worker whose three jobs have permits, and whose commits are made a part at a time."""

    def __init__(self, producer, worker, client, cell):
        self.producer, self.worker, self.client, self.keys = producer, worker, client, Keys(cell)
        self.committer = Committer("m", worker.id)
        self.scripts = Scripts(client, self.keys)
        self.claims = worker.claim_all()
        self.commit(self.step())

    def step(self, claims=None):
        for claim in claims or self.claims:
            claim.add(TOKEN)
        return self.committer.prepare(claims or self.claims)

    def send(self, commit):
        return self.scripts.run("commit", *commit.arguments)

    def commit(self, commit):
        while again := commit.apply(self.send(commit)):
            commit = self.committer.prepare(again)

    def stored(self, claim):
        return self.client.get(self.keys.log(claim.job_id))

    def have_their_logs(self, claims):
        return all(not c.lost and self.stored(c) == c.log[: c.committed] == c.log for c in claims)

    async def counted(self):
        """The generated tokens in the model's totals, and in the keys' usage."""
        usage = await read_total_usage(self.producer.client, self.keys.prefix)
        total = int(self.client.hget(self.keys.totals("m"), "generated_tokens"))
        return total, sum(row.completion_tokens for row in usage)


def is_permitted(commit):
    return not any(claim.job_id in commit.arguments for claim in commit.claims)


@pytest.fixture
async def rig(producer, hands, redis_server, cell):
    async with contextlib.AsyncExitStack() as stack:
        for tenant in TENANTS:
            detached = DetachOptions(view=b"view", retention=60)
            submission = producer.submit(job(), CARD, tenant=tenant, detached=detached)
            await stack.enter_async_context(submission)
        yield Rig(producer, hands(), redis_server.client, cell)


async def test_few_commits_look_their_jobs_up_and_every_log_is_charged_for(rig):
    looks = 0
    for _ in range(300):
        rig.commit(commit := rig.step())
        looks += not is_permitted(commit)
    assert looks < 12
    assert rig.have_their_logs(rig.claims)
    assert await rig.counted() == (903, 903)
    held = sum(row.bytes for row in await read_storage(rig.producer.client, rig.keys))
    assert held > sum(len(claim.log) for claim in rig.claims)


async def test_commit_whose_reply_was_lost_appends_and_counts_once(rig):
    commit = rig.step()
    assert is_permitted(commit)
    rig.send(commit)
    rig.commit(commit)
    assert rig.have_their_logs(rig.claims)
    assert await rig.counted() == (6, 6)


@pytest.mark.parametrize("is_idle", [False, True])
async def test_log_that_has_lost_its_end_is_mended_and_spoils_no_other(rig, is_idle):
    *others, cut = rig.claims
    earlier = bytes(cut.log)
    rig.commit(rig.step())
    rig.client.set(rig.keys.log(cut.job_id), earlier)
    rig.step(others if is_idle else rig.claims)
    rig.commit(rig.committer.prepare(rig.claims))
    assert rig.have_their_logs(rig.claims)


async def test_cancelled_job_is_lost_and_the_others_get_new_permits(rig):
    cancelled, *others = rig.claims
    assert await rig.producer.cancel(cancelled.job_id, owner=cancelled.owner)
    ended = rig.stored(cancelled)
    rig.commit(rig.step())
    assert (cancelled.lost, rig.stored(cancelled)) == (True, ended)
    assert rig.have_their_logs(others)
    assert is_permitted(rig.step(others))
    assert await rig.counted() == (5, 5)


async def test_cancellations_in_a_row_hold_another_job_up_only_once(rig):
    *cancelled, survivor = rig.claims
    for claim in cancelled:
        await rig.producer.cancel(claim.job_id, owner=claim.owner)
        commit = rig.step()
        commit.apply(rig.send(commit))  # As in a cluster, where the rest waits for the next step.
    assert rig.have_their_logs([survivor])


@pytest.mark.parametrize("is_same_worker", [False, True])
async def test_permit_ends_with_its_claim_though_the_log_is_unchanged(rig, hands, is_same_worker):
    old = rig.claims[0]
    rig.worker.release([old])
    (new,) = (rig.worker if is_same_worker else hands()).claim_all()
    rig.commit(rig.step())
    assert old.lost
    assert rig.have_their_logs([new, *rig.claims[1:]])


async def test_gateway_that_resumes_a_job_gets_its_next_frame(rig, redis_server, cell):
    claim = rig.claims[0]
    async with (
        Producer(redis_server.url, cell) as other,
        other.attach(claim.job_id, owner=claim.owner),
    ):
        with rig.client.pubsub() as channel:
            channel.subscribe(rig.keys.frames(other.id))
            assert channel.get_message(timeout=20)["type"] == "subscribe"
            expected = []
            for _ in range(2):  # The second is under a new permit.
                start = len(claim.log)
                rig.commit(rig.step())
                expected.append((claim.job_id.encode(), start, claim.log[start:]))
            delivered = []
            while len(delivered) < 2:
                delivered += deliveries(channel.get_message(timeout=5)["data"])
            assert delivered == expected
