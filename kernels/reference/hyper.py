"""Hyper-connections in torch: several residual streams, which each token mixes in its own way."""

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import HyperConnection


def collapse(
    streams: Tensor, products: Tensor, connection: HyperConnection
) -> tuple[Tensor, Tensor]:
    scale, bias, norm_eps, eps, iterations = connection
    wide, count = streams.float(), streams.shape[1]
    unit = torch.rsqrt(wide.flatten(1).square().mean(-1, keepdim=True) + norm_eps)
    logits = (products * unit * scale + bias).view(len(products), count + 2, count)
    reads, writes = logits[:, 0].sigmoid() + eps, 2 * logits[:, 1:2].sigmoid()
    matrix = logits[:, 2:].softmax(-1) + eps
    for axis in [1] + [2, 1] * (iterations - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    x = (reads[..., None] * wide).sum(1).to(streams.dtype)
    return x, torch.cat([writes, matrix], dim=1)


def expand(x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
    return (mixing.mT @ torch.cat([x[:, None], streams], dim=1).float()).to(streams.dtype)
