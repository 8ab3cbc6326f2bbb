"""Moves and cuts the columns of a packed matrix, and keeps every value."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.packed import CODINGS, RUN, Packed
from tailrace.worker.models.linears import Reordered

_AT_ONCE = 1 << 20  # Weights, which are decoded to move them.


def permute(packed: Packed, order: Tensor) -> Packed:
    """Moves the codes alone: the scales are already those of the new order."""
    spare = packed.packing.groups(packed.inputs) * packed.packing.group - packed.inputs
    sources = torch.cat([order, order.new_zeros(spare)])
    return replace(packed, codes=_gather(packed, sources))


def cut(weight: Packed | Reordered, inputs: range) -> Packed | Reordered:
    """The part that takes these inputs, which it numbers from zero."""
    packed = weight.matrix if isinstance(weight, Reordered) else weight
    if len(inputs) == packed.inputs:
        return weight
    if isinstance(weight, Packed) and inputs.start % RUN == 0:
        return weight.columns(inputs.start, inputs.stop)
    order = weight.order if isinstance(weight, Reordered) else torch.arange(packed.inputs)
    order = order.to(packed.codes.device)
    kept = ((order >= inputs.start) & (order < inputs.stop)).nonzero().flatten()
    matrix, sources = _regroup(packed, kept)
    return Reordered(matrix, order[sources] - inputs.start)


def _regroup(packed: Packed, kept: Tensor) -> tuple[Packed, Tensor]:
    """What is kept of each group is filled up with zeros to whole runs, which are the new groups.

    Also returns the column that each new one came from. A zero names its neighbour.
    """
    old = packed.packing
    together = RUN if old.max_norm else old.group  # That promise holds only for the old runs.
    counts = (kept // together).unique_consecutive(return_counts=True)[1]
    widths = -(-counts // RUN) * RUN
    count, first, start = (
        x.repeat_interleave(widths)
        for x in (counts, counts.cumsum(0) - counts, widths.cumsum(0) - widths)
    )
    place = torch.arange(len(start), device=kept.device) - start
    sources = kept[first + place.minimum(count - 1)]
    groups = sources[::RUN] // old.group
    matrix = Packed(
        replace(old, group=RUN),
        len(sources),
        _gather(packed, sources, blank=place >= count),
        packed.scales[:, groups],
        None if packed.zeros is None else packed.zeros[:, groups],
        packed.row_scales,
    )
    return matrix, sources


def _gather(packed: Packed, sources: Tensor, blank: Tensor | None = None) -> Tensor:
    coding, step = CODINGS[packed.packing.codes], max(_AT_ONCE // packed.inputs, 1)
    codes = packed.codes.new_empty(len(packed), len(sources) * coding.bits // 8)
    for first in range(0, len(packed), step):
        part = packed[first : first + step]
        values = coding.decode(part.codes).float()
        values = values.gather(1, sources.expand(len(part), -1))
        if blank is not None:
            groups = sources[blank] // packed.packing.group
            values[:, blank] = 0 if part.zeros is None else part.zeros[:, groups].float()
        codes[first : first + step] = coding.encode(values)
    return codes
