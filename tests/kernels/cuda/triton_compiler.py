"""Compiles every kernel for the cards named, at real models' sizes, and prints what each needs.

Compiling is slow. So each card takes other formats of weights, and only some of the tiles.
"""

import json
import sys
import types

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tailrace.kernels.cuda import elementwise, recurrent, sample
from tailrace.kernels.cuda.experts import GroupedExpertBank, mix, route
from tailrace.kernels.cuda.linear import PackedEmbedding, PackedLinear
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import (
    Clamped,
    Convolution,
    Decay,
    ExpertShape,
    Router,
    SequenceMetadata,
)
from tailrace.kernels.interface.packed import Packed, Packing
from tailrace.kernels.interface.sampling import Draw

CPU = torch.device("cpu")
FEW, MANY = 1, 200  # Tokens, for the smallest tiles and for the largest.
AWQ = Packing("int4", 128, torch.float16, has_zeros=True)
MXFP4 = Packing("fp4", 32, torch.float8_e8m0fnu)
NVFP4 = Packing("fp4", 16, torch.float8_e4m3fn, has_row_scales=True)
# The activations; 8-bit codes, which need the most shared memory; 4-bit codes; those of experts.
FORMATS = {
    80: (torch.bfloat16, Packing("fp8", 128, torch.float32), NVFP4, AWQ),
    90: (torch.float16, Packing("int8", 32, torch.bfloat16), AWQ, MXFP4),
    120: (torch.bfloat16, Packing("int8", 16, torch.float32, has_zeros=True), MXFP4, NVFP4),
}


def launches(capability):
    """Functions of a number of tokens, each with the number to compile it for."""
    dtype, wide_codes, narrow_codes, expert_codes = FORMATS[capability]

    def half(*size):
        return torch.empty(size, dtype=dtype)

    def others(n):
        wide = torch.empty
        slots = SlotTables(*upload(slot_columns([SequenceMetadata(0, n, [])]), CPU))
        places, axes = wide(n, 3, dtype=torch.int64), wide(32, dtype=torch.int64)
        elementwise.rms_norm(half(n, 2880), half(n, 2880), wide(2880), 1e-6, dtype)
        elementwise.rope(half(n, 2, 256), half(n, 2, 256), places, wide(8, 64), axes)
        elementwise.gate(half(n, 2048), half(n, 2048), "gelu")
        routing = route(half(n, 512), Router(512, 10, True, wide(512), range(256, 512)))
        mix(half(n, 10, 2048), routing)
        taps = Convolution(wide(2, 128, 1280), wide(1280), True)
        recurrent.convolve(half(n, 1280), taps, wide(1), slots)
        keys, values, rates = half(n, 16, 128), half(n, 32, 128), half(n, 32)
        decay = Decay(wide(32), wide(32))
        operands = keys, keys, values, rates, rates, decay, wide(1), slots
        recurrent.delta_rule(*operands, key_last=capability == 90)
        sample.sample(wide(n, 151936), [Draw(0)] * n)

    def experts(packing):
        bank = GroupedExpertBank(
            ExpertShape(2880, 2880, True, Clamped(7.0, 1.7), packing), 2, CPU, dtype
        )
        return lambda n: bank(half(n, 2880), torch.empty(n, 4, dtype=torch.int32))

    table = PackedEmbedding(Packed.empty(wide_codes, 151936, 2048, CPU), dtype)
    linear = PackedLinear(Packed.empty(narrow_codes, 5120, 2880, CPU), half(5120))
    return [
        (others, FEW),
        (experts(None), FEW if capability == 90 else MANY),
        (experts(expert_codes), FEW if capability == 120 else MANY),
        (lambda n: table.embed(torch.empty(n, dtype=torch.int64)), FEW),
        (lambda n: table.logits(half(n, 2048)), MANY),
        (lambda n: linear(half(n, 2880)), FEW),
    ]


def variants(launch, counts):
    """The name of each kernel that these numbers of tokens need, by its key. Compiles nothing."""
    found = {}

    def skip(*, key, fn, **_):
        found[fn.name, key] = fn.name
        return True

    knobs.runtime.jit_cache_hook = skip
    for tokens in counts:
        launch(tokens)
    knobs.runtime.jit_cache_hook = None
    return found


def report(capability):
    kernels, late = {}, []
    run = JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        if kernel := run(self, *args, warmup=True, **kwargs):
            assert kernel.asm["cubin"]
            kernels[kernel.hash] = {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "tensor_cores": "mma." in kernel.asm["ptx"],
                "flushes_subnormals": "fma.rn.ftz" in kernel.asm["ptx"],
            }

    card = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    JITFunction.run = only_compile
    for launch, tokens in launches(capability):
        first = variants(launch, [FEW])
        late += [name for key, name in variants(launch, [16, 37, MANY]).items() if key not in first]
        launch(tokens)
    JITFunction.run = run
    return {"kernels": list(kernels.values()), "late": late}


if __name__ == "__main__":
    print(json.dumps({card: report(int(card)) for card in sys.argv[1:]}))
