"""The kernels that each do the work of several, and the launches that a layer is left with."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import heads, narrow
from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms
from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.attention import (
    FP8,
    SeparateAttention,
    allocate_pages,
    append,
    cached,
)
from tests.kernels.cuda.triton_operands import checks


def poisoned(on, shape, dtype, pages=3):
    cache = allocate_pages(shape, pages, 16, dtype, on.device)
    for part in (cache.data, cache.scales):
        if part is not None:
            part.fill_(torch.nan)
    return cache


@pytest.mark.parametrize(
    ("counts", "width", "turned", "norms", "by_axis"),
    [
        pytest.param([9, 3, 3], 64, 64, None, False, id="llama"),
        pytest.param([10, 9, 9], 128, 128, "stored", False, id="head norms"),
        pytest.param([2, 1, 1, 2], 256, 64, "centred", True, id="partial, by axis, beside gates"),
        pytest.param([3, 1, 1], 24, 10, "stored", False, id="no powers of two"),
        pytest.param([4, 2, 2], 64, 0, None, False, id="no RoPE"),
        pytest.param([4, 2, 2], 64, 0, "stored", False, id="head norms alone"),
    ],
)
@checks("_rope_and_append")
def test_rope_and_append_equals_the_separate_operations(on, counts, width, turned, norms, by_axis):
    q, k, v, *_ = on.view(3, sum(counts), width).split(counts, dim=1)
    gains = on.wide(2, width).to(on.dtype) if norms == "stored" else 1 + on.wide(2, width) / 8
    axes, places = on.integers(0, 3, turned // 2) if by_axis else None, on.integers(0, 50, 3, 3)
    table = on.wide(50, turned).tanh() if turned else None
    weights = AttentionWeights(table, axes, norms and HeadNorms(*gains, 0.1))
    positions = places if by_axis else places[:, 1]
    slots = torch.tensor([47, 0, 17], device=on.device)
    ours, theirs = (poisoned(on, PagedKV(*counts[:2], width, 1.0), on.dtype) for _ in range(2))
    actual = heads.rope_and_append(q, k, v, weights, positions, ours, slots)
    q, k = SeparateAttention(on.reference, weights).rotate(q, k, positions)
    append(k, v, theirs, slots)
    on.assert_close((actual, ours.data), (q, theirs.data))


def appended_in_fp8(on, x):
    """`x` as both keys and values, by the kernel and by the reference."""
    tokens, count, width = x.shape
    still = AttentionWeights(torch.tensor([[1.0, 0.0]], device=on.device))
    slots = torch.arange(tokens, device=on.device) * 7
    ours, theirs = (poisoned(on, PagedKV(count, count, width, 1.0), FP8) for _ in range(2))
    heads.rope_and_append(x, x, x, still, slots * 0, ours, slots)
    append(x, x, theirs, slots)
    return ours, theirs, slots


def test_fp8_codes_are_the_references_at_every_value_and_every_tie(on):
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    rows = [values[1:], ties, ties * (1 + 2**-7), ties * (1 - 2**-7)]
    x = torch.stack([torch.cat([torch.tensor([448, 1]), row]) for row in rows]).to(on.device)
    ours, theirs, _ = appended_in_fp8(on, torch.stack([x, -x, x * 2**-20]).to(on.dtype))
    assert torch.equal(ours.data.view(torch.uint8), theirs.data.view(torch.uint8))
    torch.testing.assert_close(ours.scales, theirs.scales, equal_nan=True)


def test_fp8_never_overflows_and_keeps_a_fault_to_its_head(on):
    x = on.view(2, 3, 64).clone()
    x[0, 0], x[0, 1, 9], x[0, 2] = 0, -torch.finfo(on.dtype).max / 2, x[0, 2] * 1e4
    x[1, 0, 9], x[1, 2, 9] = torch.nan, torch.inf
    faulty = ~x.isfinite().all(-1)
    *caches, slots = appended_in_fp8(on, x)
    for cache in caches:
        # FlashInfer reads every code as a number, so only the scale can tell.
        assert torch.equal(~cache.scales[0, 1, slots].isfinite(), faulty)
        for read in cached(cache, slots, like=x):
            error = (read.float() - x).abs().amax(-1)
            assert torch.equal(error <= x.abs().amax(-1) / 24, ~faulty)


@checks("_apply_sinks")
def test_sinks_take_their_share_of_the_softmax(on):
    attended, mass, sinks = on.view(3, 19, 64), on.wide(3, 19).exp(), on.wide(19)
    expected = attended * (mass / (mass + sinks.exp()))[..., None]
    on.assert_close(heads.apply_sinks(attended, mass.log2(), sinks), expected.to(on.dtype))


@pytest.mark.parametrize(
    ("tokens", "inputs", "sms", "gated"),
    [(3, 136, 1, True), (17, 263, 1, False), (16, 1024, 4, False), (61, 648, 9, True)],
)
@checks("_narrow_product")
def test_narrow_product_equals_the_reference_and_keeps_nan_to_its_row(
    on, tokens, inputs, sms, gated
):
    x, weight = on.view(tokens, inputs), (on.wide(2 * 35, inputs) * inputs**-0.5).to(on.dtype)
    x[1, -1] = torch.nan
    bias = None if gated else on.wide(len(weight)).to(on.dtype)
    theirs = (
        on.reference.gated_linear(*weight.chunk(2)) if gated else on.reference.linear(weight, bias)
    )
    ours = narrow.NarrowLinear(weight, bias, None, sms, gated=gated)
    for rows in (x, x.flip(0)):  # The second finds the counts of finished parts as the first did.
        on.assert_close(ours(rows), theirs(rows))
