import torch

from tailrace.kernels.cuda.experts import GroupedExpertBank
from tailrace.kernels.cuda.linear import PackedLinear
from tailrace.kernels.interface.blocks import BLOCK_TYPES
from tailrace.kernels.interface.experts import ExpertShape
from tailrace.kernels.interface.packed import Packed
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, MANY, activations

# Each card meets a table or a second plane, and subscales.
LINEAR = {80: ("Q5_K", FEW), 90: ("Q6_K", MANY), 120: ("IQ4_XS", FEW)}
EXPERTS = {90: ("Q2_K", "IQ4_NL", "Q3_K")}


def launches(capability):
    half, (kind, tokens) = activations(capability), LINEAR[capability]
    linear = PackedLinear(Packed.empty(BLOCK_TYPES[kind].packing, 6144, 4096, CPU))
    found = [(lambda n: linear(half(n, 4096)), tokens)]
    if kinds := EXPERTS.get(capability):
        shape = ExpertShape(2048, 768, packing=tuple(BLOCK_TYPES[x].packing for x in kinds))
        bank = GroupedExpertBank(shape, 2, CPU, DTYPES[capability])
        found.append((lambda n: bank(half(n, 2048), torch.empty(n, 8, dtype=torch.int32)), FEW))
    return found
