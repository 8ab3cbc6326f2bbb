"""What the bundle carries. `test_card.py` has the commands that it runs."""

import platform
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.gpu_bundle import __main__ as bundle
from tests.deploy.environments import ROOT, declared


def test_every_dependency_is_carried_or_expected_of_the_machine():
    carried = {canonicalize_name(Requirement(line).name) for line in bundle.carried()}
    needed = {canonicalize_name(Requirement(line).name) for line in declared("base")}
    assert needed - carried - bundle.EXPECTED <= {"torch", "jinja2", "backports-zstd"}
    assert {"aiohttp", "transformers", "hiredis", "pytest"} <= carried
    assert not [name for name in carried if name.startswith(("torch", "triton", "nvidia"))]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_unpacked_project_runs_its_own_code_and_its_own_redis(tmp_path):
    bundle.add_project(tmp_path)
    bundle.add_redis(tmp_path)
    env = {"PYTHON": sys.executable, "PATH": "/usr/bin:/bin"}
    (tmp_path / "tests/support/card/tuning/unpacked.py").touch()
    done = subprocess.run(
        [tmp_path / "run.sh", "tune", "--only=typo"], env=env, cwd="/", capture_output=True
    )
    assert re.search(rb"--only takes .*unpacked.* not typo", done.stderr)
    assert (tmp_path / "src/tailrace/kernels").resolve() == tmp_path / "kernels"
    assert b" v=" in subprocess.check_output([tmp_path / "bin/redis-server", "--version"], env={})


def test_lean_compiler_leaves_out_only_the_kernels_that_are_never_called():
    def compiled(name):
        command = ["sh", ROOT / "scripts/lean-nvcc.sh", "echo", "-c", name, "-o", f"{name}da.o"]
        return subprocess.check_output(command, text=True).split()

    for name in ["a_paged_kernel_mask_0.cu", "a_paged_sm90_kernel_mask_1.cu", "batch_prefill.cu"]:
        assert compiled(name) == ["-c", name, "-o", f"{name}da.o"]
    for name in ["a_paged_kernel_mask_2.cu", "a_ragged_sm90_kernel_mask_1.cu"]:
        assert compiled(name) == ["-c", "-x", "cu", "/dev/null", "-o", f"{name}da.o"]
