"""Compile the modules of FlashInfer that Tailrace calls, on all cores. This needs no card."""

import argparse
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from tailrace.kernels.cuda import toolkit


class Attention(NamedTuple):
    """What FlashInfer compiles a module of attention for. Only Hopper has FA3."""

    kernels: str
    head_dim: int
    window: bool = False
    fp8_cache: bool = False
    dtype: torch.dtype = torch.bfloat16
    value_dim: int | None = None  # If it is not `head_dim`.


class Mla(NamedTuple):
    """The same, for attention over latent pages."""

    kernels: str
    latent: int = 512
    rope: int = 64
    dtype: torch.dtype = torch.bfloat16


def _each(*choices):
    return [Attention(*fields) for fields in itertools.product(*choices)]


_BOTH = ("fa3", "fa2")  # The first takes minutes, so it starts first.
_FP8 = _each(["fa2"], (128, 64), [False], [True])
_SERVED = [*_each(_BOTH, (128, 64)), _FP8[0]]
# With the attention to DeepSeek's expanded heads. GLM-4.7-Flash's are 256 wide.
_LATENT = [x for name in _BOTH for x in (Mla(name), Attention(name, 192, value_dim=128))]
_TESTED = _each(_BOTH, [64], (False, True), [False], [torch.float16])
_TESTED += [Attention("fa2", 64, fp8_cache=True, dtype=torch.float16)]
# Any other is compiled when it is first called.
MODULES = {
    "bench": _SERVED,
    "tune": _SERVED,
    "tests": _TESTED + _SERVED + _LATENT,
    "image": [*_each(_BOTH, (64, 128, 256), (False, True)), Attention("fa2", 512), *_FP8, *_LATENT],
}


def specs(modules, is_hopper):
    from flashinfer.jit.attention import modules as attention

    # FA2's wrappers load the variant for equal strides, which has no public name.
    generate = {
        "fa2": attention._gen_batch_prefill_primary_module,
        "fa3": attention.gen_batch_prefill_module,
    }

    def spec(module):
        if isinstance(module, Mla):
            kernels, latent, rope, dtype = module
            dtypes = dtype, dtype, dtype, torch.int32
            return attention.gen_batch_mla_module(kernels, *dtypes, latent, rope, False)
        kernels, head_dim, window, fp8_cache, dtype, value_dim = module
        dtypes = dtype, torch.float8_e4m3fn if fp8_cache else dtype, dtype, torch.int32
        options = 0, window, False, False, fp8_cache
        return generate[kernels](kernels, *dtypes, head_dim, value_dim or head_dim, *options)

    return [spec(module) for module in modules if module.kernels == "fa2" or is_hopper]


def find_headers(spec):
    """Runs the preprocessor alone, on all but the kernels that differ only by their mask."""
    for unit in spec.get_compile_commands():
        if "_ragged_" not in unit["file"] and not unit["file"].endswith(("0.cu", "2.cu", "3.cu")):
            command = shlex.split(unit["command"].partition(" -o ")[0].replace(" -c ", " -M "))
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr)


def keep(spec, folder):
    from flashinfer.compilation_context import CompilationContext

    ((major, minor),) = CompilationContext().TARGET_CUDA_ARCHS
    folder = folder / f"sm{major}{minor}" / spec.name
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(spec.jit_library_path, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--for", dest="purpose", choices=MODULES, required=True)
    add("--card", metavar="CAPABILITY", help="such as 9.0 (default: that of the card here)")
    add("--into", type=Path, metavar="FOLDER", help="copy each library to FOLDER/ARCH/NAME/")
    add("--sources-only", action="store_true", help="only see that every header is found")
    options = parser.parse_args()
    capability = options.card or "{}.{}".format(*torch.cuda.get_device_capability())
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = capability
    toolkit.configure()
    modules = MODULES[options.purpose]
    if options.sources_only:  # Modules of the same kernels have the same headers.
        modules = {(type(module), module.kernels): module for module in modules}.values()
    started = time.monotonic()

    def build(spec):
        if spec.is_aot and not options.into:  # It came compiled.
            return True
        try:
            find_headers(spec) if options.sources_only else spec.build(need_lock=True)
        except RuntimeError as error:
            print(f"FAILED: {spec.name}\n{str(error)[-3000:]}", flush=True)
            return False
        if options.into:
            keep(spec, options.into)
        print(f"{time.monotonic() - started:4.0f} s  {spec.name}", flush=True)
        return True

    # A module keeps two to four cores busy.
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as threads:
        return int(not all(list(threads.map(build, specs(modules, capability == "9.0")))))


if __name__ == "__main__":
    sys.exit(main())
