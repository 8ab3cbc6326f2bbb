"""Builds the native CPU kernels. Everything else is in pyproject.toml."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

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
)


def find_compiler():
    """The one that Python was built with may not be the one that this machine has."""
    usual = [sysconfig.get_config_var("CXX"), "c++", "g++", "clang++"]
    commands = [os.environ["CXX"]] if os.environ.get("CXX") else filter(None, usual)
    return next((command for command in commands if shutil.which(shlex.split(command)[0])), None)


def failure(cause):
    """pip shows nothing of a build that succeeds, so a warning would not be seen."""
    return CompileError(
        f"The fast CPU kernels did not build: {cause}. "
        "To go without them, and run slower on a CPU, set CXX=none."
    )


class BuildInParallel(build_ext):
    """Setuptools compiles one file after another, and each instruction set's takes long."""

    def build_extensions(self):
        if not any(Path(folder, "Python.h").exists() for folder in self.include_dirs):
            package = f"python{sysconfig.get_python_version()}"
            raise failure(f"Python's headers are missing; install {package}-dev or {package}-devel")
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                built = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for paths in built for path in paths]

        self.compiler.compile = compile_at_once
        try:
            super().build_extensions()
        except CCompilerError as error:
            raise failure("see the compiler's errors above, or set CXX to another") from error


if compiler := find_compiler():  # Without one, the torch reference serves.
    os.environ["CXX"] = compiler

setup(
    ext_modules=[native] if compiler else [],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
