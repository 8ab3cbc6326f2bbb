from contextlib import closing

import pytest
import torch
from torch import distributed

from tailrace.kernels.interface.ranks import Ranks
from tailrace.worker.distributed.placement import Network
from tailrace.worker.distributed.process_group import check_peers, join
from tests.support.ranks import Group


def show(ranks, keys):
    try:
        return check_peers(ranks, keys[ranks.rank])
    except RuntimeError as error:
        return str(error)


def test_rank_that_lacks_the_groups_key_is_found_out(tmp_path):
    with closing(Group(tmp_path, 2)) as group:
        assert group.run(show, [b"ours", b"ours"]) == [None, None]
        assert group.run(show, [b"ours", b"guess"])[0] == "a stranger has taken the place of rank 1"


def sum_as_two_nodes(ranks, kind, folder, network):
    distributed.destroy_process_group()
    device = torch.device(kind, ranks.rank)
    join(ranks := Ranks(ranks.rank, ranks.size, nodes=2), device, folder, network)
    ranks.sum(x := torch.full([3], 1.0 + ranks.rank, device=device))
    return x.tolist()


@pytest.mark.cuda
def test_nccl_connects_through_our_store_and_filters(tmp_path):
    network = Network(members=["127.0.0.1", "::1"])
    size = min(2, torch.cuda.device_count())  # Even a lone rank uses both.
    with closing(Group(tmp_path, size, "cuda")) as group:
        sums = group.run(sum_as_two_nodes, "cuda", tmp_path, network)
    assert sums == [[sum(range(1, size + 1))] * 3] * size
