"""Each check has processes of its own, since a CUDA fault spoils all that follows it in one."""

import contextlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.card.report import ROOT, abridged
from tests.support.processes import TAILRACE, Process, clean_env, free_port

_GRACE = 5  # Seconds for a process to end by itself.
_MEMORY = Path("/dev/shm")
_WEIGHTS_BYTES = 40 * 2**30  # Of all the shapes together.
_ROUTINE = re.compile(r'^.*("job started"|"outcome": "completed"|"status": 200).*\n', re.MULTILINE)


def module(name, *arguments):
    return [sys.executable, "-m", name, *arguments]


class Runner(contextlib.AbstractContextManager):
    """One command's report, scratch folder and deadline, which none of its processes outlives."""

    def __init__(self, report, device, seconds):
        self.report = report
        self.device = device
        self.toy = device == "cpu"
        self.cards = 0
        self.card = "CPU"
        self.env = clean_env(PYTHONUNBUFFERED="1", HF_HUB_DISABLE_TELEMETRY="1")
        self._deadline = time.monotonic() + seconds
        # A disk takes minutes over the weights, which memory takes in seconds.
        is_roomy = _MEMORY.exists() and shutil.disk_usage(_MEMORY).free > _WEIGHTS_BYTES
        self._scratch = tempfile.TemporaryDirectory(dir=_MEMORY if is_roomy else None)
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(64)
        self.submit = self._threads.submit

    def __exit__(self, *exception):
        self._deadline = 0
        self._threads.shutdown()
        self._scratch.cleanup()

    @property
    def left(self):
        return max(0, self._deadline - time.monotonic())

    def folder(self):
        folder = Path(self._scratch.name, str(next(self._numbers)))
        folder.mkdir()
        return folder

    def start(self, command, **env):
        if not self.left:
            raise TimeoutError(0, "no time was left")
        options = {"env": self.env | env, "cwd": ROOT, "start_new_session": True}
        return _Group(command, self.folder() / "output", **options)

    def run(self, command, seconds=math.inf):
        """Whether it succeeded, and all that it wrote."""
        started = time.monotonic()
        try:
            with self.start(command) as process:
                while (status := process.popen.poll()) is None:
                    if (spent := time.monotonic() - started) > seconds or not self.left:
                        return False, f"{process.output}\n[out of time after {spent:.0f} s]"
                    time.sleep(0.05)
        except OSError as error:
            return False, f"[not run: {error.strerror}]"
        return status == 0, process.output + (f"\n[exit status {status}]" if status else "")

    @contextlib.contextmanager
    def going_on(self, title):
        """Whatever the block raises is a failure in the report, and no more."""
        try:
            yield
        except Exception as error:
            note = str(error).partition("\n")[0][:200] or type(error).__name__
            self.report.add(title, traceback.format_exc(-3), False, note)


class _Group(Process):
    """Takes its own children with it: compilers, Redis, workers and ranks."""

    def kill(self):
        self.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Server(contextlib.AbstractContextManager):
    """A `tailrace serve`, which starts in the background. Its log ends up in the report."""

    NAME = "checked"

    def __init__(self, runner, title, model, flags, **env):
        self.title = f"{title} {flags}".strip()
        print(f"Serving {self.title}", flush=True)
        folder, port = runner.folder(), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._runner = runner
        self._ready = folder / "ready"
        self._started = time.monotonic()
        command = [*TAILRACE, "serve", "--model", model, "--served-name", self.NAME]
        command += ["--port", port, "--data-dir", folder, "--health-file", self._ready]
        command += ["--device", runner.device, "--grace-period", "1", *shlex.split(flags)]
        self._process = runner.start(command, **env)

    def __exit__(self, *exception):
        self._process.kill()
        log = _ROUTINE.sub("", self._process.output)
        self._runner.report.add(f"The log of {self.title}", abridged(log, 60))

    def wait(self, spared=0):
        """Gives up with `spared` seconds left. Returns what a reader of its figures should know."""
        while not self._ready.exists():
            if self._process.popen.poll() is not None or self._runner.left <= spared:
                self._process.kill()
                raise ChildProcessError("the server did not become ready")
            time.sleep(0.1)
        log = self._process.output
        notes = [f"Ready within {time.monotonic() - self._started:.0f} s."]
        if "flashinfer" not in re.findall(r"kernels\W+(\w+)", log):
            notes.append("These figures are not of the GPU kernels.")
        if warnings := len(re.findall(r'"warning"|gives way', log)):
            notes.append(f"Warnings and fallbacks in its log: {warnings}.")
        return " ".join(notes)


def complete(url, prompt, tokens, timeout, **more):
    body = {"model": Server.NAME, "prompt": prompt, "max_tokens": tokens, "temperature": 0} | more
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=max(timeout, 0.01)) as response:
        return json.load(response)
