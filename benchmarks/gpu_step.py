"""What the host costs a GPU: the real worker, over a simulated device whose step takes 3 ms.

python -m benchmarks.gpu_step

It needs the `cuda` extra and Redis, and no card. tests/support/simulated/device.py says what the
simulation leaves out. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import gc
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
ANSWER = 500  # Tokens, where requests come and go.


def report(measure: str, value: str, target: str = "", met: bool = True) -> None:
    print(f"{measure:<62}{value:>30}   {target}{'' if met else '   MISSED'}", flush=True)


def report_idle(measure: str, steps: list[Step], target: float | None) -> None:
    seconds = sum(step.seconds for step in steps)
    idle = max(0.0, 1 - sum(step.busy for step in steps) / seconds)
    host = 1000 * statistics.mean(step.cpu_seconds for step in steps)
    value = f"{idle:.1%} (host {host:.2f} ms a step)"
    if target is None:
        report(measure, value)
    else:
        report(measure, value, f"under {target:.0%}", idle < target)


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
        for count in options.sequences:
            for kind in options.kinds:
                measure = f"Idle at {count} sequences, {KINDS[kind]}"
                report_idle(measure, serve(kind, count), 0.05 if count <= 64 else 0.15)
        for count in options.sequences[-2:]:
            measure = f"Idle at {count} sequences, greedy, as answers of {ANSWER} tokens end"
            report_idle(measure, serve("greedy", count, ANSWER), None)
        report_graphs("with 16 JSON streams", serve("json", 16))
        serve("json", 16, options.steps // 2)
    with SimulatedWorker.start(folder, redis_url, STEP, speculate="ngram") as worker:
        steps = serve("repetitive", 16, 10 * options.steps)
        report_graphs("with n-gram drafts", steps)
        report_idle("Idle at 16 sequences, with n-gram drafts", steps, None)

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
    parser.add_argument("--steps", type=int, default=500, help="measured for each line")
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
