"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("kernels/csrc")

native = Extension(
    "tailrace.kernels._native",
    sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=[
        "-std=c++17",
        "-O2",
        "-g0",
        "-pthread",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        # Python's own flags make signed overflow wrap, which slows the address arithmetic.
        "-fno-wrapv",
        # The kernels fuse where they say so; otherwise a row's rounding could vary with its tile.
        "-ffp-contract=off",
        # Python may have been built for a macOS so old that clang would refuse aligned `new`.
        *(["-faligned-allocation"] if sys.platform == "darwin" else []),
        # On Arm, g++ moves loads ahead before it assigns registers, and then spills a tile's sums.
        *(["-fno-schedule-insns"] if platform.machine() == "aarch64" else []),
    ],
    extra_link_args=["-pthread"],
    optional=True,  # Without a compiler, the torch reference serves.
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
