"""How much memory a device has free."""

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


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return max(0, min([psutil.virtual_memory().available, *_free_in_control_groups(root)]))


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


def require_memory(weights: int, device: torch.device, remedy: str = SMALLER_MODEL) -> None:
    if weights > (free := free_memory(device)):
        raise SetupError(
            f"The weights need {gib(weights)}, but {device} has only {gib(free)} free; {remedy}"
        )


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _free_in_control_groups(root: Path) -> Iterator[int]:
    for folder, version in control_groups("memory", root):
        limit, usage, reclaimable = _CGROUP_NAMES[version]
        try:
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # No such level in a container, or its limit is "max".
            continue
        yield room + int(stats.get(reclaimable, 0))
