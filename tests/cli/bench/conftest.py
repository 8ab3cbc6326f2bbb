import contextlib

import pytest

from tests.cli.bench.support import StandIn


@pytest.fixture
def stand_in():
    with contextlib.ExitStack() as stack:
        yield lambda **habits: stack.enter_context(StandIn(**habits))
