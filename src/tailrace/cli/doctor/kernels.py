"""The checks of the GPUs and their compilers, and of the back end that a worker would choose."""

from __future__ import annotations

import functools
import math
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from tailrace.cli.common.options import Values
from tailrace.cli.doctor.host import worker_settings
from tailrace.cli.doctor.runner import Finding, Findings, MoreTime
from tailrace.kernels.compare import CASES, TOLERANCE, difference
from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.state import PagedKV, State
from tailrace.kernels.select import BackendError, select_backend
from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed.placement import rank_devices, rank_threads
from tailrace.worker.utils.devices import gib

_COMPILE_TIME = 1800.0  # Seconds.
# With a shape to try, a GPU's back end finds a missing compiler, as it does for any model.
_USUAL = (PagedKV(heads=4, kv_heads=2, head_dim=64, scale=0.125),)

_select = functools.cache(select_backend)


def uses_gpu(values: Values) -> bool:
    return _wants_gpu(values) and torch.cuda.is_available()


def cuda(values: Values) -> Findings:
    if not uses_gpu(values):
        if _wants_gpu(values) and shutil.which("nvidia-smi"):
            yield _unusable_gpu()
        else:
            yield Finding("skipped", "No GPU is in use, so neither are FlashInfer, nvcc and Triton")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        ability = f"compute capability {gpu.major}.{gpu.minor}"
        yield Finding("ok", f"cuda:{index} is {gpu.name}, {ability}, {gib(gpu.total_memory)}")
    if worker_settings(values).kernels != "reference":
        yield from (_flashinfer(), nvcc(torch.version.cuda or ""), _triton())


def nvcc(wanted: str) -> Finding:
    """The one that FlashInfer would run. `wanted` is the CUDA version of torch."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = None if home else shutil.which("nvcc")
    program = found or str(Path(home or "/usr/local/cuda", "bin/nvcc"))
    remedy = f"install the CUDA toolkit {wanted}, and set CUDA_HOME to its folder"
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    except OSError:
        banner = ""
    if not (release := re.search(r"release ((\d+)\.\d+)", banner)):
        return Finding("warning", f"FlashInfer compiles with {program}, which does not run", remedy)
    if release[2] != wanted.partition(".")[0]:
        return Finding("warning", f"{program} is of CUDA {release[1]}, unlike PyTorch", remedy)
    return Finding("ok", f"{program} {release[1]}")


def _wants_gpu(values: Values) -> bool:
    settings = worker_settings(values)
    return settings.device != "cpu" and settings.kernels != "native"


def _unusable_gpu() -> Finding:
    if torch.version.cuda:
        cause = "PyTorch finds no GPU"
        remedy = f"check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda}+"
    else:
        cause, remedy = "this PyTorch has no CUDA", "install a CUDA build of torch"
    return Finding("warning", f"NVIDIA's driver is installed, but {cause}", remedy)


def _flashinfer() -> Finding:
    try:
        from tailrace.kernels.cuda.backend import FlashInferUnavailable, import_flashinfer
    except ImportError:
        return Finding("skipped", "FlashInfer is not used without Triton")
    try:
        return Finding("ok", f"FlashInfer {import_flashinfer().__version__}")
    except FlashInferUnavailable as error:
        return Finding.of("warning", error)


def _triton() -> Finding:
    try:
        import triton
    except ImportError as error:
        remedy = "install the version that torch's CUDA build requires"
        return Finding("warning", f"Triton does not load ({error})", remedy)
    return Finding("ok", f"Triton {triton.__version__}")


def backend_for(
    values: Values,
    stored: torch.dtype = torch.bfloat16,
    shapes: Sequence[State] = _USUAL,
    overflows_float16: bool = False,
    prefers_float16: bool = False,
) -> Backend:
    settings = worker_settings(values)
    try:
        return _select(
            device=rank_devices(settings)[0],
            dtype=settings.dtype,
            kernels=settings.kernels,
            threads=rank_threads(settings),
            stored_dtype=stored,
            shapes=tuple(shapes),
            kv_cache_dtype=settings.kv_cache_dtype,
            overflows_float16=overflows_float16,
            prefers_float16=prefers_float16,
        )
    except BackendError as error:
        raise SetupError(str(error)) from error


def time_to_compile(values: Values) -> MoreTime:
    return MoreTime(_COMPILE_TIME if uses_gpu(values) else 0)


def load(values: Values) -> Findings:
    yield time_to_compile(values)
    backend = backend_for(values)
    chosen = f"{backend.name} on {backend.device}, in {str(backend.dtype).removeprefix('torch.')}"
    if backend.page_dtype != backend.dtype:
        chosen += f", with an {worker_settings(values).kv_cache_dtype} KV cache"
    if backend.name == "native":
        import tailrace.kernels._native as extension
        from tailrace.kernels.cpu.backend import CpuBackend, instruction_sets

        assert isinstance(backend, CpuBackend)
        yield from staleness(Path(str(extension.__file__)).resolve())
        offered = instruction_sets()
        chosen += f", with the instruction set {backend.isa} (of {', '.join(offered)})"
        if backend.isa != offered[0]:
            slower = f"TAILRACE_CPU_ISA picks {backend.isa}, but this machine runs {offered[0]}"
            yield Finding("warning", slower, "unset it")
        elif backend.isa == "portable":
            slower = "This CPU shows neither AVX2 nor NEON, so the kernels are slow"
            yield Finding("warning", slower, "in a virtual machine, pass the host's CPU through")
    difference(backend, "replay")  # What cannot run one step cannot warm a worker up.
    yield Finding("ok", f"The back end is {chosen}")


def staleness(extension: Path) -> Findings:
    """Only in a clone: the times of a wheel's files tell the order in which they were unpacked."""
    if not (extension.parents[1] / "setup.py").exists():
        return
    built, sources = extension.stat().st_mtime, extension.with_name("csrc").rglob("*.*")
    if newer := sorted(path.name for path in sources if path.stat().st_mtime > built):
        yield Finding(
            "warning",
            f"The native kernels were built before {newer[0]} last changed",
            f"run `pip install -e .` in {extension.parents[1]}",
        )


def parity(values: Values) -> Findings:
    yield time_to_compile(values)
    if (backend := backend_for(values)).name == "reference":
        yield Finding("skipped", "The reference has nothing to be compared with")
    else:
        yield from compare(backend)


def compare(backend: Backend) -> Findings:
    """A worker would start with a wrong kernel, so that is no failure, however grave."""
    remedy = "use --kernels reference, and send us the output of `tailrace doctor --json`"
    # The reference's cache is exact, and FP8 alone may move a value by 3.6% of the largest.
    tolerance = 2 * TOLERANCE if backend.page_dtype == torch.float8_e4m3fn else TOLERANCE
    agreed = {}
    for case in CASES:
        try:
            error = difference(backend, case)
        except Exception as failure:  # Compilers, drivers and libraries each have their own types.
            cause = f"{type(failure).__name__}: {failure}".strip().partition("\n")[0]
            yield Finding("warning", f"Cannot run {case} ({cause})", remedy)
            continue
        if error <= tolerance:
            agreed[case] = error
        else:
            how = f"off by {error:.0%}" if math.isfinite(error) else "not finite"
            yield Finding("warning", f"Wrong results from {case}: {how}", remedy)
    if agreed:
        worst = max(agreed.values())
        yield Finding("ok", f"Within {worst:.2%} of the reference: {', '.join(agreed)}")
