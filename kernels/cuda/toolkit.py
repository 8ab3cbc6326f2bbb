"""Finds the CUDA toolkit with which FlashInfer compiles, and makes up for what it lacks.

FlashInfer expects the layout of NVIDIA's installer. A toolkit from pip has its libraries in another
folder and under versioned names only, and has no stub of the driver. A partial one lacks the
headers of cuBLAS and cuRAND, which torch's CUDA build brings along.
"""

import ctypes
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path


def configure() -> None:
    """Sets the variables that FlashInfer reads. A toolkit that the user has named stays."""
    # FlashInfer runs the ninja that pip put beside us, in an environment that need not be active.
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    wheels = [path for folder in sys.path for path in Path(folder).glob("nvidia/cu[0-9]*/")]
    if (home := _home(wheels)) is None:
        return
    os.environ["CUDA_HOME"] = str(home)
    for name in ("include/cublasLt.h", "include/curand_kernel.h"):
        if not (home / name).exists() and (header := _first(name, wheels)):
            _add_flag("FLASHINFER_EXTRA_CUDAFLAGS", f"-isystem={header.parent}")
    lacking = {
        name: library
        for name, library in [
            ("libcudart.so", _first("lib*/libcudart.so.*", [home, *wheels])),
            ("libcuda.so", _driver()),
        ]
        if library and not _first(name, [home / "lib64", home / "lib64/stubs"])
    }
    if lacking:
        _add_flag("FLASHINFER_EXTRA_LDFLAGS", f"-L{_linked(lacking)}")


def _home(wheels: list[Path]) -> Path | None:
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    # Those from pip come first, since they are of torch's version.
    homes = [*wheels]
    if nvcc := shutil.which("nvcc"):  # It may be a link, or a script, outside of its toolkit.
        homes.append(Path(nvcc).resolve().parent.parent)
    homes.append(Path("/usr/local/cuda"))
    whole = ("bin/nvcc", "include/cuda_runtime.h")
    return next((home for home in homes if all((home / part).exists() for part in whole)), None)


def _first(pattern: str, folders: list[Path]) -> Path | None:
    return next((path for folder in folders for path in sorted(folder.glob(pattern))), None)


def _driver() -> Path | None:
    """A container has it in a folder that the loader knows and the linker does not."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    found = re.search(r"/.*/libcuda\.so.*", Path("/proc/self/maps").read_text())
    return Path(found[0]) if found else None


def _linked(libraries: dict[str, Path]) -> Path:
    """A folder in which each has that name. Other workers may be filling it too."""
    base = os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home()
    folder = Path(base, ".cache/flashinfer/libraries")
    folder.mkdir(parents=True, exist_ok=True)
    for name, library in libraries.items():
        draft = folder / f"{name}.{os.urandom(8).hex()}"
        draft.symlink_to(library)
        draft.replace(folder / name)
    return folder


def _add_flag(variable: str, flag: str) -> None:
    """Only once, though each rank inherits it: a change of flags compiles everything anew."""
    if flag not in (flags := os.environ.get(variable, "")):
        os.environ[variable] = f"{flags} {flag}".strip()
