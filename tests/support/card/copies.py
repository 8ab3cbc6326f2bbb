"""Times the host tier's copies each way, and a step of decoding while they run."""

import argparse
import itertools
import random
import statistics
import time

import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.kernels.select import select_backend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.offload.interface import Action, Group, Transfer

# The bytes of a copy, the sequences of a step, the pages of each, and the steps to time.
REAL, TOY = (2 * 2**30, 16, 64, 200), (2**20, 2, 2, 3)
WAYS = {Action.TO_HOST: "to the host", Action.TO_DEVICE: "to the device"}


class Bench:
    """A model whose steps use the first pages of its cache, and whose copies use the rest."""

    def __init__(self, folder, device):
        size, sequences, pages, self.steps = TOY if device == "cpu" else REAL
        checkpoint = Checkpoint.open(folder)
        backend = select_backend(
            device=device,
            dtype="auto",
            kernels="auto",
            threads=1,
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.shapes,
        )
        model = load_model(checkpoint, backend, pages * backend.page_size)
        self.kernels, self.count = backend.name, size // model.footprint.page
        self.bytes, held = self.count * model.footprint.page, sequences * pages
        self._execute = model.executor(Capacity(held + self.count), sequences)
        tables = [list(range(first, first + pages)) for first in range(0, held, pages)]
        last = pages * backend.page_size - 1
        for table in tables:
            self._execute(ForwardBatch([300] * last, [SequenceMetadata(0, last, table)], []))
        spans = [SequenceMetadata(last, 1, table, key=key) for key, table in enumerate(tables)]
        self._batch = ForwardBatch([300] * sequences, spans, list(range(sequences)))
        self.step()
        started = time.perf_counter()
        self._transfers = model.transfers(self._execute, Capacity(self.count), None)
        self.allocation = time.perf_counter() - started
        self._pages = random.Random(0).sample(range(held, held + self.count), self.count)
        self._numbers = itertools.count()

    def step(self):
        self._execute(self._batch)[0, 0].item()

    def copy(self, action, host, meanwhile):
        """Its seconds, those that it took of this thread, and those of each turn of `meanwhile`."""
        transfer = Transfer(next(self._numbers), action, Group.PAGES, self._pages, host, [])
        started = time.perf_counter()
        self._transfers.start(transfer)
        own, turns, ended = time.perf_counter() - started, [], []
        while not ended:
            turns.append(_timed(meanwhile))
            own += _timed(lambda: ended.extend(self._transfers.poll()))
        return time.perf_counter() - started, own, turns


def _timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


@torch.inference_mode()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, of a model with only full pages")
    parser.add_argument("device", choices=["cuda", "cpu"])
    options = parser.parse_args(arguments)
    bench = Bench(options.model, options.device)
    alone = statistics.median(_timed(bench.step) for _ in range(bench.steps))
    orders = {
        "adjacent": list(range(bench.count)),
        "scattered": random.Random(1).sample(range(bench.count), bench.count),
    }
    print(f"{bench.count} pages, {bench.bytes / 1e9:.3f} GB, on the {bench.kernels} kernels.")
    print(f"The host's blocks took {bench.allocation:.2f} s to set up.")
    print(f"{'':<26}{'GB/s':>8}{'beside steps':>14}{'ms a step':>11}{'ms of the thread':>18}")
    slowest, longest = {}, 0
    for (action, way), (order, host) in itertools.product(WAYS.items(), orders.items()):
        idle = min(bench.copy(action, host, lambda: None)[0] for _ in range(3))
        seconds, own, steps = bench.copy(action, host, bench.step)
        rate, busy_rate = bench.bytes / idle / 1e9, bench.bytes / seconds / 1e9
        step = statistics.median(steps)
        slowest[way], longest = min(rate, slowest.get(way, rate)), max(longest, step)
        name = f"{way}, {order}"
        print(f"{name:<26}{rate:8.1f}{busy_rate:14.1f}{step * 1e3:11.2f}{own * 1e3:18.1f}")
    rates = " and ".join(f"{rate:.1f} GB/s {way}" for way, rate in slowest.items())
    print(f"At least {rates}; a step takes {alone * 1e3:.2f} ms, or {longest * 1e3:.2f} meanwhile.")


if __name__ == "__main__":
    main()
