"""The NEON path's build, under qemu-user. Each operation's own test file has its cases."""

import re
import shutil
import subprocess

import pytest

from tests.kernels.arm_machine import panel_widths
from tests.kernels.native_backends import arm_runner

OBJDUMP = "aarch64-linux-gnu-objdump"


@pytest.mark.parametrize(
    ("processor", "expected"), [("cortex-a72", ["portable"]), ("cortex-a76", ["neon", "portable"])]
)
def test_neon_is_chosen_only_on_a_processor_with_dot_products(processor, expected):
    assert list(panel_widths(arm_runner(), processor)) == expected


@pytest.mark.skipif(not shutil.which(OBJDUMP), reason=f"needs {OBJDUMP}")
def test_dot_products_stay_in_their_own_path():
    command = [OBJDUMP, "-dC", "--no-show-raw-insn", arm_runner()]
    functions = [
        text.partition("\n") for text in subprocess.check_output(command, text=True).split("\n\n")
    ]
    users = [name for name, _, code in functions if re.search(r":\t[su]dot", code)]
    assert users
    assert [name for name in users if "tailrace::neon::" not in name] == []
