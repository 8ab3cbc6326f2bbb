"""Each check has processes of its own, since a CUDA fault spoils all that follows it in one."""

import contextlib
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from importlib import metadata
from pathlib import Path

from tests.support.card.report import ROOT, abridged
from tests.support.processes import TAILRACE, Process, clean_env, free_port

_PATIENCE = 2 * 3600  # Seconds for one check, which may download weights and compile kernels.
_PACKAGES = re.compile("torch|triton|flashinfer|transformers|tailrace|nvidia-|cuda-")
_CARD_FIELDS = "name,memory.total,memory.used,compute_cap,driver_version,power.limit"
_MACHINE = [
    ["git", "describe", "--always", "--dirty", "--abbrev=12"],
    ["nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv"],
    ["nvidia-smi", "topo", "-m"],
    ["nvcc", "--version"],
    ["cc", "--version"],
]
_COUNT_CARDS = "import torch; torch.ones(1, device='cuda').item(); print(torch.cuda.device_count())"


class _Group(Process):
    """Takes its own children with it: Redis, workers and ranks."""

    def __init__(self, command, log):
        env = clean_env(PYTHONUNBUFFERED="1", HF_HUB_DISABLE_TELEMETRY="1")
        super().__init__(command, log, env=env, cwd=ROOT, start_new_session=True)

    def kill(self):
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


def run(command, timeout=_PATIENCE):
    """Whether it succeeded, and all that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with _Group(command, Path(folder, "output")) as process:
                status = process.popen.wait(timeout)
        except OSError as error:
            return False, f"[not run: {error.strerror}]"
        except subprocess.TimeoutExpired:
            return False, f"{process.output}\n[stopped after {timeout} s]"
        return status == 0, process.output + (f"\n[exit status {status}]" if status else "")


def describe_machine(report):
    lines = [time.strftime("%Y-%m-%d"), platform.platform(), f"Python {platform.python_version()}"]
    installed = {f"{found.name} {found.version}" for found in metadata.distributions()}
    lines += sorted(filter(_PACKAGES.match, installed))
    lines += [f"{name}={value}" for name, value in os.environ.items() if name.startswith("NCCL_")]
    for command in _MACHINE:
        lines += ["", f"$ {shlex.join(command)}", run(command, 60)[1].strip()]
    report.add("Machine", "\n".join(lines))


def count_cards(report):
    passed, output = run([sys.executable, "-c", _COUNT_CARDS], 600)
    report.add("torch computes on a card", output, passed)
    return int(re.findall(r"^\d+$", output, re.MULTILINE)[-1]) if passed else 0


def run_tests(report, selection):
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
    passed, listing = run([*pytest, "--collect-only", "-q", *selection])
    files = {}
    for line in listing.splitlines():
        if found := re.match(r"(\S+\.py)::", line):
            files.setdefault(found[1], []).append(line)
    if not passed:
        report.add("Collecting the tests", abridged(listing, 100), False)
    for file, tests in files.items():
        print(f"Running {len(tests)} tests of {file}", flush=True)
        passed, output = run([*pytest, "-v", "--no-header", "--tb=short", "-rs", *tests])
        totals = re.findall(r"^=+ (\d+ \w+.* in .*?) =+$", output, re.MULTILINE)
        note = totals[-1] if totals else "The process ended before its tests did."
        report.add(file, abridged(output, len(tests) + 300), passed, note)


def run_server(report, model, flags, bench_flags):
    """Serves the model, asks it something that real weights know, and runs `tailrace bench`."""
    title, port = f"Serving {model} {flags}".strip(), free_port()
    print(title, flush=True)
    url, findings, passed = f"http://127.0.0.1:{port}", [], False
    with tempfile.TemporaryDirectory() as name:
        ready = Path(name, "ready")
        command = [*TAILRACE, "serve", "--model", model, "--served-name", "checked"]
        command += ["--port", port, "--data-dir", name, "--health-file", ready]
        started = time.monotonic()
        with _Group([*command, *shlex.split(flags)], Path(name, "log")) as server:
            try:
                while not ready.exists():
                    if server.popen.poll() is not None or time.monotonic() > started + _PATIENCE:
                        raise ChildProcessError("the server did not become ready")
                    time.sleep(0.1)
                findings.append(f"Ready after {time.monotonic() - started:.0f} s")
                answer = _complete(url, "The capital of France is")
                findings.append(f"The capital of France is: {answer!r}")
                ran, table = run([*TAILRACE, "bench", f"tailrace={url}", *bench_flags])
                findings.append(table)
                passed = ran and "Paris" in answer
                if not passed:
                    findings.insert(0, "The answer is wrong." if ran else "The benchmark failed.")
            except OSError as error:
                findings.insert(0, f"Error: {error}")
            finally:
                log = abridged(server.output, 60)
                if "flashinfer" not in re.findall(r"kernels\W+(\w+)", log) and passed:
                    findings.insert(0, "These figures are not of the GPU kernels: see the log.")
                text = "\n".join([*findings, "", "The server's log:", log])
                report.add(title, text, passed, findings[0] if findings else "")


def _complete(url, prompt):
    body = {"model": "checked", "prompt": prompt, "max_tokens": 12, "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=300) as response:
        return json.load(response)["choices"][0]["text"]
