import torch

from tailrace.kernels.cuda import delta_chunks, recurrent
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Convolution, Decay
from tailrace.kernels.interface.state import SequenceMetadata
from tests.kernels.cuda.launches import CPU, FEW, activations


def launches(capability):
    half, wide, key_last = activations(capability), torch.empty, capability != 120

    def launch(n):
        slots = SlotTables(*upload(slot_columns([SequenceMetadata(0, n, [])]), CPU))
        grouped = Convolution(wide(2, 128, 1280), wide(1280), True)
        recurrent.convolve(half(n, 1280), grouped, wide(1), slots)
        recurrent.convolve(half(n, 8192), Convolution(wide(4, 1, 8192), None, True), wide(1), slots)
        keys, values, rates = half(n, 16, 128), half(n, 32, 128), half(n, 32)
        x = recurrent.DeltaOperands(keys, keys, values, rates, rates, Decay(wide(32), wide(32)))
        recurrent.delta_rule(x, wide(1), slots, values, key_last)
        prompts = delta_chunks.Prompts(n, n, [n])
        prepared = delta_chunks.prepare(x, prompts)
        delta_chunks.chunked_delta_rule(prepared, wide(1), slots, prompts, values, key_last)

    return [(launch, FEW)]
