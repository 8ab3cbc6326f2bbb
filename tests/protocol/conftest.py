import pytest

from tailrace.protocol.queue.producer import Producer
from tests.protocol.support import Hands


@pytest.fixture
async def producer(redis_server, cell):
    async with Producer(redis_server.url, cell) as producer:
        yield producer


@pytest.fixture
def hands(redis_server, cell):
    return lambda **options: Hands(redis_server.url, cell, **options)
