"""The checks of a card, each of which adds its verdict to the report."""

import contextlib
import os
import platform
import re
import shlex
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import metadata
from pathlib import Path

from tests.support.card import shapes
from tests.support.card.report import ROOT, abridged
from tests.support.card.runner import Server, complete, module
from tests.support.processes import TAILRACE

_PACKAGES = re.compile("torch|triton|flashinfer|transformers|tailrace|nvidia-|cuda-")
_CARD_FIELDS = "name,memory.total,memory.used,compute_cap,driver_version,power.limit"
_MACHINE = [
    ["git", "describe", "--always", "--dirty", "--abbrev=12"],
    ["nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv"],
    ["nvidia-smi", "topo", "-m"],
    ["nvcc", "--version"],
    ["cc", "--version"],
]
_NAME_CARDS = """
import torch
torch.ones(1, device="cuda").item()
for index in range(torch.cuda.device_count()):
    print("Card:", torch.cuda.get_device_name(index))
"""

_PYTEST = module("pytest", "-p", "no:cacheprovider", "--color=no")
_PASSED_ON_A_CARD = ("test_triton.py", "test_families.py")  # So they can wait.
_FILLS_THE_CARD = ("test_profiling.py",)
_TESTS_IN_A_PROCESS = 24  # Most of a test's time is one core's, compiling.

# A shape, its server's flags, and how far a chosen token's logit may lie below transformers' best.
# A token chosen at random lies about 5 below.
_COMPARED = [
    ("Qwen3-8B", "", 0.25),
    ("Qwen3-8B", "--quantize fp8 --kv-cache-dtype fp8", 1.5),
    ("SmolLM2-1.7B", "--speculate ngram", 0.25),
]
_COMPARED_LAYERS = 4


def describe_machine(runner):
    """Returns whether there is anything to compute on."""
    lines = [time.strftime("%Y-%m-%d"), platform.platform(), f"Python {platform.python_version()}"]
    names = filter(_PACKAGES.match, {found.name for found in metadata.distributions()})
    lines += sorted(f"{name} {metadata.version(name)}" for name in names)
    lines += [f"{name}={value}" for name, value in os.environ.items() if name.startswith("NCCL_")]
    if (commit := ROOT / "COMMIT").exists():  # A bundle is no clone.
        lines.append(f"A bundle of {commit.read_text().strip()}")
    for command in _MACHINE:
        lines += ["", f"$ {shlex.join(command)}", runner.run(command, 20)[1].strip()]
    runner.report.add("Machine", "\n".join(lines))
    if runner.toy:
        return True
    passed, output = runner.run([sys.executable, "-c", _NAME_CARDS], 600)
    runner.report.add("torch computes on a card", output, passed)
    if passed:
        cards = re.findall(r"^Card: (.*)", output, re.MULTILINE)
        runner.cards, runner.card = len(cards), cards[0]
    return passed


@contextlib.contextmanager
def compiling(runner, purpose):
    """Builds FlashInfer's modules on all cores meanwhile. Whatever needs one waits for its lock."""
    runner.env["FLASHINFER_NVCC_LAUNCHER"] = f"sh {ROOT / 'scripts/lean-nvcc.sh'}"
    command = module("scripts.compile_flashinfer", "--for", purpose)
    if runner.toy:
        command += ["--card", "9.0", "--sources-only"]

    def build():
        # With no card there are only headers to find, some of which torch's CUDA build brings.
        has_toolkit = shutil.which("nvcc") and _is_installed("nvidia-curand")
        if runner.toy and not (has_toolkit and purpose == "tests"):
            runner.report.add("FlashInfer's modules", "None was checked.")
            return
        passed, output = runner.run(command)
        runner.report.add("FlashInfer's modules", abridged(output, 60), passed)

    built = runner.submit(build)
    yield built
    built.result()


def _is_installed(name):
    return any(metadata.distributions(name=name))


def _may_need_a_card(path):
    return path.parent.name == "cuda" or "mark.cuda" in path.read_text()


