import torch

from tailrace.kernels.cuda import recurrent
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Convolution, Decay, SequenceMetadata
from tests.kernels.cuda.launches import CPU, FEW, activations


def launches(capability):
    half, wide = activations(capability), torch.empty

    def launch(n):
        slots = SlotTables(*upload(slot_columns([SequenceMetadata(0, n, [])]), CPU))
        taps = Convolution(wide(2, 128, 1280), wide(1280), True)
        recurrent.convolve(half(n, 1280), taps, wide(1), slots)
        keys, values, rates = half(n, 16, 128), half(n, 32, 128), half(n, 32)
        operands = keys, keys, values, rates, rates, Decay(wide(32), wide(32)), wide(1), slots
        recurrent.delta_rule(*operands, key_last=capability == 90)

    return [(launch, FEW)]
