import pytest

from tests.gateway.batches.support import InboxProducer


@pytest.fixture
def producer(redis_server, cell):
    return InboxProducer(redis_server.client, cell)
