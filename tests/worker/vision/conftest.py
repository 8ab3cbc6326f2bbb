import functools

import pytest

from tests.support.vision import tiny_vision_checkpoint
from tests.worker.vision.support import Sighted


@pytest.fixture(scope="session")
def sighted(tmp_path_factory):
    @functools.cache
    def load(family):
        return Sighted(tiny_vision_checkpoint(tmp_path_factory.mktemp(family), family))

    return load
