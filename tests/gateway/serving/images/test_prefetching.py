import pytest

from tailrace.gateway.batches.feeder import ImagePrefetcher
from tailrace.gateway.serving import images
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import TooManyRequests
from tailrace.protocol.jobs import Chat, Generate, ImageRef, Message
from tailrace.protocol.queue.turns import on_behalf_of
from tests.gateway.support import until

PLACE = b"batch", b"line"


def showing(link):
    return Generate((Chat((Message("user", images=(ImageRef(link, "image"),)),)),))


@pytest.fixture
async def resolver(host, monkeypatch):
    monkeypatch.setattr(images, "MAX_FETCHING_BYTES", 2**20)
    settings = GatewaySettings(picture_hosts=(host.name,), max_body_size=2**19)
    resolver = images.ImageResolver(settings)
    async for _ in resolver.running(None):
        yield resolver


async def test_a_lines_images_count_against_its_key_until_it_has_started(resolver, host):
    prefetcher, task = ImagePrefetcher(resolver), showing(f"{host.url}/zeros/500000")
    with on_behalf_of("a"):
        assert await prefetcher.resolve(PLACE, task) is None
        await until(lambda: not list(prefetcher.busy()))
        with pytest.raises(TooManyRequests):
            await resolver.resolve(task)
        with on_behalf_of("b"):
            assert await resolver.resolve(task)
        prefetcher.forget([PLACE])
        assert await resolver.resolve(task)


async def test_the_fetch_of_a_line_that_no_longer_waits_is_stopped(resolver, host):
    prefetcher = ImagePrefetcher(resolver)
    await prefetcher.resolve(PLACE, showing(f"{host.url}/slow/1"))
    await until(lambda: host.requests)
    prefetcher.forget([PLACE])
    await until(lambda: host.requests[0].transport is None)
    assert not list(prefetcher.busy())
