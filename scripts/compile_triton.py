"""Fill Triton's cache with the kernels that some common shapes of model launch. This needs no card.

A kernel is compiled for a layer's sizes, dtypes and alignments. So one layer of each model runs on
the CPU through the CUDA back end, with every launch replaced by its compilation and every other
call to the card left out. No result means anything.
"""

import argparse
import contextlib
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
from structlog.testing import capture_logs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.worker.engine.build import step_budget
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tests.support.card import shapes

# `--quantize`, and the dtype of the KV cache's pages if it is not the model's.
FORMATS = [(None, None), ("fp8", None), ("fp8", torch.float8_e4m3fn)]
TOKENS = [2**power for power in range(11)]  # Tiles change at powers of two, up to the last.


@contextlib.contextmanager
def only_compiling(capability):
    """Yields a set, which gains the name of each kernel that is launched."""
    compiled, run = set(), JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        run(self, *args, warmup=True, **kwargs)
        compiled.add(self.fn.__name__)

    def product(x, weight, *args, out_dtype=None, **options):
        return x.new_zeros(*x.shape[:-1], len(weight), dtype=out_dtype)

    cuda = mock.MagicMock()
    cuda.get_device_capability.return_value = capability
    sizes = cuda.get_device_properties.return_value
    sizes.multi_processor_count = 132
    sizes.shared_memory_per_multiprocessor = (228 if capability[0] in (9, 10) else 100) * 2**10
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    card = types.SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    replacements = {
        "triton.runtime.jit.JITFunction.run": compile_only,
        "tailrace.kernels.cuda.backend.import_flashinfer": mock.MagicMock,
        "tailrace.kernels.cuda.backend.differs": lambda *results: False,
        "tailrace.kernels.cuda.probing.differs": lambda *results: False,
        "torch.cuda": cuda,
        # What a kernel would have written may be used as an index.
        "torch.empty": torch.zeros,
        "torch.Tensor.new_empty": torch.Tensor.new_zeros,
        "torch.nn.functional.linear": product,
        "torch._scaled_mm": lambda x, weight, *args, **options: product(x, weight.T, **options),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "_active", card))
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        with capture_logs() as logs:
            yield compiled
    if reasons := [entry for entry in logs if "reason" in entry]:
        raise RuntimeError(
            f"The back end took a slower path, whose kernels no card needs: {reasons}"
        )


@torch.inference_mode()
def launch_kernels(folder, quantize, page_dtype):
    checkpoint = Checkpoint.open(str(folder))
    backend = FusedBackend(torch.device("cpu"), torch.bfloat16, checkpoint.shapes, page_dtype)
    model = load_model(checkpoint, backend, checkpoint.max_positions, quantize=quantize)
    budget = step_budget(types.SimpleNamespace(device=torch.device("cuda")), None, None)
    backend.sampler(budget.sampler_limits(checkpoint.vocab_size))
    pages = list(range(max(TOKENS) // backend.page_size))
    execute = model.executor(Capacity(len(pages), 0, 0), budget.sequences)
    for tokens in TOKENS:
        rows = list(range(min(tokens, budget.sequences)))
        execute(ForwardBatch([0] * tokens, [SequenceMetadata(0, tokens, pages, pages)], rows))
    model.transfers(execute, Capacity(1), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", required=True, metavar="CAPABILITY", help="such as 9.0")
    parser.add_argument("--shapes", nargs="+", choices=shapes.CONFIGS, default=shapes.CONFIGS)
    options = parser.parse_args()
    with only_compiling(tuple(map(int, options.card.split(".")))) as compiled:
        for shape in options.shapes:
            with tempfile.TemporaryDirectory() as folder:
                shapes.write(Path(folder), shape, layers=1)
                for formats in FORMATS:
                    launch_kernels(folder, *formats)
    print(f"Compiled for {options.card}:", *sorted(compiled))


if __name__ == "__main__":
    main()
