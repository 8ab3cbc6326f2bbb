"""The Triton kernels with recurrent state, against the reference."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.delta_chunks import Prompts, chunked_delta_rule, prepare
from tailrace.kernels.cuda.recurrent import DeltaOperands, convolve, delta_rule
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Convolution, Decay
from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata
from tests.kernels.cuda.triton_operands import checks

SLOTS = 6
# The length, source and target of each span: a fresh start, a fork from a shared source, a step in
# place, and spans shorter than the taps.
SHORT = [[(11, NOWHERE, 2), (1, NOWHERE, 0)], [(2, 2, 1), (1, 0, 0), (6, 2, 3)]]
# The same with whole chunks, broken ones, and three that begin within 64 tokens.
LONG = [[(130, NOWHERE, 2), (64, NOWHERE, 0)], [(33, 2, 1), (20, 0, 0), (80, 2, 3)]]


def tables(on, parts):
    spans = [SequenceMetadata(0, length, [], [], *slots) for length, *slots in parts]
    return spans, SlotTables(*upload(slot_columns(spans), on.device))


def caches(on, shape):
    both = [on.reference.allocate(shape, SLOTS) for _ in range(2)]
    for cache in both:
        cache.data.fill_(torch.nan)
    return both


def operands(on, tokens, key_heads=1, key_dim=16, value_dim=16):
    heads = 2 * key_heads
    q, k = (on.view(tokens, key_heads, key_dim) for _ in range(2))
    v, a, b = on.view(tokens, heads, value_dim), on.view(tokens, heads), on.view(tokens, heads)
    a[3, 0] = 200  # Whose exponential overflows.
    return DeltaOperands(q, k, v, a, b, Decay(on.wide(heads).exp() / 32, on.wide(heads)))


def in_chunks(x, states, slots, prompts, key_last=False):
    out = x.v.new_full(x.v.shape, torch.nan)
    chunked_delta_rule(prepare(x, prompts), states, slots, prompts, out, key_last)
    return out


def assert_near(on, actual, expected, roundings=4):
    """The chunks' systems are solved in float16, whatever the operands."""
    largest = float(expected.nan_to_num().abs().max())
    tolerance = max(2e-3, roundings * torch.finfo(on.dtype).eps) * largest
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("taps", "inputs", "channels", "steps"),
    [(4, 1, 150, SHORT), (2, 12, 36, SHORT), (4, 1, 8, LONG)],
)
@checks("_convolve", "_store_inputs")
def test_convolution_equals_the_reference(on, taps, inputs, channels, steps):
    bias = on.wide(channels) if inputs > 1 else None
    convolution = Convolution(on.wide(channels, inputs, taps).permute(2, 1, 0), bias, inputs == 1)
    ours, theirs = caches(on, Recurrent.of_convolution(channels, taps))
    for parts in steps:
        spans, slots = tables(on, parts)
        x = on.view(len(slots.token_spans), channels)
        expected = on.reference.plan(spans, [theirs]).convolve(x, convolution, theirs)
        on.assert_close(convolve(x, convolution, ours.data, slots), expected)
        torch.testing.assert_close(ours.data, theirs.data, equal_nan=True)


@pytest.mark.parametrize(("key_heads", "key_dim", "value_dim"), [(2, 12, 21), (1, 128, 16)])
@checks("_delta_rule")
def test_recurrence_equals_the_reference(on, key_heads, key_dim, value_dim):
    ours, theirs = caches(on, Recurrent.of_delta_rule(2 * key_heads, key_dim, value_dim))
    for parts in SHORT:
        spans, slots = tables(on, parts)
        x = operands(on, len(slots.token_spans), key_heads, key_dim, value_dim)
        delta_rule(x, ours.data, slots, out := x.v.new_empty(x.v.shape))
        on.assert_close(out, on.reference.plan(spans, [theirs]).delta_rule(*x, theirs))
        torch.testing.assert_close(ours.data, theirs.data, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_padding_touches_no_state(on):
    spans, slots = tables(on, [(4, NOWHERE, 0), (0, NOWHERE, 1), (0, 0, 2)])
    slots = slots._replace(token_spans=torch.tensor([0, 0, 0, 0, 2, 2], device=on.device))
    (recent, _), (memory, theirs) = (
        caches(on, shape)
        for shape in (Recurrent.of_convolution(8, 4), Recurrent.of_delta_rule(2, 16, 16))
    )
    convolve(on.view(6, 8), Convolution(on.wide(4, 1, 8)), recent.data, slots)
    x = operands(on, 6)
    delta_rule(x, memory.data, slots, out := x.v.new_empty(x.v.shape))
    on.assert_close(out[:4], on.reference.plan(spans[:1], [theirs]).delta_rule(*x, theirs))
    for cache in (recent, memory):
        assert cache.data[0].isfinite().all()
        assert cache.data[1:].isnan().all()


@pytest.mark.parametrize(
    ("key_heads", "key_dim", "value_dim", "key_last"), [(2, 12, 21, False), (1, 128, 48, True)]
)
@checks("_prepare_prompts", "_solve_chunks", "_scan_chunks")
def test_chunks_equal_the_reference(on, key_heads, key_dim, value_dim, key_last):
    ours, theirs = caches(on, Recurrent.of_delta_rule(2 * key_heads, key_dim, value_dim))
    states = ours.data.mT.contiguous() if key_last else ours.data
    for parts in LONG:
        spans, slots = tables(on, parts)
        x = operands(on, len(slots.token_spans), key_heads, key_dim, value_dim)
        out = in_chunks(x, states, slots, Prompts(0, 0, [s.length for s in spans]), key_last)
        assert_near(on, out, on.reference.plan(spans, [theirs]).delta_rule(*x, theirs))
        assert_near(on, states.mT if key_last else states, theirs.data)


def test_chunks_of_one_key_that_is_never_forgotten_stay_exact(on):
    """A prompt that repeats a token is the worst case for the triangular system."""
    ours, theirs = caches(on, Recurrent.of_delta_rule(2, 16, 16))
    spans, slots = tables(on, [(100, NOWHERE, 0)])
    x = operands(on, 100)
    x.k[:], x.a[:], x.b[:, 0] = x.k[0].clone(), -30, 30
    out = in_chunks(x, ours.data, slots, Prompts(0, 0, [100]))
    assert_near(on, out, on.reference.plan(spans, [theirs]).delta_rule(*x, theirs), roundings=10)


def test_nan_stays_in_its_prompt_and_other_spans_are_left_alone(on):
    ours, theirs = caches(on, Recurrent.of_delta_rule(2, 16, 16))
    spans, slots = tables(on, [(n, NOWHERE, slot) for slot, n in enumerate([3, 40, 9, 40, 2])])
    x = operands(on, 94)
    for part in x[:5]:
        part[:3] = part[43:52] = part[92:] = torch.nan
    out = in_chunks(x, ours.data, slots, Prompts(1, 3, [40, 9, 40]))
    assert_near(on, out, on.reference.plan(spans, [theirs]).delta_rule(*x, theirs))
    assert_near(on, ours.data, theirs.data)
    assert out[3:43].isfinite().all()
    assert out[52:92].isfinite().all()
