import pytest

from tailrace.protocol.admin.client import AdminClient


@pytest.fixture
def link(producer):
    return AdminClient(producer.client, producer.keys)
