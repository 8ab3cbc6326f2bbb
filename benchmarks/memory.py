"""The memory of a process on Linux, in bytes."""

from __future__ import annotations

import re
from pathlib import Path

import psutil

MIB = 2**20


def own_memory(pid: int) -> int:
    """What no other process shares and the kernel cannot drop: its anonymous pages."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
