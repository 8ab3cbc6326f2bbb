"""Triton's kernels on GGUF's block types, against the `gguf` package's own dequantization."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import matrices
from tailrace.kernels.cuda.experts import GroupedExpertBank
from tailrace.kernels.cuda.linear import PackedEmbedding, PackedLinear
from tailrace.kernels.cuda.matrices import MatrixKernels
from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.interface.experts import NO_EXPERT, Clamped
from tests.kernels.cuda.triton_operands import checks
from tests.support.blocks import block_experts, block_matrix, every_block_type, with_values


@checks("_embed")
@every_block_type
def test_rows_are_the_files_own_values(on, kind):
    (weight, values), tokens = with_values(kind, 9, 512), on.integers(0, 9, 7)
    actual = PackedEmbedding(weight.to(on.device), torch.float32).embed(tokens)
    assert torch.equal(actual.cpu(), values[tokens.cpu()])


@checks("_product")
@every_block_type
def test_linear_equals_the_reference(on, kind):
    weight, x = block_matrix(kind, 37, 512).to(on.device), on.view(3, 512) / 16
    on.assert_close(PackedLinear(weight)(x), on.reference.linear(weight)(x))


@pytest.mark.parametrize(("kind", "tokens"), [("Q3_K", 70), ("Q5_K", 131)])
def test_gated_columns_that_were_cut_from_a_group_equal_the_reference(on, kind, tokens):
    gate, up = (block_matrix(kind, 5, 512, seed).columns(192, 300).to(on.device) for seed in (0, 1))
    x = on.view(tokens, 108) / 16
    on.assert_close(PackedLinear.of_gate(gate, up)(x), on.reference.gated_linear(gate, up)(x))


@checks("_grouped_product")
@pytest.mark.parametrize(
    ("kinds", "tokens", "options"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), 1, {}),
        (("IQ4_XS", "Q5_1", None), 5, {"bias": True, "clamped": Clamped(1.0, 1.702)}),
    ],
    ids=["down differs", "all differ"],
)
def test_experts_of_mixed_types_equal_the_reference(on, kinds, tokens, options):
    shape, experts = block_experts(kinds, 256, 96, 2, **options)
    ours = GroupedExpertBank(shape, 2, on.device, on.dtype)
    theirs = on.reference.expert_bank(shape, 2)
    for slot, expert in enumerate(experts):
        ours.load(slot, expert)
        theirs.load(slot, expert)
    x, slots = on.view(tokens, 256) / 16, on.integers(NO_EXPERT, 2, tokens, 3).int()
    slots[0, 0] = 1
    out = x.new_full((tokens, 3, 256), torch.nan)
    on.assert_close(ours(x, slots, out.clone()), theirs(x, slots, out))


def test_experts_of_mixed_types_pass_the_comparison_at_start(on, monkeypatch):
    verdicts, (shape, _) = [], block_experts(("Q2_K", "Q2_K", "Q6_K"), 32, 32, 1)
    monkeypatch.setattr(matrices, "passes", lambda *given: verdicts.append(passes(*given)))
    MatrixKernels(on.device, on.dtype, (8, 0)).expert_bank(shape, 1)
    assert verdicts == [True]
