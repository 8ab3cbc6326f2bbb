"""Passes the native back end's calls to emulated/neon_runner.cpp, under qemu-user."""

import ctypes
import struct
import subprocess
import weakref

import torch

from tailrace.kernels.cpu.calls import KernelCall, KernelRunner

QEMU = "qemu-aarch64"
PROCESSOR = "cortex-a76"  # Among the first with dot products, so a later instruction would trap.
CACHE_LINE = 64


def panel_widths(runner, processor=PROCESSOR):
    listing = subprocess.check_output([QEMU, "-cpu", processor, runner], text=True, timeout=60)
    return {name: int(width) for name, width in map(str.split, listing.splitlines())}


class ArmMachine(KernelRunner):
    """Copies a call's operands there and back. It cannot replay a recording."""

    def __init__(self, runner, threads, dtype):
        self.panel_width = panel_widths(runner)["neon"]
        self.dtype = dtype
        self.recording = None
        command = [QEMU, "-cpu", PROCESSOR, runner, str(threads), str(int(dtype == torch.bfloat16))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.communicate)

    def run_now(self, call):
        operands = [*call.varying, *call.fixed]
        memory, places = bytearray(), {}
        for start, end in _merged(_extent(x) for x in operands if x is not None):
            memory += bytes((start - len(memory)) % CACHE_LINE)
            places[start, end] = len(memory)
            memory += ctypes.string_at(start, end - start)

        def locate(x):
            address = x.data_ptr()
            return next((0, at + address - a) for (a, b), at in places.items() if a <= address <= b)

        encoded = KernelCall(call.op, operands, (), call.parameters).encode(locate)
        self._process.stdin.write(struct.pack("q", len(memory)) + encoded + memory)
        self._process.stdin.flush()
        result, error = self._process.stdout.read(len(memory)), self._process.stdout.readline()
        if not error:
            raise RuntimeError(f"the Arm runner ended with status {self._process.wait()}")
        for (start, end), at in places.items():
            ctypes.memmove(start, result[at : at + end - start], end - start)
        if error.strip():
            raise ValueError(error.decode().strip())


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + ((last + 1) * x.itemsize if x.numel() else 0)


def _merged(extents):
    """Views that interleave must stay in one piece, or one's copy would undo the other's writes."""
    merged = []
    for start, end in sorted(extents):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
