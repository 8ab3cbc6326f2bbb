"""How the GPU image's kernels are chosen, and found again. Compiling them all takes an hour."""

import shutil
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton is built for Linux only")

from triton import knobs

from scripts import compile_triton
from tests.deploy.environments import ROOT
from tests.support.card import shapes
from tests.support.processes import clean_env

FIND = """
from flashinfer.jit.env import get_aot_artifacts
from triton.runtime.cache import get_cache_manager

for name in ("norm", "rope"):
    print([found.path.parts[-3] for found in get_aot_artifacts(name)])
for key in ("00", "ff"):
    print(sorted(get_cache_manager(key).get_group("_gate.json") or []))
"""


def test_model_launches_its_kernels_with_no_card_and_none_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **_: True)  # Compiles nothing.
    monkeypatch.setattr(compile_triton, "TOKENS", [1, 64])
    monkeypatch.setattr("tailrace.kernels.cuda.backend.graph_sizes", lambda *_, **__: [])
    shapes.write(tmp_path, "Qwen3-8B", toy=True)
    with compile_triton.only_compiling((9, 0)) as launched:
        compile_triton.launch_kernels(tmp_path, *compile_triton.FORMATS[-1])
    assert {"_rope_and_append", "_fp8_product", "_race", "_stage"} <= launched


def test_libraries_take_what_was_compiled_for_their_card_alone(tmp_path):
    folder = shutil.copytree(ROOT / "deploy/kernels", tmp_path / "kernels")
    modules = ["sm80/norm/norm.so", "sm90a/norm/norm.so", "sm90a/rope/rope.so"]
    kernels = ["__grp___gate.json", "_gate.json", "_gate.cubin"]
    names = [f"flashinfer-modules/{name}" for name in modules]
    for name in names + [f"triton-kernels/AA/{name}" for name in kernels]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    env = clean_env(
        HOME=str(tmp_path),
        PYTHONPATH=str(folder),
        FLASHINFER_CUDA_ARCH_LIST="8.9",
        TRITON_CACHE_MANAGER="triton_cache:CompiledFirst",
    )
    found = subprocess.check_output([sys.executable, "-c", FIND], env=env, text=True)
    assert found.splitlines() == ["['sm80']", "[]", "['_gate.cubin', '_gate.json']", "[]"]
