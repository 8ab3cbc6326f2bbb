"""Two real ranks move their shares, on one machine and as two nodes with a folder each."""

import secrets
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch

from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.model import start_ranks
from tailrace.worker.loading import attend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.offload.interface import Action, DiskCache, Group, Transfer
from tailrace.worker.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.forks import Fork
from tests.support.processes import clean_env, free_port, wait_until
from tests.support.transfers import FIRST, HOST, SECOND, Mover
from tests.worker.models.running import cpu_backend


def lead(settings):
    """A failed check makes the group exit with status 1."""
    with RankGroup() as group, torch.inference_mode():
        checkpoint, backend = Checkpoint.open(settings.model), cpu_backend("native")
        model = start_ranks(group, settings, checkpoint, backend)(
            checkpoint, backend, 64, None, None
        )
        disk = DiskCache(str(settings.disk_cache), settings.disk_cache_size, "weights")
        mover = Mover(model, disk)
        with pytest.raises(MemoryError):
            model.transfers(mover.execute, Capacity(2**40), disk)
        mover.transfers = model.transfers(mover.execute, HOST, disk)
        check_round_trip(mover)
        if settings.nnodes == 1:
            check_stopped_follower(mover)
        else:
            check_damage_on_the_other_node(mover, settings.disk_cache.with_name("disk-1"))


def check_round_trip(mover):
    expected = mover.save()
    assert not any(mover.move(Action.FIND))
    assert all(mover.move(Action.WRITE))
    assert all(mover.move(Action.TO_HOST, FIRST))  # Other bytes, by now.
    assert not torch.equal(mover.restore(), expected)
    assert all(mover.move(Action.READ))
    assert torch.equal(mover.restore(), expected)

    # More outcomes than a socket holds, while rank 0 reads none.
    for number in range(-40, 0):
        keys = [bytes([255]) * 16] * 10_000
        mover.transfers.start(Transfer(number, Action.FIND, Group.PAGES, [], [], keys))
        mover.transfers.fence()
        assert torch.equal(mover.next_logits(SECOND), expected)
    ended = []
    wait_until(lambda: ended.extend(mover.transfers.poll()) or len(ended) == 40)


def check_stopped_follower(mover):
    (follower,) = psutil.Process().children()
    follower.suspend()
    wait_until(lambda: follower.status() == psutil.STATUS_STOPPED)
    mover.transfers.start(Transfer(-1, Action.TO_HOST, Group.PAGES, [0], [0], []))
    mover.transfers.fence()
    assert not mover.transfers.poll()
    follower.resume()
    assert [outcome.done for outcome in wait_until(mover.transfers.poll)] == [[True]]


def check_damage_on_the_other_node(mover, folder):
    slot = max((x for x in folder.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    slot.write_bytes(slot.read_bytes()[:-1])
    assert sorted(mover.move(Action.READ)) == [False, True, True]


def follow(settings):
    with RankGroup() as group:
        group.follow(*attend(settings))
        threading.Event().wait()


_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has several nodes")


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=_LINUX)])
def test_transfer_counts_once_every_rank_has_moved_its_share(tmp_path, nodes):
    shared = WorkerSettings(
        model=str(tiny_checkpoint(tmp_path / "model", "qwen3_next")),
        device="cpu",
        threads=1,
        tensor_parallel_size=2,
        nnodes=nodes,
        master_addr="127.0.0.1",
        master_port=free_port(),
        node_secret=secrets.token_hex(32),
    )
    processes = {}
    try:
        for node, main in enumerate([lead, follow][:nodes]):
            settings = replace(shared, node_rank=node, disk_cache=tmp_path / f"disk-{node}")
            log = tmp_path / f"node-{node}.log"
            processes[log] = Fork(main, settings, log, clean_env(), tmp_path)
        for log, process in processes.items():
            assert process.wait(120) == 0, log.read_text()
    finally:
        for process in processes.values():
            process.kill()
