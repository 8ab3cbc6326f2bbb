"""What holds for every Triton kernel, so that a new one fails here until it is tested."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is built for Linux only")

from triton.runtime.jit import JITFunction

from tailrace.kernels import cuda

# SM80 has more, but SM86 and SM89 take the same tiles and instructions, and have only this.
SHARED_KIB = {80: 99, 90: 227, 120: 99}
FP8_KERNELS = {"_round_rows", "_fp8_product"}  # SM80 has no 8-bit floats.


def kernels():
    """Those that are launched, as `name[grid]`. The other Triton functions are parts of them."""
    found = []
    for path in Path(cuda.__file__).parent.glob("[!_]*.py"):
        module = importlib.import_module(f"{cuda.__name__}.{path.stem}")
        indexed = set(re.findall(r"(\w+)\[", path.read_text()))
        found += [name for name in indexed if isinstance(vars(module).get(name), JITFunction)]
    assert len(found) == len(set(found)), "kernels are told apart by name"
    return set(found)


def test_every_kernel_is_held_to_the_reference():
    checked = set()
    for path in Path(__file__).parent.glob("test_triton*.py"):
        module = importlib.import_module(f"tests.kernels.cuda.{path.stem}")
        for name, test in vars(module).items():
            if name.startswith("test_"):
                checked |= getattr(test, "kernels", set())
    assert checked == kernels()


@pytest.mark.timeout(600)
def test_every_kernel_compiles_at_first_use_and_fits_each_card():
    command = [sys.executable, "-m", "tests.kernels.cuda.triton_compiler", *map(str, SHARED_KIB)]
    reports = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    for capability, limit in SHARED_KIB.items():
        report = reports[str(capability)]
        expected = kernels() - (FP8_KERNELS if capability == 80 else set())
        assert {kernel["name"] for kernel in report["kernels"]} == expected
        assert not report["late"], "a step of another size would wait for the compiler"
        for kernel in report["kernels"]:
            assert kernel["shared"] <= limit * 1024, kernel
            if kernel["name"].endswith("_product"):
                assert kernel["tensor_cores"], kernel
                assert not kernel["flushes_subnormals"], "integer codes are read as subnormals"
