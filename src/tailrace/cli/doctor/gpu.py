"""The cards, and what their kernels are built with. A worker can do without any of them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from tailrace.cli.doctor.findings import Finding, Findings
from tailrace.cli.doctor.machine import worker_settings
from tailrace.cli.options import Values
from tailrace.worker.models.memory import gib


def uses_gpu(values: Values) -> bool:
    return _wants_gpu(values) and torch.cuda.is_available()


def cuda(values: Values) -> Findings:
    if not uses_gpu(values):
        if _wants_gpu(values) and shutil.which("nvidia-smi"):
            yield _unseen_card()
        else:
            yield Finding("skipped", "No GPU is in use, so neither are FlashInfer, nvcc and Triton")
        return
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        ability = f"compute capability {card.major}.{card.minor}"
        yield Finding("ok", f"cuda:{index} is {card.name}, {ability}, {gib(card.total_memory)}")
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


def _unseen_card() -> Finding:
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
