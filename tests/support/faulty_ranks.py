"""A group of ranks in which some prompts make a step raise, between two of its collectives."""

import signal
import sys
import threading
import time

import torch

from tailrace.kernels.interface.ranks import Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import __main__ as entry
from tailrace.worker.distributed import follower, group
from tailrace.worker.distributed.lockstep import NotingRanks
from tailrace.worker.models.loader import NativeModel

# A fault needs a step in which its token comes three times running.
TOO_LARGE = {0: 100, 1: 101}  # That rank has no memory for such a step, if it is long.
LONG = {0: 48, 1: 8}  # Steps that have shrunk for rank 0 are still too long for rank 1.
BAD_FOR = {(0,): 110, (1,): 111, (0, 1): 112}  # Those ranks raise.
BROKEN_LINK = 120  # Rank 1's collective itself fails.
STALL, GO_ON = 130, signal.SIGUSR2  # Rank 1 hangs until it gets this signal.
UNLOADABLE = "unloadable"  # Rank 1 cannot load a model whose folder has this name.


def install(rank):
    executor, noted_sum, plain_sum = NativeModel.executor, NotingRanks.sum, Ranks.sum
    tokens = []
    released = threading.Event()
    signal.signal(GO_ON, lambda *_: released.set())

    def has(token):
        return any(tokens[start : start + 3] == [token] * 3 for start in range(len(tokens)))

    def watched_executor(model, *arguments):
        execute = executor(model, *arguments)

        def run(step):
            tokens[:] = step.tokens
            return execute(step)

        return run

    def failing_kernel(ranks, x):
        if len(ranks.made) == 1 + rank:
            if has(TOO_LARGE[rank]) and len(tokens) >= LONG[rank]:
                raise torch.OutOfMemoryError("no room")
            if any(has(token) for where, token in BAD_FOR.items() if rank in where):
                raise ValueError("a bad step")
            while rank == 1 and has(STALL) and not released.is_set():
                time.sleep(0.02)
        noted_sum(ranks, x)

    def failing_link(ranks, x):
        if rank == 1 and has(BROKEN_LINK):
            raise RuntimeError("the link is down")
        plain_sum(ranks, x)

    NativeModel.executor, NotingRanks.sum, Ranks.sum = (
        watched_executor,
        failing_kernel,
        failing_link,
    )


def lead(arguments):
    from tests.support.restarting import run_once

    install(0)
    group.FOLLOWER = [sys.executable, "-m", __name__]
    run_once(arguments)


def _fussy(load):
    def load_model(checkpoint, *arguments):
        if checkpoint.folder.name == UNLOADABLE:
            raise SetupError("This share does not fit; free some memory")
        return load(checkpoint, *arguments)

    return load_model


if __name__ == "__main__":
    install(1)
    follower.load_model = _fussy(follower.load_model)
    entry.main(sys.argv[1:])
