import pytest

from tailrace.protocol.fleet.link import AdminClient


@pytest.fixture
def link(producer):
    return AdminClient(producer.client, producer.keys)
