from dataclasses import replace

import torch

from tailrace.kernels.cuda.experts import FP8_PLAN, PLAN, GroupedExpertBank, mix, route
from tailrace.kernels.cuda.fp8 import Fp8Linear
from tailrace.kernels.cuda.linear import PackedEmbedding, PackedLinear
from tailrace.kernels.cuda.rounding import gate_and_round
from tailrace.kernels.interface.experts import Clamped, ExpertShape, Router
from tailrace.kernels.interface.packed import PACKINGS, Packed, Packing
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, MANY, activations

LONG = 600  # Tokens, for the tallest tile of experts.
AWQ = Packing("int4", 128, torch.float16, has_zeros=True)
MXFP4 = Packing("fp4", 32, torch.float8_e8m0fnu)
NVFP4 = Packing("fp4", 16, torch.float8_e4m3fn, has_row_scales=True)
# 8-bit codes, which need the most shared memory; 4-bit codes; those of experts.
FORMATS = {
    80: (Packing("fp8", 128, torch.float32), NVFP4, AWQ),
    90: (Packing("int8", 32, torch.bfloat16), AWQ, MXFP4),
    120: (Packing("int8", 16, torch.float32, has_zeros=True), MXFP4, NVFP4),
}
FP8_FORMATS = {90: PACKINGS["fp8"], 120: replace(PACKINGS["fp8"], uniform_rows=False)}


def launches(capability):
    wide_codes, narrow_codes, expert_codes = FORMATS[capability]
    dtype, half = DTYPES[capability], activations(capability)

    def routing(n):
        picks = route(half(n, 512), Router(512, 10, True, torch.empty(512), range(256, 512)))
        mix(half(n, 10, 2048), picks)
        grouped = Router(256, 8, True, torch.empty(256), scoring="sigmoid", groups=8, top_groups=4)
        route(torch.empty(n, 256), grouped)
        route(torch.empty(n, 384), Router(384, 6, True, scoring="sqrtsoftplus"))

    def experts(packing, plan=PLAN):
        shape = ExpertShape(2880, 2880, True, Clamped(7.0, 1.7), packing)
        bank = GroupedExpertBank(shape, 2, CPU, dtype, plan)
        return lambda n: bank(half(n, 2880), torch.empty(n, 4, dtype=torch.int32))

    table = PackedEmbedding(Packed.empty(wide_codes, 151936, 2048, CPU), dtype)
    linear = PackedLinear(Packed.empty(narrow_codes, 5120, 2880, CPU), half(5120))

    def gated(packing):
        product = Fp8Linear(Packed.empty(packing, 6144, 4096, CPU), gated=True, cublas_from=None)
        return lambda n: product(half(n, 4096))

    eight_bits = []
    if fp8_codes := FP8_FORMATS.get(capability):
        eight_bits = [
            (gated(fp8_codes), FEW),
            (gated(fp8_codes), MANY),
            (lambda n: gate_and_round(half(n, 28672)), FEW),
            (experts(fp8_codes, FP8_PLAN), FEW),
        ]
    return [
        *eight_bits,
        (routing, FEW),
        (experts(None), {80: LONG, 90: FEW, 120: MANY}[capability]),
        (experts(expert_codes), {80: MANY, 90: LONG, 120: FEW}[capability]),
        (lambda n: table.embed(torch.empty(n, dtype=torch.int64)), FEW),
        (lambda n: table.logits(half(n, 2048)), MANY),
        (lambda n: linear(half(n, 2880)), FEW),
    ]
