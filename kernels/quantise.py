"""Rounds weights to a few bits as they are loaded, with no calibration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.packed import CODINGS, RUN, Packed, Packing

Scheme = Literal["int8", "int4"]

# Lets the native kernels add products up in 16 bits. csrc/ops/round.h says how.
_MAX_NORM = 200
# The codes, not yet rounded, that are tried for the weight of a group that is furthest from zero.
_EXTREMES = (-7.0, -7.5, -8.0, -8.5)

PACKINGS: dict[Scheme, Packing] = {
    "int8": Packing("int8", 32, torch.bfloat16, rounds_activations=True, max_norm=_MAX_NORM),
    "int4": Packing("int4", 32, torch.bfloat16, rounds_activations=True),
}

_CHUNK = 1 << 18  # Weights rounded at a time, so that the passes over them stay in cache.
_GPU_CHUNK = 1 << 22  # There a pass over fewer would take less time than its launch.
_TINY = 2.0**-100  # The least scale. Its reciprocal is finite.


def quantize_matrix(weight: Tensor, scheme: Scheme) -> Packed:
    """Of `[outputs, inputs]`, on its device. A group that is not finite unpacks as not finite."""
    if weight.dim() != 2 or 0 in weight.shape:
        raise ValueError(f"cannot quantise weights of shape {list(weight.shape)}")
    packing, (outputs, inputs) = PACKINGS[scheme], weight.shape
    packed = Packed.empty(packing, outputs, inputs, weight.device)
    step = max((_CHUNK if weight.is_cpu else _GPU_CHUNK) // inputs, 1)
    for first in range(0, outputs, step):
        rows = weight[first : first + step].detach()
        if inputs % packing.group:
            rows = functional.pad(rows, (0, -inputs % packing.group))
        values, scales = _ROUNDINGS[scheme](rows.float().reshape(-1, packing.group))
        codes = CODINGS[packing.codes].encode(values.view(len(rows), -1))
        packed.codes[first : first + step] = codes
        packed.scales[first : first + step] = scales.view(len(rows), -1)
    return packed


def _round_to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    norms = torch.linalg.vector_norm(groups.view(len(groups), -1, RUN), dim=-1)
    # Rounding moves each code by up to a half, and so a run by up to half the root of its length.
    by_norm = norms.amax(-1, keepdim=True) / (_MAX_NORM - RUN**0.5 / 2)
    least = torch.maximum(groups.abs().amax(-1, keepdim=True) / 127, by_norm).clamp_(min=_TINY)
    scales = (least * (1 + 2**-8)).bfloat16().float()  # Never rounded to less than `least`.
    return (groups / scales).round_(), scales


def _round_to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few sets of codes, and keeps the one that points most nearly along the group."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    extreme = torch.where(extreme.abs() < _TINY, _TINY, extreme)
    unit, codes = groups / extreme, torch.empty_like(groups)
    best, chosen = torch.zeros_like(extreme), torch.full_like(extreme, _EXTREMES[0])
    for code in _EXTREMES:
        torch.mul(unit, code, out=codes).round_().clamp_(-8, 7)
        length = torch.linalg.vector_norm(codes, dim=-1, keepdim=True)
        along = codes.mul_(unit).sum(-1, keepdim=True).div_(length).abs_()
        closer = along > best  # Never for a group of zeros, where it is NaN.
        best, chosen = along.where(closer, best), chosen.masked_fill_(closer, code)
    torch.mul(unit, chosen, out=codes).round_().clamp_(-8, 7)
    # This scale leaves an error at right angles to the weights. Least squares would shrink every
    # matrix a little, and that adds up over the layers.
    overlap = (codes * unit).sum(-1, keepdim=True)
    fitted = (unit.square_().sum(-1, keepdim=True) / overlap).masked_fill_(overlap == 0, 1)
    return codes, (extreme * fitted).bfloat16().float()


_ROUNDINGS: dict[Scheme, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "int8": _round_to_int8,
    "int4": _round_to_int4,
}
