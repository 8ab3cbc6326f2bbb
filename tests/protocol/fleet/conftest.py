import pytest

from tailrace.protocol.fleet.link import Link


@pytest.fixture
def link(submitter):
    return Link(submitter.client, submitter.keys)
