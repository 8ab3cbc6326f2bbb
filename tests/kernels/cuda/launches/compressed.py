import torch

from tailrace.kernels.cuda import compressor, experts, hyper, rope_pairs
from tailrace.kernels.cuda.tables import slot_columns, upload
from tailrace.kernels.interface.backend import HyperConnection
from tailrace.kernels.interface.experts import Router
from tailrace.kernels.interface.state import SequenceMetadata
from tests.kernels.cuda.launches import CPU, FEW, activations


def launches(capability):
    half, wide = activations(capability), torch.empty
    stride, series = (128, 1) if capability == 90 else (4, 2)

    def launch(n):
        positions, *slots = upload([range(n), *slot_columns([SequenceMetadata(0, n, [])])], CPU)
        values, gates = half(n, 2, series, 512).unbind(1)
        compressor.tiled(values, gates, wide(stride, series, 512), positions, wide(1), *slots)
        rope_pairs.rotate(half(n, 64, 512), positions, wide(1, 64), stride - 1, series == 1)
        streams, connection = half(n, 4, 7168), HyperConnection(wide(24), wide(24), 1e-6, 1e-6, 20)
        x, mixing = hyper.collapse(streams, wide(n, 24), connection)
        hyper.expand(x, streams, mixing)
        router = Router(384, 6, True, scales=wide(384), scoring="sqrtsoftplus")
        experts.route_by_token(wide(n, 384), positions, wide(1, 6, dtype=torch.int32), router)

    return [(launch, FEW)]
