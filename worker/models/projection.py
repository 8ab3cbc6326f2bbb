"""How a family names a matrix of its checkpoint, whatever the format in which that is kept."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tailrace.kernels.ranks import Ranks
from tailrace.worker.models.shares import head_share


@dataclass(frozen=True, eq=False)
class Projection:
    """The checkpoint's `NAME.weight`, and perhaps `NAME.bias`. Nothing is read by naming them."""

    name: str
    outputs: int  # As stored.
    inputs: int
    bias: bool = field(default=False, kw_only=True)
    rows: Tensor | None = field(default=None, kw_only=True)  # The outputs meant. Unset, all.
    # The inputs meant. Products with only some add up to the whole, and the first has the bias.
    columns: range | None = field(default=None, kw_only=True)

    def take(self, *runs: range) -> Projection:
        """Only those of the outputs meant."""
        rows = self._rows()
        return replace(self, rows=torch.cat([rows[run.start : run.stop] for run in runs]))

    def split(self, *widths: int, groups: int) -> list[Projection]:
        """Parts of these widths, where each of the stored `groups` holds its share of each."""
        sizes = [width // groups for width in widths]
        parts = self._rows().view(groups, -1).split_with_sizes(sizes, 1)
        return [replace(self, rows=part.flatten()) for part in parts]

    def share(self, ranks: Ranks, heads: int) -> Projection:
        """The outputs of this rank's heads."""
        return self.take(head_share(ranks, heads, len(self._rows()) // heads))

    def _rows(self) -> Tensor:
        return torch.arange(self.outputs) if self.rows is None else self.rows
