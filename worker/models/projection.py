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
    bias: bool = field(default=False, kw_only=True)  # Whether one must be stored.
    rows: range | Tensor | None = field(default=None, kw_only=True)  # Those meant. Unset, all.
    # The inputs meant. Products with only some add up to the whole, and the first has the bias.
    columns: range | None = field(default=None, kw_only=True)

    def take(self, run: range) -> Projection:
        """Only that run of the outputs meant."""
        return replace(self, rows=self._rows()[run.start : run.stop])

    def share(self, ranks: Ranks, heads: int) -> Projection:
        """The outputs of this rank's heads."""
        return self.take(head_share(ranks, heads, len(self._rows()) // heads))

    def split(self, *widths: int, groups: int) -> list[Projection]:
        """Parts of these widths, where each of the stored `groups` holds its share of each."""
        rows = torch.as_tensor(self._rows())
        parts = rows.view(groups, -1).split_with_sizes([width // groups for width in widths], 1)
        return [replace(self, rows=part.flatten()) for part in parts]

    def _rows(self) -> range | Tensor:
        return range(self.outputs) if self.rows is None else self.rows
