import os
import sys
from pathlib import Path

import pytest

from tailrace.kernels.cuda import toolkit

COMPILER = ["bin/nvcc", "include/cuda_runtime.h"]
HEADERS = ["include/cublasLt.h", "include/curand_kernel.h"]
INSTALLED = [*COMPILER, *HEADERS, "lib64/libcudart.so", "lib64/stubs/libcuda.so"]
FROM_TORCH = [*HEADERS, "lib/libcudart.so.13"]


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(0o755)
    return folder


@pytest.fixture
def env(tmp_path, monkeypatch):
    env = {"PATH": str(tmp_path / "bin"), "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolkit, "_driver", lambda: make(tmp_path, ["driver"]) / "driver")
    return env


def test_toolkit_from_pip_gets_the_names_that_the_linker_asks_for(env, tmp_path):
    home = make(tmp_path / "site/nvidia/cu13", COMPILER + FROM_TORCH)
    toolkit.configure()
    first = dict(env)
    toolkit.configure()
    assert env["CUDA_HOME"] == str(home)
    assert env["FLASHINFER_EXTRA_LDFLAGS"] == first["FLASHINFER_EXTRA_LDFLAGS"]
    links = Path(env["FLASHINFER_EXTRA_LDFLAGS"].removeprefix("-L")).iterdir()
    assert {link.name: link.resolve() for link in links} == {
        "libcudart.so": home / "lib/libcudart.so.13",
        "libcuda.so": tmp_path / "driver",
    }


def test_partial_toolkit_is_found_through_a_link_and_takes_torchs_headers(env, tmp_path):
    home = make(tmp_path / "cuda", set(INSTALLED) - set(HEADERS))
    wheels = make(tmp_path / "site/nvidia/cu13", FROM_TORCH)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").symlink_to(home / "bin/nvcc")
    env["FLASHINFER_EXTRA_CUDAFLAGS"] = "-lineinfo"
    toolkit.configure()
    assert env["CUDA_HOME"] == str(home)
    assert env["FLASHINFER_EXTRA_CUDAFLAGS"] == f"-lineinfo -isystem={wheels}/include"


def test_whole_toolkit_that_the_user_names_is_taken_as_it_is(env, tmp_path):
    make(tmp_path / "site/nvidia/cu13", COMPILER + FROM_TORCH)
    env["CUDA_HOME"] = named = str(make(tmp_path / "cuda", INSTALLED))
    toolkit.configure()
    assert env["CUDA_HOME"] == named
    assert not [name for name in env if "EXTRA" in name]
