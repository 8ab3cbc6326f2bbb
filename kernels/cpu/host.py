"""What the system lets this process have of the machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class ControlGroup(NamedTuple):
    """A Linux cgroup that may limit this process."""

    folder: Path  # In a container it may not exist.
    version: int


def control_groups(controller: str, root: Path) -> Iterator[ControlGroup]:
    """This process's own, and those above it, any of which may set a limit."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield ControlGroup(mount / level, version=2)
            elif controller in controllers.split(","):
                yield ControlGroup(mount / controller / level, version=1)


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may keep busy.

    Two threads of one core share its vector units, and a thread past a quota stalls the others.
    """
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, math.floor(min([len(cores), *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for folder, version in control_groups("cpu", root):
        if version == 2:
            limit = _read(folder / "cpu.max").split()
        else:
            limit = [_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if len(limit) == 2 and all(part.isdigit() for part in limit):
            yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
