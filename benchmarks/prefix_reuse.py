"""The share of the agent workload's prompt tokens that each family takes from the prefix cache.

python -m benchmarks.prefix_reuse
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import uvloop

from benchmarks.serving import serve
from tailrace.cli.bench.measure import measure, prepare
from tailrace.cli.bench.workloads import WORKLOADS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import download

FAMILIES = [
    "deepseek_v3",
    "kimi_k25",
    "glm4_moe_lite",
    "deepseek_v4",
    "glm4_moe",
    "minimax_m2",
    "qwen3_vl",
    "deepseek_v32",
    "glm_moe_dsa",
    "llama",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid",
    "zaya",
]
SEEDS = range(3)


def reuse(family: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        model = tiny_checkpoint(name, family, tokenizer=download(), max_position_embeddings=4096)
        with serve(Path(model), ["--kv-cache-size=256MiB", "--language-model-only"]) as (server, _):
            server = uvloop.run(prepare(server, 0))
            runs = [uvloop.run(measure(server, WORKLOADS["agent"], seed)) for seed in SEEDS]
    return sum(run.cached_tokens for run in runs) / sum(run.prompt_tokens for run in runs)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for family in FAMILIES:
        print(f"{family}: {reuse(family):.1%}", flush=True)


if __name__ == "__main__":
    main()
