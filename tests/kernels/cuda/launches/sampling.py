import torch

from tailrace.kernels.cuda import sample
from tailrace.kernels.cuda.sampler_kernels import SamplerKernels, Stages, Tiles
from tailrace.kernels.interface.sampling import Draw, SamplerLimits
from tests.kernels.cuda.launches import CPU, FEW

VOCABULARIES = {80: 50257, 90: 151936, 120: 32000}


def launches(capability):
    kernels = SamplerKernels(SamplerLimits(VOCABULARIES[capability], 1, 1), CPU, Tiles())
    integers, every = torch.empty(4, dtype=torch.int64), Stages(True, True, True)
    return [
        (lambda n: sample.sample(torch.empty(n, 151936), [Draw(0)] * n), FEW),
        (lambda n: kernels.launch(integers, integers, torch.empty(4), n, every), FEW),
    ]
