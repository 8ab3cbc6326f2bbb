"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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


class BuildInParallel(build_ext):
    """Setuptools compiles one file after another, and each instruction set's takes long."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                built = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for paths in built for path in paths]

        self.compiler.compile = compile_at_once
        super().build_extensions()


setup(
    ext_modules=[native],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
