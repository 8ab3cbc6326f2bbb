"""How a family names a matrix of its checkpoint, whatever the format in which that is kept."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Projection:
    """The checkpoint's `NAME.weight`, and perhaps `NAME.bias`. Nothing is read by naming them."""

    name: str
    outputs: int  # As stored.
    inputs: int
    bias: bool = field(default=False, kw_only=True)
    rows: Tensor | None = field(default=None, kw_only=True)  # The outputs meant. Unset, all.

    def split(self, *widths: int, groups: int) -> list[Projection]:
        """Parts of these widths, where each of the stored `groups` holds its share of each."""
        rows = torch.arange(self.outputs) if self.rows is None else self.rows
        parts = rows.view(groups, -1).split_with_sizes([width // groups for width in widths], 1)
        return [replace(self, rows=part.flatten()) for part in parts]
