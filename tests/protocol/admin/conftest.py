import pytest

from tests.protocol.admin.support import admins_of


@pytest.fixture
def admins(producer):
    return admins_of(producer)
