import pickle
import socket
from unittest.mock import Mock

import msgspec
import pytest
import torch

from tailrace.kernels.interface.lora import LowRank
from tailrace.worker.distributed import messages
from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.follower import next_command
from tailrace.worker.models.adapters import AdapterWeights


@pytest.fixture
def channels():
    return [Channel.over(end) for end in socket.socketpair()]


def test_a_command_is_taken_while_the_device_still_works(channels):
    ours, theirs = channels
    theirs.send(messages.DropExecutor(3))
    assert next_command(ours, is_idle=lambda: False) == messages.DropExecutor(3)


def test_a_fault_of_the_device_shows_though_no_command_comes(channels):
    is_idle = Mock(side_effect=[False, RuntimeError("an illegal memory access")])
    with pytest.raises(RuntimeError, match="illegal"):
        next_command(channels[0], is_idle)


def test_a_pickle_is_no_command(channels):
    ours, theirs = channels
    theirs.send_bytes(pickle.dumps(messages.DropExecutor(3)))
    with pytest.raises(msgspec.DecodeError):
        next_command(ours, is_idle=lambda: True)


@pytest.mark.parametrize("head", [None, torch.ones(5, 4, dtype=torch.bfloat16)])
def test_an_adapter_arrives_whole(head):
    modules = {"model.layers.0.mlp.up_proj": LowRank(torch.rand(4, 2).T, torch.rand(2, 6))}
    data = messages.encode_adapter(AdapterWeights("abc", modules, head))
    arrived = messages.decode_adapter("abc", data)
    torch.testing.assert_close([arrived.modules, arrived.head], [modules, head], rtol=0, atol=0)
