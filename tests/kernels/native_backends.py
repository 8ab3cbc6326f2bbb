"""The native back end on each instruction set here, and on emulations of AVX-512 and of Arm."""

import fcntl
import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch

from tailrace.kernels.cpu import calls
from tailrace.kernels.cpu.backend import CpuBackend, instruction_sets
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.arm_machine import QEMU, ArmMachine

SOURCES = Path(__file__).parents[2] / "kernels/csrc"
BUILDS = Path(__file__).parents[2] / "build/emulated"
FLAGS = ["-std=c++17", f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030B0000"]
EMULATED = "avx512_emulated"
ARM = "neon_emulated"  # Too slow for every test: `arm_cases` pick some.
CROSS_COMPILER = "aarch64-linux-gnu-g++"
REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)

every_isa = pytest.mark.parametrize("isa", [*instruction_sets(), EMULATED])
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


@functools.cache
def native(isa, dtype=torch.float32, threads=3, int8_cache=False):
    if isa == ARM:
        machine = ArmMachine(arm_runner(), threads, dtype)
        with mock.patch("tailrace.kernels.cpu.backend.KernelRunner", return_value=machine):
            return CpuBackend(dtype, threads, "portable", int8_cache=int8_cache)
    if isa != EMULATED:
        return CpuBackend(dtype, threads, isa, int8_cache=int8_cache)
    with mock.patch.object(calls, "extension", _emulation()):
        return CpuBackend(dtype, threads, isa, int8_cache=int8_cache)


def rounds_activations(backend):
    """AVX-512 multiplies bfloat16 by bfloat16; the others widen the weights instead."""
    return backend.isa.startswith("avx512") and backend.dtype == torch.bfloat16


def noise(*shape, seed=0, dtype=torch.float32):
    """Float32 values that `dtype` holds exactly."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).float()


@functools.cache
def _emulation():
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    flags = ["-O1", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wno-psabi"]
    flags += ["-fno-strict-aliasing", "-ffp-contract=off", f"-I{SOURCES}"]
    if "avx2" in instruction_sets():
        flags += ["-mavx2", "-mfma"]  # Or each emulated product is a call into the C library.
    if sys.platform == "darwin":
        flags += ["-undefined", "dynamic_lookup"]
    layer = Path(__file__).parent / "emulated/avx512_bf16.cpp"
    sources = [SOURCES / "module.cpp", SOURCES / "pool.cpp", layer]
    library = _built(["c++", *FLAGS, *flags, *map(str, sources)], [SOURCES, layer.parent])
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("emulated._native", library)
    )


@functools.cache
def arm_runner():
    if not (shutil.which(CROSS_COMPILER) and shutil.which(QEMU)):
        pytest.skip(f"needs {CROSS_COMPILER} and {QEMU}, from g++-aarch64-linux-gnu and qemu-user")
    flags = ["-std=c++17", "-Og", "-static", "-pthread"]
    flags += ["-fno-strict-aliasing", "-ffp-contract=off", f"-I{SOURCES}"]
    source = Path(__file__).parent / "emulated/neon_runner.cpp"
    return _built([CROSS_COMPILER, *flags, str(source)], [SOURCES, source.parent])


def _built(command, folders):
    """The library that `command` makes of the files in `folders`, built once for all processes."""
    digest = hashlib.sha256(repr(command).encode())
    for file in sorted(file for folder in folders for file in folder.rglob("*") if file.is_file()):
        digest.update(file.read_bytes())
    BUILDS.mkdir(parents=True, exist_ok=True)
    library, unfinished = BUILDS / f"{digest.hexdigest()[:16]}.so", BUILDS / "unfinished.so"
    with (BUILDS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library


def arm_cases(*rows):
    """Smaller cases for the NEON path, under qemu-user. Each is a test and its last arguments."""
    named = [pytest.param(test, rest, id=test.__name__[len("test_") :]) for test, *rest in rows]
    return pytest.mark.parametrize(("check", "arguments"), named)
