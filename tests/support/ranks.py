"""Real ranks of one `torch.distributed` group, which run one function after another."""

import multiprocessing.connection
import os
import pickle
import traceback
from datetime import timedelta

import torch
from torch import distributed

from tailrace.kernels.interface.ranks import Ranks
from tests.support.forks import Fork

_PATIENCE = 600  # Seconds. A card may have to compile its kernels first.


class Group:
    """A failure on any rank ends them all, and the next call starts others."""

    def __init__(self, folder, size, device="cpu"):
        self.size = size
        self._folder = folder
        self._device = device
        self._starts = 0
        self._members = {}

    def run(self, function, *arguments, **options):
        """Each rank's result of `function(ranks, *arguments, **options)`."""
        if not self._members:
            self._start()
        for pipe in self._members:
            pipe.send((function, arguments, options))
        results = {}
        try:
            while waiting := [pipe for pipe in self._members if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, _PATIENCE)
                assert ready, f"no rank answered; see the logs in {self._folder}"
                for pipe in ready:
                    failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._members]

    def close(self):
        for pipe, process in self._members.items():
            process.kill()
            process.wait()
            pipe.close()
        self._members = {}

    def _start(self):
        self._starts += 1
        store = self._folder / f"store-{self._starts}"
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        for rank in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            arguments = Ranks(rank, self.size), store, self._device, theirs
            log = self._folder / f"rank-{rank}.log"
            self._members[ours] = Fork(_serve, arguments, log, env, self._folder)
            theirs.close()


def _serve(arguments):
    ranks, store, device, pipe = arguments
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(ranks.rank)
    distributed.init_process_group(
        "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl",
        init_method=store.as_uri(),
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=timedelta(seconds=30 if device == "cpu" else _PATIENCE),
    )
    while True:
        function, arguments, options = pipe.recv()
        try:
            with torch.inference_mode():
                answer = None, function(ranks, *arguments, **options)
        except Exception:
            answer = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(answer))  # A pipe's own pickler would share tensors' memory.
