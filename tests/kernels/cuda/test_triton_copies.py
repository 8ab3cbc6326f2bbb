import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.copies import stage, tiles_of
from tests.kernels.cuda.triton_operands import checks


@checks("_stage")
def test_blocks_are_gathered_from_all_pieces_and_scattered_back(on):
    pieces = [on.integers(0, 256, 6, width).byte() for width in (4, 16384, 16388, 40)]
    expected, tiles = torch.cat(pieces, dim=1), tiles_of(pieces)
    sources, targets = (torch.tensor(x, device=on.device) for x in ([5, 0, 5], [1, 4, 2]))
    rows = torch.zeros_like(expected[:4])
    stage(tiles, sources, rows[:3], gather=True)
    assert torch.equal(rows[:3], expected[sources])
    assert not rows[3].any()
    stage(tiles, targets, rows[:3], gather=False)
    expected[targets] = rows[:3]
    assert torch.equal(torch.cat(pieces, dim=1), expected)
