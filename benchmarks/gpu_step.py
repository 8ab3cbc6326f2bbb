"""What the host costs a GPU: the real worker, over a simulated device whose step takes 3 ms.

python -m benchmarks.gpu_step

It needs the `cuda` extra and Redis, and no card. tests/support/simulated/device.py says what the
simulation leaves out. Other work on the machine only adds to the device's idle share, so that is
given for the best of several rounds, and then for the worst. `host` is the engine's thread's CPU
time in a step of the best.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import multiprocessing
import statistics
import tempfile
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from tailrace.logs import configure_logging
from tests.support.models import download
from tests.support.processes import RedisServer

if TYPE_CHECKING:
    from tests.support.simulated.worker import Step

STEP = 0.003  # Seconds.
KINDS = {"greedy": "greedy", "penalties": "with penalties", "json": "under a JSON Schema"}


def report(measure: str, value: str, target: str = "", met: bool = True) -> None:
    print(f"{measure:<60}{value:>36}   {target}{'' if met else '   MISSED'}", flush=True)


def idle_share(steps: list[Step]) -> float:
    return max(0.0, 1 - sum(step.busy for step in steps) / sum(step.seconds for step in steps))


def report_idle(measure: str, rounds: list[list[Step]], target: float | None = None) -> None:
    best, worst = min(rounds, key=idle_share), max(map(idle_share, rounds))
    host = 1000 * statistics.mean(step.cpu_seconds for step in best)
    spread = f" (up to {worst:.1%})" if len(rounds) > 1 else ""
    value = f"{idle_share(best):.1%}{spread}, host {host:.2f} ms"
    if target is None:
        report(measure, value)
    else:
        report(measure, value, f"under {target:.0%}", idle_share(best) < target)


def report_graphs(measure: str, steps: list[Step]) -> None:
    share = statistics.mean(step.is_one_graph for step in steps if not step.has_prompt)
    report(f"Steps that run as one graph, {measure}", f"{share:.1%}", "99%", share >= 0.99)


def run(folder: Path, redis_url: str, clients: Executor, options: argparse.Namespace) -> None:
    from tailrace.worker.main import tune_interpreter
    from tests.support.simulated.worker import Load, SimulatedWorker

    seen: list[Step] = []

    def serve(kind: str, sequences: int, tokens: int = 3 * options.steps + 200) -> list[Step]:
        steps = worker.serve(Load(kind, sequences, options.steps, tokens), clients)
        seen.extend(steps)
        return steps

    with SimulatedWorker.start(folder, redis_url, STEP) as worker:
        tune_interpreter()
        loads = list(itertools.product(options.sequences, options.kinds))
        rounds = [[serve(kind, count) for count, kind in loads] for _ in range(options.rounds)]
        for (count, kind), *each in zip(loads, *rounds, strict=True):
            measure = f"Idle at a batch of {count}, {KINDS[kind]}"
            report_idle(measure, each, 0.05 if count <= 64 else 0.15)
        for count in options.sequences[-2:]:
            measure = f"Idle at a batch of {count}, greedy, as requests come and go"
            report_idle(measure, [serve("greedy", count, options.steps)])
        report_graphs("with 16 JSON streams", serve("json", 16))
        serve("json", 16, options.steps // 2)
    with SimulatedWorker.start(folder, redis_url, STEP, speculate="ngram") as worker:
        steps = serve("repetitive", 16, 10 * options.steps)
        report_graphs("with n-gram drafts", steps)
        report_idle("Idle at a batch of 16, with n-gram drafts", [steps])

    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    prompts = [step for step in seen if step.has_prompt]
    most = max(step.host_calls for step in prompts)
    measure, limit = f"Host calls in a step with a prompt, {layers} layers", 2 * layers + 10
    report(measure, f"at most {most}", f"at most {limit}", most <= limit)
    copies = max(step.plan_copies for step in prompts)
    report("  and copies that FlashInfer makes within its calls of plan", f"at most {copies}")
    waits = sum((step.waits for step in seen), Counter[str]())
    causes = ", ".join(f"{count} {cause}" for cause, count in waits.items())
    measure = f"Waits besides the read of a step's tokens, in {len(seen)} steps"
    report(measure, causes or "none", "none", not waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="measured in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16, 64, 256])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    configure_logging("warning")
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder), "--appendonly", "yes") as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients,
    ):
        run(download(), server.url, clients, options)
    gc.unfreeze()  # Or Triton would report its objects as leaked.


if __name__ == "__main__":
    main()
