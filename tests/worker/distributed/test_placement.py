import pytest
import torch

from tailrace.kernels.cpu.host import usable_cores
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.placement import rank_devices, rank_threads
from tailrace.worker.settings import WorkerSettings

SECRET = "5f0c9be1a47d3286e90b17c4d8a2f653"


def settings(size, **fields):
    return WorkerSettings(model="m", tensor_parallel_size=size, **fields)


@pytest.fixture
def three_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)


@pytest.mark.parametrize(
    ("fields", "devices"),
    [
        ({}, ["cuda:0", "cuda:1"]),
        ({"device": "cuda:1"}, ["cuda:1", "cuda:2"]),
        ({"device": "cpu"}, ["cpu", "cpu"]),
        ({"kernels": "native"}, ["cpu", "cpu"]),
    ],
)
def test_ranks_take_the_cards_from_the_given_one_on(three_cards, fields, devices):
    assert rank_devices(settings(2, **fields)) == devices


def test_too_few_cards_are_refused(three_cards):
    with pytest.raises(SetupError, match="needs the GPUs cuda:2 to cuda:3, and torch finds 3"):
        rank_devices(settings(2, device="cuda:2"))


def test_each_node_takes_cards_and_threads_for_its_own_ranks(three_cards):
    second = settings(4, nnodes=2, node_rank=1, node_secret=SECRET, threads=8)
    assert (rank_devices(second), rank_threads(second)) == (["cuda:0", "cuda:1"], 4)
    assert rank_devices(settings(2, nnodes=2, node_secret=SECRET)) == ["cuda:0"]
    assert SECRET not in repr(second)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"nnodes": 2}, "needs a --node-secret"),
        ({"nnodes": 2, "node_secret": SECRET[:31]}, "needs a --node-secret of 32"),
        ({"nnodes": 2, "node_secret": "secret" * 8}, "random"),
        ({"nnodes": 3, "node_secret": SECRET}, "a multiple of --nnodes 3"),
        ({"nnodes": 2, "node_rank": 2}, "--node-rank 2 is not below --nnodes 2"),
        ({"node_rank": 1}, "--node-rank 1 is not below --nnodes 1"),
        ({"headless": True}, "--headless is for the nodes after 0"),
    ],
)
def test_nodes_that_make_no_safe_group_are_refused(fields, message):
    with pytest.raises(SetupError, match=message):
        rank_devices(settings(2, **fields))


def test_threads_are_divided_and_each_rank_has_one():
    assert [rank_threads(settings(size, threads=7)) for size in (1, 2, 8)] == [7, 3, 1]
    assert rank_threads(settings(1)) == usable_cores()
