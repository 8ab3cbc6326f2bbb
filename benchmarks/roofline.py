"""The speed of a server that did only the necessary work, on this machine, as a line of JSON.

    python -m benchmarks.roofline FOLDER [--weight-bytes 2 1]

FOLDER holds the config.json of a dense Llama-like model. Each rate is the best that any loop of
peaks.cpp reaches on all cores at once, or torch's matrix product, which may use instructions that
our kernels do not. It needs a C++ compiler. Speculation is not counted.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from tailrace.cli.bench.workloads import WORKLOADS, Workload
from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.cpu.memory import reserve

KV_BYTES = 2
PEAKS = Path(__file__).with_name("peaks.cpp")
KERNELS = Path(__file__).parents[1] / "kernels/csrc"


class Rates(NamedTuple):
    """Bytes or operations a second."""

    memory: float
    floats: float
    integers: float


def build_peaks() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", f"-I{KERNELS}"]
        subprocess.run(["c++", *flags, PEAKS, "-o", f"{folder}/peaks.so"], check=True)
        peaks = ctypes.CDLL(f"{folder}/peaks.so")
    for name in ("multiply_floats", "multiply_pairs", "multiply_bytes", "read_memory"):
        getattr(peaks, name).restype = ctypes.c_int64
    peaks.read_memory.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3]
    return peaks


def best_rate(work: Callable[[int], int], threads: int, repeats: int = 9) -> float:
    """`work` takes the number of its thread, and returns how much it did."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(repeats):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def torch_rate(dtype: torch.dtype, side: int) -> float:
    a, b = torch.rand(2, side, side).to(dtype)
    return best_rate(lambda _: 2 * side * (a @ b).numel(), threads=1)


def measure() -> Rates:
    peaks, cores = build_peaks(), usable_cores()
    shares = reserve(2**30, huge_pages=True).fill_(1).chunk(cores)

    def reading(streams: int, lead: int) -> float:
        return best_rate(
            lambda i: peaks.read_memory(shares[i].data_ptr(), len(shares[i]), streams, lead), cores
        )

    def multiplying(loop: Callable[[], int]) -> float:
        return best_rate(lambda _: loop(), cores)

    memory = max(itertools.starmap(reading, itertools.product((1, 2, 4), (0, 4096))))
    floats = max(multiplying(peaks.multiply_floats), multiplying(peaks.multiply_pairs))
    # Without instructions for bfloat16, its large product would take minutes.
    if torch_rate(torch.bfloat16, 256) > floats / 10:
        floats = max(floats, torch_rate(torch.bfloat16, 1536))
    return Rates(memory, floats, max(multiplying(peaks.multiply_bytes), 2 * floats))


def limits(config: dict, weight_bytes: float, rates: Rates) -> dict[str, float]:
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    in_layers = depth * width * (2 * (queries + keys) + 3 * config["intermediate_size"])
    in_all = in_layers + width * config["vocab_size"]
    dense_rate = rates.floats if weight_bytes == 2 else rates.integers

    def prefill(load: Workload) -> float:
        attention = 2 * depth * queries * load.new_words**2 / rates.floats
        return 2 * in_layers * load.new_words / dense_rate + attention

    def throughput(load: Workload) -> float:
        cached = load.clients * (load.new_words + load.output_tokens / 2)
        read = in_all * weight_bytes + cached * depth * 2 * keys * KV_BYTES
        step = max(read / rates.memory, 2 * in_all * load.clients / dense_rate)
        total = load.clients * prefill(load) + (load.output_tokens - 1) * step
        return load.clients * load.output_tokens / total

    return {
        "single": round(throughput(WORKLOADS["single"]), 1),
        "batch": round(throughput(WORKLOADS["batch"]), 1),
        "prefill_ms": round(1000 * prefill(WORKLOADS["prefill"]), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weight-bytes", nargs="+", type=float, choices=[2, 1, 0.5], default=[2])
    options = parser.parse_args()
    config = json.loads((options.folder / "config.json").read_text())
    rates = measure()
    found = {f"{8 * size:g}-bit": limits(config, size, rates) for size in options.weight_bytes}
    names = ("gb_per_second", "gflop_per_second", "integer_gop_per_second")
    shown = {name: round(rate / 1e9, 1) for name, rate in zip(names, rates, strict=True)}
    print(json.dumps(shown | found))


if __name__ == "__main__":
    main()
