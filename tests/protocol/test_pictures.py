"""Jobs with pictures in the queue, beside what the first release stored."""

import pytest
from msgspec.structs import replace

from tailrace.protocol.claims import prefix_hashes
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Accepted, Done, Shown
from tailrace.protocol.jobs import (
    Chat,
    Generate,
    Job,
    Message,
    Picture,
    Reporting,
    Sampling,
    Stopping,
    decode_job,
    new_job_id,
)
from tailrace.protocol.pictures import open_album, picture_hash, store
from tailrace.protocol.records import unpack
from tailrace.protocol.submitter import Limits, Submitter
from tests.protocol.support import CARD, ROOMY, job

DATA = bytes(range(256)) * 40
HASH = picture_hash(DATA)
ALBUM = {HASH: DATA}
ACCEPTED = Accepted(((1, 2, 3),), 1, Sampling(seed=7), Stopping(), Reporting(), "f", 4096)

# Written by the first release.
RELEASED_JOB = (
    b'{"id":"j","task":{"type":"generate","prompts":'
    b'[{"type":"chat","messages":[{"role":"user","content":"Hi"}]}]}}'
)
RELEASED_LOG = "0000001e8ef412a6919f0091930102030181a473656564078080a166cd100001a0c290c29080"
RELEASED_PREFIXES = "425b14914726b36cdb97a929304ce5be"
RELEASED_POOL = "9635adb0993f307f"


def pictured():
    message = Message("user", pictures=(Picture(HASH, "messages[0].content[0]"),))
    return Job(new_job_id(), Generate((Chat((message,)),)))


def test_released_job_and_log_open_and_a_text_job_is_stored_as_it_was():
    text = Job("j", Generate((Chat((Message("user", "Hi"),)),)))
    assert decode_job(RELEASED_JOB) == text
    assert store(text, {}) == (1, RELEASED_JOB, b"")
    assert [record.events for record in unpack(bytes.fromhex(RELEASED_LOG))] == [(ACCEPTED,)]


async def test_text_job_stays_in_the_released_pool(submitter, hands, redis_server):
    async with submitter.submit(job(), CARD) as feed:
        hands().prepare_all()
        pool = redis_server.client.hget(submitter.keys.job(feed.job_id), "pool")
        assert pool.decode() == RELEASED_POOL


def test_prefixes_differ_from_the_block_in_which_pictures_do():
    text = replace(ACCEPTED, prompts=(tuple(range(130)),))
    a, b = (prefix_hashes(replace(text, pictures=(Shown(0, 64, name, (1, 1)),))) for name in "ab")
    assert prefix_hashes(text) == RELEASED_PREFIXES
    assert a[:16] == b[:16] == RELEASED_PREFIXES[:16]
    assert len({a[16:], b[16:], RELEASED_PREFIXES[16:]}) == 3


async def test_each_holder_gets_the_pictures_and_they_go_with_the_job(
    submitter, hands, redis_server
):
    redis, keys = redis_server.client, submitter.keys
    first, second = hands(has_vision=True), hands(has_vision=True)
    async with submitter.submit(pictured(), CARD, album=ALBUM):
        claim, _ = first.take()
        assert open_album(claim.album) == ALBUM
        first.offer(claim, replace(ACCEPTED, pictures=(Shown(0, 1, HASH, (1, 1)),)))
        first.release(first.claim(ROOMY))
        (claim,) = second.claim(ROOMY)
        assert open_album(claim.album) == ALBUM
        assert len(claim.log) < 200
        claim.replay()
        second.say(claim, Done(3, 0, 0))
    assert redis.xlen(keys.queue("m")) == 0
    assert redis.hget(f"{keys.prefix}bytes", "m") == b"0"
    assert sum(map(redis.memory_usage, redis.keys(f"{keys.prefix}*"))) < len(DATA)


async def test_pictures_count_towards_admission(redis_server, cell):
    limits = Limits(queue_bytes=3 * len(DATA) // 2)
    async with (
        Submitter(redis_server.url, cell, limits=limits) as submitter,
        submitter.submit(pictured(), CARD, album=ALBUM),
        submitter.submit(job(), CARD),
    ):
        with pytest.raises(TooManyRequests, match="queue is full"):
            async with submitter.submit(pictured(), CARD, album=ALBUM):
                pass


async def test_worker_of_the_first_format_leaves_pictures_alone(submitter, hands, monkeypatch):
    async with submitter.submit(pictured(), CARD, album=ALBUM) as feed:
        monkeypatch.setattr("tailrace.protocol.consumer.FORMAT", 1)
        assert hands().take() is None
        monkeypatch.undo()
        assert hands().take()[0].job_id == feed.job_id


async def test_worker_without_vision_leaves_pictures_to_one_that_has_it(submitter, hands):
    blind, seeing = hands(), hands(has_vision=True)
    assert seeing.take() is None
    async with (
        submitter.submit(pictured(), CARD, album=ALBUM) as picture,
        submitter.submit(job(), CARD) as text,
    ):
        assert blind.take()[0].job_id == text.job_id
        assert blind.take() is None
        assert seeing.take()[0].job_id == picture.job_id
