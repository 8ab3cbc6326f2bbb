"""Triton's kernels compile on the oldest Triton that we support.

The other tests run on the newest, and torch's CUDA builds bring these or one in between. Running
them here too would try another interpreter, which no card uses.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

OLDEST = Path(sys.prefix, "oldest-triton")
HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.skipif(not OLDEST.exists(), reason="`make test` fetches it, on Linux"),
    pytest.mark.timeout(900),
]


def python(*arguments):
    env = os.environ | {"PYTHONPATH": str(OLDEST)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=env, cwd=HERE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


def test_kernels_compile_for_each_card():
    assert python("-c", "import triton; print(triton.__version__)").startswith("3.6.")
    tests = HERE / "test_triton_coverage.py"
    output = python("-m", "pytest", "-q", "-k", "compiles", "-p", "no:cacheprovider", tests)
    assert re.search(r"^1 passed", output, re.MULTILINE)