def run_tests(runner, selection, *sharing):
    """Several processes share the card. Those that fill it wait for them, and for `sharing`."""
    if not selection:
        return
    if selection == ["-m", "cuda"]:  # Other files import what only development installs.
        paths = sorted(Path(ROOT, "tests").rglob("test_*.py"))
        selection = [*selection, *filter(_may_need_a_card, paths)]
    passed, listing = runner.run([*_PYTEST, "--collect-only", "-q", *selection])
    if not passed:
        runner.report.add("Collecting the tests", abridged(listing, 100), False)
    files = {}
    for line in listing.splitlines():
        if found := re.match(r"(\S+\.py)::", line):
            files.setdefault(found[1], []).append(line)
    parts = {}
    for file in sorted(files, key=lambda file: file.endswith(_PASSED_ON_A_CARD)):
        starts = range(0, len(files[file]), _TESTS_IN_A_PROCESS)
        for start in starts:
            title = f"{file}, from test {start + 1}" if len(starts) > 1 else file
            parts[title] = files[file][start : start + _TESTS_IN_A_PROCESS]
    if runner.toy and "cuda" in selection:  # All will be skipped.
        parts = {"The GPU tests": [test for tests in parts.values() for test in tests]}

    def run(title):
        command = [*_PYTEST, "-v", "--no-header", "--tb=short", "-rs", *parts[title]]
        passed, output = runner.run([*command, "--basetemp", runner.folder()])
        totals = re.findall(r"^=+ (\d+ \w+.* in .*?) =+$", output, re.MULTILINE)
        counts = f"{output.count(' PASSED')} passed and {output.count(' FAILED')} failed"
        note = totals[-1] if totals else f"The process ended before its tests did, with {counts}."
        runner.report.add(title, abridged(output, len(parts[title]) + 300), passed, note)

    alone = [title for title in parts if title.endswith(_FILLS_THE_CARD)]
    threads = ThreadPoolExecutor(max(1, min(8, os.cpu_count() // 2)))
    running = [threads.submit(run, title) for title in parts if title not in alone]
    threads.shutdown(wait=False)
    for each in running:
        each.result()
    wait(sharing)
    for title in alone:
        run(title)


def compare_with_transformers(runner, served_flags):
    def compare(shape, flags, tolerance):
        with runner.going_on(title := f"{shape}'s tokens against transformers' {flags}".strip()):
            model = shapes.write(runner.folder(), shape, runner.toy, _COMPARED_LAYERS)
            small = "--max-model-len 4096 --kv-cache-size 1GiB --max-sequences 32"
            with Server(runner, shape, model, f"{small} {flags}") as server:
                notes = server.wait()
                arguments = server.url, model, runner.device, tolerance
                passed, output = runner.run(module("tests.support.card.parity", *arguments))
                worst = "".join(re.findall(r"^Worst.*", output, re.MULTILINE))
                runner.report.add(title, abridged(output, 60), passed, f"{worst} {notes}")

    asked = [("Qwen3-8B", flags, 1.5) for flags in served_flags or []]
    wait([runner.submit(compare, *case) for case in asked or _COMPARED])


def serve_real_weights(runner, model, flags, bench_flags):
    """Asks the model something that real weights know, and runs `tailrace bench`."""
    title = f"Serving {model} {flags}".strip()
    with runner.going_on(title), Server(runner, model, model, flags) as server:
        notes = server.wait()
        answer = complete(server.url, "The capital of France is", 12, 300)["choices"][0]["text"]
        ran, table = runner.run([*TAILRACE, "bench", f"tailrace={server.url}", *bench_flags])
        if not (passed := ran and "Paris" in answer):
            notes = "The answer is wrong." if ran else "The benchmark failed."
        runner.report.add(title, f"The capital of France is: {answer!r}\n{table}", passed, notes)


def tune(runner, areas, compiled):
    def trial(area, *flags):
        return module("tests.support.card.trial", area, "--device", runner.device, *flags)

    if not runner.toy:  # Side by side, so that little is left to compile while the card is timed.
        seconds = runner.left / 3
        warming = [runner.submit(runner.run, trial(area, "--untimed"), seconds) for area in areas]
        wait([*warming, compiled], seconds)
        wait(warming)
    for done, area in enumerate(areas):
        passed, output = runner.run(trial(area), runner.left / (len(areas) - done))
        runner.report.add(f"Tuning {area}", abridged(output, 1000), passed)
