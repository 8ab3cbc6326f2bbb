"""Jobs with images in the queue, beside what the first release stored."""

import pytest
from msgspec.structs import replace

from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.events import Done, PromptImage
from tailrace.protocol.jobs import (
    Chat,
    Generate,
    Job,
    Message,
    decode_image_data,
    decode_job,
    to_stored,
)
from tailrace.protocol.queue.admission import AdmissionLimits
from tailrace.protocol.queue.consumer import prefix_hashes
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.records import unpack
from tests.protocol.support import ACCEPTED, CARD, DATA, HASH, IMAGE_DATA, ROOMY, job, with_images

# Written by the first release.
RELEASED_JOB = (
    b'{"id":"j","task":{"type":"generate","prompts":'
    b'[{"type":"chat","messages":[{"role":"user","content":"Hi"}]}]}}'
)
RELEASED_LOG = "0000001e8ef412a6919f0091930102030181a473656564078080a166cd100001a0c290c29080"
RELEASED_PREFIXES = "425b14914726b36cdb97a929304ce5be"
RELEASED_POOL = "9635adb0993f307f"


def test_released_job_and_log_open_and_a_text_job_is_stored_as_it_was():
    text = Job("j", Generate((Chat((Message("user", "Hi"),)),)))
    assert decode_job(RELEASED_JOB) == text
    assert to_stored(text, {}) == (1, RELEASED_JOB, b"")
    assert [record.events for record in unpack(bytes.fromhex(RELEASED_LOG))] == [(ACCEPTED,)]


async def test_text_job_stays_in_the_released_pool(producer, hands, redis_server):
    async with producer.submit(job(), CARD) as feed:
        hands().prepare_all()
        pool = redis_server.client.hget(producer.keys.job(feed.job_id), "pool")
        assert pool.decode() == RELEASED_POOL


def test_prefixes_differ_from_the_block_in_which_images_do():
    text = replace(ACCEPTED, prompts=(tuple(range(130)),))
    a, b = (
        prefix_hashes(replace(text, images=(PromptImage(0, 64, name, (1, 1)),))) for name in "ab"
    )
    assert prefix_hashes(text) == RELEASED_PREFIXES
    assert a[:16] == b[:16] == RELEASED_PREFIXES[:16]
    assert len({a[16:], b[16:], RELEASED_PREFIXES[16:]}) == 3


async def test_each_holder_gets_the_images_and_they_go_with_the_job(producer, hands, redis_server):
    redis, keys = redis_server.client, producer.keys
    first, second = hands(has_vision=True), hands(has_vision=True)
    async with producer.submit(with_images(), CARD, image_data=IMAGE_DATA):
        claim, _ = first.take()
        assert decode_image_data(claim.image_data) == IMAGE_DATA
        first.offer(claim, replace(ACCEPTED, images=(PromptImage(0, 1, HASH, (1, 1)),)))
        first.release(first.claim(ROOMY))
        (claim,) = second.claim(ROOMY)
        assert decode_image_data(claim.image_data) == IMAGE_DATA
        assert len(claim.log) < 200
        claim.replay()
        second.say(claim, Done(3, 0, 0))
    assert redis.xlen(keys.queue("m")) == 0
    assert redis.hget(f"{keys.prefix}bytes", "m") == b"0"
    assert sum(map(redis.memory_usage, redis.keys(f"{keys.prefix}*"))) < len(DATA)


async def test_images_count_towards_admission(redis_server, cell):
    limits = AdmissionLimits(queue_bytes=3 * len(DATA) // 2)
    async with (
        Producer(redis_server.url, cell, limits=limits) as producer,
        producer.submit(with_images(), CARD, image_data=IMAGE_DATA),
        producer.submit(job(), CARD),
    ):
        with pytest.raises(TooManyRequests, match="queue is full"):
            async with producer.submit(with_images(), CARD, image_data=IMAGE_DATA):
                pass


async def test_worker_of_the_first_format_leaves_images_alone(producer, hands, monkeypatch):
    async with producer.submit(with_images(), CARD, image_data=IMAGE_DATA) as feed:
        monkeypatch.setattr("tailrace.protocol.queue.consumer.FORMAT", 1)
        assert hands().take() is None
        monkeypatch.undo()
        assert hands().take()[0].job_id == feed.job_id


async def test_worker_without_vision_leaves_images_to_one_that_has_it(producer, hands):
    blind, seeing = hands(), hands(has_vision=True)
    assert seeing.take() is None
    async with (
        producer.submit(with_images(), CARD, image_data=IMAGE_DATA) as image,
        producer.submit(job(), CARD) as text,
    ):
        assert blind.take()[0].job_id == text.job_id
        assert blind.take() is None
        assert seeing.take()[0].job_id == image.job_id
