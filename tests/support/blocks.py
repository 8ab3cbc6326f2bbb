"""Random matrices in GGUF's block types, and what the `gguf` package makes of them."""

import pytest
import torch

from tailrace.kernels.interface.blocks import BLOCK_TYPES, from_blocks
from tailrace.kernels.interface.experts import Expert, ExpertShape
from tailrace.kernels.interface.packed import packing_of

every_block_type = pytest.mark.parametrize("kind", BLOCK_TYPES)

# Where a block has its float16 scale and minimum, and the size that keeps weights below about 1.
_HALVES = {
    "Q4_0": ([0], 2**-4),
    "Q4_1": ([0, 2], 2**-4),
    "Q5_0": ([0], 2**-5),
    "Q5_1": ([0, 2], 2**-5),
    "Q8_0": ([0], 2**-8),
    "Q2_K": ([80, 82], 2**-6),
    "Q3_K": ([108], 2**-7),
    "Q4_K": ([0, 2], 2**-10),
    "Q5_K": ([0, 2], 2**-11),
    "Q6_K": ([208], 2**-12),
    "IQ4_NL": ([0], 2**-8),
    "IQ4_XS": ([0], 2**-12),
    "MXFP4": ([], 0),
}


def random_blocks(kind, outputs, inputs, seed=0):
    """`[outputs, bytes]`, as in a file. Every bit is random, but for the size of the scales."""
    generator, (packing, fields, _) = torch.Generator().manual_seed(seed), BLOCK_TYPES[kind]
    shape = outputs, inputs // packing.group
    blocks = torch.randint(256, (*shape, sum(fields)), generator=generator, dtype=torch.uint8)
    places, size = _HALVES[kind]
    for place in places:
        halves = (torch.randn(*shape, 1, generator=generator) * size).half()
        blocks[..., place : place + 2] = halves.view(torch.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 4 + 121
    return blocks.flatten(1)


def block_matrix(kind, outputs, inputs, seed=0):
    return from_blocks(kind, random_blocks(kind, outputs, inputs, seed))


def with_values(kind, outputs, inputs, seed=0):
    """A packed matrix, and its float32 values according to `gguf`."""
    gguf = pytest.importorskip("gguf")
    blocks = random_blocks(kind, outputs, inputs, seed)
    values = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind])
    return from_blocks(kind, blocks), torch.from_numpy(values)


def block_experts(kinds, hidden, inner, count, **options):
    """A shape, and experts whose gate, up and down matrices have these types. `None` is plain."""
    sizes, experts = [(inner, hidden), (inner, hidden), (hidden, inner)], []
    for first in range(0, 3 * count, 3):
        matrices, biases = [], []
        for seed, (kind, (outputs, inputs)) in enumerate(zip(kinds, sizes, strict=True), first):
            whole = block_matrix(kind or "Q4_0", outputs, inputs + -inputs % 256, seed)
            matrix = whole.columns(0, inputs)
            matrices.append(matrix if kind else matrix.unpack().bfloat16().float())
            biases.append(torch.linspace(-1, seed, outputs).bfloat16().float() / 8)
        experts.append(Expert(*matrices, tuple(biases) if options.get("bias") else None))
    packings = tuple(map(packing_of, experts[0][:3]))
    return ExpertShape(hidden, inner, packing=packings, **options), experts
