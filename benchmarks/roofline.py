"""The speed of a server that did only the necessary work, on this machine, as a line of JSON.

    python -m benchmarks.roofline FOLDER [--weight-bytes 2 1]

FOLDER holds the config.json of a dense Llama-like model. The rate of arithmetic is torch's, so a
better kernel can pass the figures that depend on it. Speculation is not counted.
"""

from __future__ import annotations

import argparse
import json
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from tailrace.cli.bench.workloads import WORKLOADS, Workload

KV_BYTES = 2


def seconds(work: Callable[[], object], repeats: int = 41) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def bytes_a_second() -> float:
    gibibyte = torch.ones(2**28)
    return gibibyte.nbytes / seconds(gibibyte.sum)


def product_rate(dtype: torch.dtype, side: int, repeats: int = 41) -> float:
    a, b = torch.rand(2, side, side).to(dtype)
    return 2 * side**3 / seconds(lambda: a @ b, repeats)


def operations_a_second() -> float:
    """Without instructions for bfloat16, its large product would take minutes."""
    trial = {dtype: product_rate(dtype, 256, 5) for dtype in (torch.float32, torch.bfloat16)}
    contenders = [dtype for dtype, rate in trial.items() if rate > max(trial.values()) / 2]
    return max(product_rate(dtype, 1536) for dtype in contenders)


def limits(config: dict, weight_bytes: float, bandwidth: float, rate: float) -> dict[str, float]:
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    in_layers = depth * width * (2 * (queries + keys) + 3 * config["intermediate_size"])
    in_all = in_layers + width * config["vocab_size"]
    dense_rate = rate if weight_bytes == 2 else 2 * rate  # Integer products do twice the work.

    def prefill(load: Workload) -> float:
        attention = 2 * depth * queries * load.new_words**2 / rate
        return 2 * in_layers * load.new_words / dense_rate + attention

    def throughput(load: Workload) -> float:
        cached = load.clients * (load.new_words + load.output_tokens / 2)
        read = in_all * weight_bytes + cached * depth * 2 * keys * KV_BYTES
        step = max(read / bandwidth, 2 * in_all * load.clients / dense_rate)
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
    bandwidth, rate = bytes_a_second(), operations_a_second()
    found = {
        f"{8 * size:g}-bit": limits(config, size, bandwidth, rate) for size in options.weight_bytes
    }
    rates = {"gb_per_second": round(bandwidth / 1e9, 1), "gflop_per_second": round(rate / 1e9, 1)}
    print(json.dumps(rates | found))


if __name__ == "__main__":
    main()
