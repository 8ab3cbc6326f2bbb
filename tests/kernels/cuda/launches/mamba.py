import torch

from tailrace.kernels.cuda import elementwise, heads, mamba
from tailrace.kernels.cuda.delta_chunks import Prompts
from tailrace.kernels.cuda.experts import ExpertPlan, GroupedExpertBank
from tailrace.kernels.cuda.product import SMALL
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import AttentionWeights, Decay
from tailrace.kernels.interface.experts import ExpertShape
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tailrace.kernels.reference.attention import allocate_pages
from tests.kernels.cuda.launches import CPU, DTYPES, FEW, activations
from tests.kernels.cuda.launches.products import NVFP4


def launches(capability):
    half, wide, dtype = activations(capability), torch.empty, DTYPES[capability]

    def launch(n):
        slots = SlotTables(*upload(slot_columns([SequenceMetadata(0, n, [])]), CPU))
        x, shared = half(n, 64, 64), half(n, 8, 128)
        decay = Decay(wide(64), wide(64))
        operands = mamba.ScanOperands(x, shared, shared, half(n, 64), decay, wide(64))
        mamba.scan_tokens(operands, wide(1), slots, x)
        mamba.scan_chunks(operands, wide(1), slots, Prompts(n, n, [n]), x)
        elementwise.rms_norm(half(n, 8, 512), None, wide(8, 512), 1e-5, dtype)
        cache = allocate_pages(PagedKV(32, 2, 128, 1.0), 1, 16, dtype, CPU)
        qkv, indices = half(n, 36, 128).split([32, 2, 2], dim=1), wide(n, dtype=torch.int64)
        heads.rope_and_append(*qkv, AttentionWeights(None), indices, cache, indices)

    shape = ExpertShape(2688, 1856, packing=NVFP4, gated=False)
    bank = GroupedExpertBank(shape, 2, CPU, dtype, ExpertPlan({0: SMALL}))
    return [(launch, FEW), (lambda n: bank(half(n, 2688), wide(n, 6, dtype=torch.int32)), FEW)]
