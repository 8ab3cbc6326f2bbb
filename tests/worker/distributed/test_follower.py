from multiprocessing import Pipe
from unittest.mock import Mock

import pytest

from tailrace.worker.distributed.follower import next_command


def test_a_command_is_taken_while_the_device_still_works():
    ours, theirs = Pipe()
    with ours, theirs:
        theirs.send("a step")
        assert next_command(ours, is_idle=lambda: False) == "a step"


def test_a_fault_of_the_device_shows_though_no_command_comes():
    ours, theirs = Pipe()
    is_idle = Mock(side_effect=[False, RuntimeError("an illegal memory access")])
    with ours, theirs, pytest.raises(RuntimeError, match="illegal"):
        next_command(ours, is_idle)
