"""How much memory a device has free for this process."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from tailrace.kernels.cpu.host import control_groups
from tailrace.protocol.errors import SetupError

SMALLER_MODEL = "free some, or use a smaller model"

# torch's CPU allocator, mmap, cuBLAS and the CUDA driver have no type of their own for it.
_NO_MEMORY = ("allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "out of memory")
# For each version of control groups, the names of the limit, the usage and the reclaimable part.
_CGROUP_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}
# What a CUDA context, its libraries and its graphs take outside torch's allocator.
CUDA_OVERHEAD = 768 * 2**20

_ceilings: dict[str, int] = {}  # By type of device, the most that `_held` may reach.


def limit_memory(device: torch.device, limit: int | float | None) -> None:
    """From now on, what this process would take beyond `limit` does not count as free.

    So its cache has the same size whether its neighbours start before it or after.
    """
    if limit is None:
        return
    size = bytes_of(limit, device)
    if device.type == "cuda":
        _ceilings["cuda"] = ceiling = max(0, size - CUDA_OVERHEAD)
        # A step that is too large then fails here, and not in a neighbour.
        torch.cuda.set_per_process_memory_fraction(min(1.0, ceiling / total_memory(device)), device)
    else:
        _ceilings["cpu"] = _held(device) + size


def bytes_of(limit: int | float, device: torch.device) -> int:
    """A float is a share of all the device's memory."""
    return limit if isinstance(limit, int) else int(limit * total_memory(device))


def has_own_memory(device: torch.device) -> bool:
    """An integrated GPU's is the host's, as a CPU's is."""
    return device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated


def total_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _control_groups(root))])


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        bounds = [torch.cuda.mem_get_info(device)[0]]
    else:
        bounds = [psutil.virtual_memory().available, *(free for _, free in _control_groups(root))]
    if device.type in _ceilings:
        bounds.append(_ceilings[device.type] - _held(device))
    return max(0, min(bounds))


def _held(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    own, held = psutil.Process(), 0
    for process in (own, *own.children()):  # The other ranks are children.
        with contextlib.suppress(psutil.NoSuchProcess):
            held += process.memory_info().rss
    return held


def least_free_memory(device: torch.device) -> int:
    """`LanguageModel.spare_memory`, for one device."""
    if device.type != "cuda":
        return free_memory(device)
    # What libraries and graphs take outside torch's allocator, they keep.
    returned = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    least = max(0, free_memory(device) - returned)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    return least


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    text = str(error)
    return isinstance(error, RuntimeError | OSError) and any(sign in text for sign in _NO_MEMORY)


def require_memory(
    weights: int, device: torch.device, remedy: str = SMALLER_MODEL, free: int | None = None
) -> None:
    if weights > (free := free_memory(device) if free is None else free):
        if device.type in _ceilings:
            remedy = f"raise --device-memory, or {remedy}"
        raise SetupError(
            f"The weights need {gib(weights)}, but {device} has only {gib(free)} free; {remedy}"
        )


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _control_groups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each, and how much of it is free."""
    for folder, version in control_groups("memory", root):
        limit, usage, reclaimable = _CGROUP_NAMES[version]
        try:
            most, used = int((folder / limit).read_text()), int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # No such level in a container, or its limit is "max".
            continue
        yield most, most - used + int(stats.get(reclaimable, 0))
