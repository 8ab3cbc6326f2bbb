"""Starts a trial in namespaces of its own, and fetches its report."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.chaos.hosts import SANDBOX, build_clock
from tests.support.checkpoints import tiny_checkpoint
from tests.support.models import download
from tests.support.processes import Process, clean_env

NEEDS = "needs Linux, iproute2, and the privilege to make networks in a user namespace"
_TRIAL = "import sys; from tests.support.chaos.trial import main; main(*sys.argv[1:])"
_VOCABULARY = 1024  # With all of a real one, drawing tokens would take most of the time.


def is_possible():
    probe = [*SANDBOX, "ip", "link", "set", "lo", "up"]
    return shutil.which(probe[0]) and not subprocess.run(probe, env=_env(), check=False).returncode


def _env(**extra):
    """Only root has `ip` on its path everywhere."""
    return clean_env(PATH=f"{os.environ['PATH']}:/usr/sbin", **extra)


def _checkpoint(folder):
    tiny_checkpoint(folder, tokenizer=download(), vocab_size=_VOCABULARY)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    model["vocab"] = {token: n for token, n in model["vocab"].items() if n < _VOCABULARY}
    model["merges"] = [x for x in model["merges"] if "".join(x.split()) in model["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


class Sandbox(Process):
    """A trial that is under way. With no `faults`, one of each of the `kinds`, or of all.

    That is for the tests, so it leaves no dead letter to chance.
    """

    def __init__(self, folder, redis, streams, lines, faults=None, kinds=None, seed=0):
        self._folder = folder
        _checkpoint(folder / "model")
        terms = {"redis": redis, "streams": streams, "lines": lines}
        terms |= {"faults": faults, "kinds": kinds, "seed": seed, "spares_suspects": not faults}
        trial = [sys.executable, "-c", _TRIAL, folder, json.dumps(terms)]
        env = _env(LD_PRELOAD=str(build_clock(folder)), OMP_NUM_THREADS="1")
        root = Path(__file__).parents[3]
        super().__init__([*SANDBOX, *trial], folder / "faults.log", env=env, cwd=root)

    def report(self):
        assert self.popen.wait() == 0, self.output
        return json.loads((self._folder / "report.json").read_bytes())
