import gc
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from tailrace.kernels.cpu import calls
from tailrace.kernels.cpu.backend import CpuBackend, instruction_sets
from tailrace.kernels.interface.sampling import Draw
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tests.kernels.native_backends import FLAGS, SOURCES, native, noise

MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts")


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def test_the_best_instruction_set_is_the_default_and_the_environment_picks_another(monkeypatch):
    monkeypatch.delenv("TAILRACE_CPU_ISA", raising=False)
    assert CpuBackend(torch.float32, 1).isa == instruction_sets()[0]
    monkeypatch.setenv("TAILRACE_CPU_ISA", "portable")
    assert CpuBackend(torch.float32, 1).isa == instruction_sets()[-1] == "portable"


@linux
def test_instruction_sets_follow_the_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512_bf16": {"avx512_bf16"}, "avx2": {"avx2", "fma", "f16c"}}
    needs |= {"neon": {"asimddp"}, "portable": set()}
    assert instruction_sets() == [name for name, needed in needs.items() if needed <= flags]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.float16, 1), "float32 or bfloat16, not torch.float16"),
        ((torch.float32, 0), "threads must be at least 1"),
        ((torch.float32, 1, "mmx"), "'mmx'; set TAILRACE_CPU_ISA to one of .*portable"),
    ],
)
def test_what_cannot_be_served_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.linear(noise(4, 0)), r"shape \[4, 0\]"),
        (lambda b: b.gated_linear(noise(4, 2), noise(5, 2)), r"\[4, 2\] and \[5, 2\]"),
        (lambda b: b.linear(noise(4, 2), noise(3)), r"bias must be .*\[4\]"),
        (lambda b: b.linear(noise(4, 2))(noise(1, 3)), r"x must be .*\[any, 2\]"),
        (lambda b: b.linear(noise(4, 2))(noise(1, 2).bfloat16()), "not torch.bfloat16"),
        (lambda b: b.linear(noise(4, 2))(noise(2, 3).T), "must be contiguous"),
        (lambda b: b.rms_norm(noise(2, 4), noise(3), 0.1), r"weight must be .*\[4\]"),
        (lambda b: b.add_rms_norm(noise(2, 4), noise(1, 4), noise(4), 0.1), "residual must be"),
        (lambda b: b.rope(*noise(2, 1, 1, 4), torch.tensor([0]), noise(1, 6)), "heads of 4"),
        (lambda b: b.allocate(PagedKV(3, 2, 8, 1.0), 1), "heads=3, kv_heads=2"),
        (lambda b: b.sample(noise(2, 4), [Draw(0)]), "logits must be"),
    ],
)
def test_a_wrong_shape_is_named_before_any_kernel_runs(call, message):
    with pytest.raises(ValueError, match=message):
        call(native("portable"))


def test_importing_without_the_extension_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "tailrace.kernels._native", None)
    for name in [name for name in sys.modules if name.startswith("tailrace.kernels.cpu.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match="_native"):
        __import__("tailrace.kernels.cpu.backend")


@linux
def test_a_page_takes_memory_only_once_written():
    backend, shape = native("portable"), PagedKV(heads=2, kv_heads=2, head_dim=64, scale=1.0)
    pages = 256 * MIB // backend.page_bytes(shape)
    before = resident()
    cache = backend.allocate(shape, pages)
    spans = [SequenceMetadata(0, 1, [page]) for page in range(0, pages, pages // 64)]
    backend.plan(spans, [cache]).attend(*noise(3, len(spans), 2, 64), cache)
    assert cache.data.nbytes == 256 * MIB
    assert resident() - before < 16 * MIB


@linux
def test_packed_weights_are_one_copy_and_are_given_back():
    backend, weight = CpuBackend(torch.bfloat16, 1), torch.ones(8192, 4096, dtype=torch.bfloat16)
    before = resident()
    vocabulary = backend.vocabulary(weight)
    assert vocabulary.logits(vocabulary.embed(torch.tensor([7]))).eq(4096).all()
    assert resident() - before < weight.nbytes + 16 * MIB
    del vocabulary
    assert resident() - before < 16 * MIB


@linux
def test_threads_end_with_their_back_end():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    backend = CpuBackend(torch.float32, 4)
    started = threads() - before
    assert len(started) == 3
    del backend
    assert any(not started & threads() for _ in range(1000))  # Linux lists one just after its join.


def test_more_threads_than_cores_and_several_callers_lose_no_piece():
    weight, inputs = noise(200, 24), noise(4, 150, 3, 24, seed=1)
    alone = CpuBackend(torch.float32, 1).linear(weight)
    crowded = CpuBackend(torch.float32, 9).linear(weight)
    with ThreadPoolExecutor(len(inputs)) as callers:
        results = list(callers.map(lambda batch: torch.cat([crowded(x) for x in batch]), inputs))
    assert torch.equal(torch.cat(results), alone(inputs.view(-1, 24)))


@linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_wide_instructions_stay_in_their_own_path():
    command = ["objdump", "-dC", "--no-show-raw-insn", calls.extension.__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = [text.partition("\n") for text in listing.split("\n\n")]
    avx = [name for name, _, code in functions if re.search(r":\tv[a-z]", code)]
    avx512 = [name for name, _, code in functions if re.search(r"%zmm|%k[0-7]", code)]
    assert "vdpbf16ps" in listing
    assert [name for name in avx if "tailrace::avx" not in name] == []
    assert [name for name in avx512 if "tailrace::avx512_bf16::" not in name] == []


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_clang_compiles_the_sources_without_openmp_or_warnings(tmp_path):
    # As far as LLVM's code, which checks each intrinsic against its target, as parsing does not.
    flags = ["-c", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-Wall", "-Wextra", "-Werror"]
    command = ["clang++", *FLAGS, *flags, *SOURCES.rglob("*.cpp")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
