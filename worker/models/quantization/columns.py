"""Moves and cuts the columns of a packed matrix, and keeps every value."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tailrace.kernels.interface.packed import BLOCK, CODINGS, RUN, Matrix, Packed, Packing
from tailrace.protocol.errors import SetupError


@dataclass(frozen=True, eq=False)
class Reordered:
    """A packed matrix in activation order: its column `i` takes input `order[i]`."""

    matrix: Packed
    order: Tensor  # Int64. A column of zeros, which fills up a group, may name any input.

    def to(self, device: torch.device) -> Reordered:
        return Reordered(self.matrix.to(device), self.order.to(device))

    def widen(self, packing: Packing) -> Reordered:
        return Reordered(self.matrix.widen(packing), self.order)

    def __getitem__(self, rows: Tensor | slice) -> Reordered:
        return Reordered(self.matrix[rows], self.order)


Weight = Matrix | Reordered


def unpack(weight: Weight) -> Tensor:
    """Of a matrix whose columns were not cut. A packed one comes in float32."""
    if isinstance(weight, Reordered):
        return weight.matrix.unpack()[:, weight.order.argsort()]
    return weight.unpack() if isinstance(weight, Packed) else weight


def permute(packed: Packed, order: Tensor) -> Packed:
    """Moves the codes alone: the scales are already those of the new order."""
    spare = packed.packing.groups(packed.inputs) * packed.packing.group - packed.inputs
    sources = torch.cat([order, order.new_zeros(spare)])
    return replace(packed, codes=_join(packed, _fields(packed, sources)))


def cut(weight: Packed | Reordered, inputs: range) -> Packed | Reordered:
    """The part that takes these inputs, which it numbers from zero."""
    packed = weight.matrix if isinstance(weight, Reordered) else weight
    if len(inputs) == packed.inputs:
        return weight
    if packed.packing.is_gguf and inputs.start % BLOCK:
        raise SetupError(
            f"The ranks would cut a block of {BLOCK} weights in two; use a smaller "
            "--tensor-parallel-size"
        )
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
    counts = torch.unique_consecutive(kept // together, return_counts=True)[1]
    widths = -(-counts // RUN) * RUN
    count, first, start = (
        x.repeat_interleave(widths)
        for x in (counts, counts.cumsum(0) - counts, widths.cumsum(0) - widths)
    )
    place = torch.arange(len(start), device=kept.device) - start
    sources = kept[first + place.minimum(count - 1)]
    groups = sources[::RUN] // old.group
    zeros = None if packed.zeros is None else packed.zeros[:, groups]
    blank = torch.zeros_like(groups)[None] if zeros is None else zeros
    blank = (blank + 8 if old.codes == "int4" else blank).to(torch.uint8).repeat_interleave(RUN, 1)
    codes = _join(packed, _fields(packed, sources).where(place < count, blank))
    scales = packed.scales[:, groups]
    matrix = Packed(replace(old, group=RUN), len(sources), codes, scales, zeros, packed.row_scales)
    return matrix, sources


def _fields(packed: Packed, columns: Tensor) -> Tensor:
    """The codes of those columns, a byte for each."""
    if CODINGS[packed.packing.codes].bits == 8:
        return packed.codes.gather(1, columns.expand(len(packed), -1))
    halves = torch.cat([packed.codes & 15, packed.codes >> 4], dim=1)
    places = columns // 2 + columns % 2 * packed.codes.shape[1]
    return halves.gather(1, places.expand(len(packed), -1))


def _join(packed: Packed, fields: Tensor) -> Tensor:
    if CODINGS[packed.packing.codes].bits == 8:
        return fields
    pairs = fields.contiguous().view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)
