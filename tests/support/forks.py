"""Real processes that start at once, as forks of one that has done Tailrace's imports."""

import multiprocessing
import os
import subprocess

_FORKS = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Before the first fork: what else each would have to import."""
    entries = ["tailrace.cli.main", "tailrace.gateway.server", "tailrace.worker.main"]
    _FORKS.set_forkserver_preload([*entries, *modules])


preload()


class Fork:
    """Runs `function(arguments)` in a process group of its own, and is used as a `Popen` is."""

    def __init__(self, function, arguments, log, env, cwd):
        log.touch()
        self._process = _FORKS.Process(target=_run, args=(function, arguments, log, env, cwd))
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    @property
    def returncode(self):
        return self.poll()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(function, arguments, log, env, cwd):
    os.setpgid(0, 0)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    function(arguments)
