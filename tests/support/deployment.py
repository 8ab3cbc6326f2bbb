"""Gateways and workers as real processes, around one Redis."""

import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import openai
import psutil
import redis

from tailrace.protocol.queue.cell import Keys
from tests.support.forks import Fork
from tests.support.processes import TAILRACE, Process, clean_env, free_port, wait_until
from tests.support.restarting import run_for_ever, run_once

MODEL = "m"


class Service(Process):
    """With `restarting`, it comes back by itself after any death, and `pid` follows it.

    Under pytest it is a fork, which has torch imported and shares its hash seed with the others.
    With `fresh`, and in a benchmark, it is a new interpreter, which takes seconds longer.
    A fork runs `main(arguments)`.
    """

    READY = ""

    def __init__(self, log, arguments, restarting=False, fresh=False, main=run_once):
        self._main = main
        self._restarting = restarting
        self._fresh = fresh or "PYTEST_VERSION" not in os.environ
        restarter = [sys.executable, "-m", "tests.support.restarting", log.with_name("hung")]
        super().__init__(
            [*(restarter if restarting else TAILRACE), *arguments],
            log,
            env=clean_env(OMP_NUM_THREADS="1"),
            cwd=Path(__file__).parents[2],
            process_group=0,
        )

    def start(self):
        if self._fresh:
            super().start()
        else:
            function = run_for_ever if self._restarting else self._main
            arguments = self.command[len(TAILRACE) :]
            self.popen = Fork(
                function, arguments, self.log, self.options["env"], self.options["cwd"]
            )

    @property
    def starts(self):
        return self.output.count(self.READY)

    @property
    def pid(self):
        if self._restarting:
            return wait_until(psutil.Process(self.popen.pid).children)[0].pid
        return self.popen.pid

    def wait_ready(self, starts=1):
        self.wait_until(lambda: self.starts >= starts)
        return self

    def signal(self, number):
        os.kill(self.pid, number)

    def logged(self, event):
        lines = (line for line in self.output.splitlines() if line.startswith("{"))
        return [json.loads(line) for line in lines if f'"event": "{event}"' in line]

    def kill(self):
        if self.popen.poll() is None:
            self.popen.kill()  # A fork may not have made its group yet.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Gateway(Service):
    READY = "gateway listening"

    def __init__(self, log, arguments, **options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        super().__init__(log, ["gateway", "--port", self.port, *arguments], **options)


class Worker(Service):
    READY = "worker ready"

    def __init__(self, log, arguments, **options):
        super().__init__(log, ["worker", "--threads", 1, *arguments], **options)


class Deployment(contextlib.ExitStack):
    """Whatever it starts is killed on exit. Call `wait_ready` on what it returns."""

    def __init__(self, folder, redis_url, cell):
        super().__init__()
        self.redis = redis.Redis.from_url(redis_url)
        self.keys = Keys(cell)
        self._common = ["--redis-url", redis_url, "--cell", cell]
        self._logs = (folder / f"{cell}-{number}.log" for number in itertools.count())

    def gateway(self, *arguments, **options):
        return self.enter_context(Gateway(next(self._logs), [*self._common, *arguments], **options))

    def worker(self, model, *arguments, name=MODEL, **options):
        arguments = [*self._common, "--model", model, "--served-name", name, *arguments]
        return self.enter_context(Worker(next(self._logs), arguments, **options))

    def reports(self):
        """What each live worker says of itself."""
        ids = self.redis.zrange(self.keys.workers, 0, -1)
        found = (self.redis.get(self.keys.worker(worker.decode())) for worker in ids)
        return [json.loads(report) for report in found if report]

    def holder(self, job_id, workers):
        """The one of `workers` that runs a job."""
        worker_id = self.redis.hget(f"{self.keys.prefix}job:{job_id}", "worker").decode()
        (holder,) = (worker for worker in workers if worker_id in worker.output)
        return holder

    def is_idle(self, model=MODEL):
        """No job is left, and every worker has all its pages back."""
        reports = self.reports()
        pages_are_back = all(report["free_pages"] == report["pages"] for report in reports)
        return reports and pages_are_back and not self.redis.xlen(self.keys.queue(model))
