import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.backend import Convolution, Decay
from tailrace.kernels.interface.state import NOWHERE, HeadMatrices, Recurrent, SequenceMetadata
from tests.kernels.native_backends import ARM, REFERENCE, arm_cases, every_isa, native, noise

SLOTS = 5
# Each span's length, source and target: fresh, in place, forked, and from a slot that was a source.
STEPS = [
    [(70, NOWHERE, 3), (1, NOWHERE, 0)],
    [(1, 0, 0), (2, 3, 1), (33, 3, 4)],
    [(1, 3, 3), (1, 4, 4), (5, 1, 1), (2, 0, 0)],
    [(3, 3, 2), (1, 1, 1), (4, NOWHERE, 4)],
]


def through(backend, state, steps, operation, x):
    """Feeds the rows of `x` to the steps in turn. Unwritten slots hold NaN."""
    cache = backend.allocate(state, SLOTS)
    cache.data.fill_(torch.nan)
    outputs = []
    for step in steps:
        spans = [
            SequenceMetadata(0, length, (), (), source, target) for length, source, target in step
        ]
        count = sum(span.length for span in spans)
        outputs.append(operation(backend.plan(spans, [cache]), x[:count], cache))
        x = x[count:]
    return torch.cat(outputs)


def convolving(channels, group, taps, *, plain=False):
    weight = noise(taps, group, channels, seed=1) / group**0.5
    convolution = Convolution(weight, None if plain else noise(channels, seed=2), not plain)

    def operation(plan, x, cache):
        return plan.convolve(x[:, 1:], convolution, cache)

    return Recurrent.of_convolution(channels, taps), operation, channels + 1


def delta_rule(key_heads, heads, key_dim, value_dim):
    decay = Decay(torch.logspace(-3, 1.2, heads), noise(heads, seed=1))
    widths = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]

    def operation(plan, x, cache):
        q, k, v, a, b = x.split(widths, dim=1)
        q, k = (part.unflatten(1, (key_heads, -1)) for part in (q, k))
        return plan.delta_rule(q, k, v.unflatten(1, (heads, -1)), a, b, decay, cache)

    return Recurrent.of_delta_rule(heads, key_dim, value_dim), operation, sum(widths)


def mamba(groups, heads, state_size, head_dim):
    decay, skip = Decay(torch.logspace(-3, 1.2, heads), noise(heads, seed=1)), noise(heads, seed=2)
    widths = [heads * head_dim, *[groups * state_size] * 2, heads]

    def operation(plan, x, cache):
        x, b, c, dt = x.split(widths, dim=1)
        b, c = (part.unflatten(1, (groups, -1)) / state_size**0.5 for part in (b, c))
        return plan.selective_scan(x.unflatten(1, (heads, -1)), b, c, dt, decay, skip, cache)

    return HeadMatrices((heads, state_size, head_dim)), operation, sum(widths)


LAYERS = {
    "one tap": convolving(5, 1, 1),
    "depthwise": convolving(37, 1, 4),
    "depthwise, plain": convolving(64, 1, 2, plain=True),
    "groups of 3": convolving(9, 3, 4),
    "groups of 41": convolving(82, 41, 2),
    "groups of 128": convolving(256, 128, 3, plain=True),
    "delta, least": delta_rule(1, 1, 1, 1),
    "delta, odd": delta_rule(2, 6, 13, 37),
    "delta, whole": delta_rule(1, 2, 32, 64),
    "mamba, least": mamba(1, 1, 1, 1),
    "mamba, odd": mamba(2, 24, 13, 37),
    "mamba, whole": mamba(1, 2, 32, 64),
}


@every_isa
@pytest.mark.parametrize("layer", LAYERS)
def test_state_passes_between_slots_as_in_the_reference(isa, layer):
    state, operation, width = LAYERS[layer]
    x = noise(124, width)
    expected = through(REFERENCE, state, STEPS, operation, x)
    assert_close(through(native(isa), state, STEPS, operation, x), expected, atol=1e-5, rtol=1e-5)


@every_isa
@pytest.mark.parametrize("layer", ["depthwise", "groups of 41", "delta, odd", "mamba, odd"])
def test_result_does_not_depend_on_chunks_or_threads(isa, layer):
    state, operation, width = LAYERS[layer]
    x = noise(80, width)
    whole = through(native(isa, threads=1), state, [[(80, NOWHERE, 0)]], operation, x)
    steps = [[(1, NOWHERE, 0)], [(1, 0, 0)], [(45, 0, 1)], [(2, 1, 1)], [(31, 1, 1)]]
    assert torch.equal(through(native(isa), state, steps, operation, x), whole)


@every_isa
@pytest.mark.parametrize("layer", ["delta, odd", "mamba, odd"])
def test_nan_reaches_no_earlier_token_of_its_chunk(isa, layer):
    state, operation, width = LAYERS[layer]
    x = noise(8, width)
    x[5] = torch.nan
    out = through(native(isa), state, [[(8, NOWHERE, 0)]], operation, x)
    assert out.isnan().flatten(1).any(1).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize(("layer", "size"), [(delta_rule, 10), (mamba, 2)])
def test_state_stays_accurate_over_32k_tokens(layer, size):
    state, operation, width = layer(1, 2, 8, 16)
    x, steps = noise(32768, width) * size, [[(32768, NOWHERE, 0)]]
    expected = through(REFERENCE, state, steps, operation, x)
    actual = through(native("portable"), state, steps, operation, x)
    assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_a_fading_state_skips_subnormals_but_the_caller_keeps_them():
    backend, (state, operation, width) = native("portable", threads=1), delta_rule(1, 1, 4, 4)
    cache, plan = (
        backend.allocate(state, 1),
        backend.plan([SequenceMetadata(0, 8, (), (), 0, 0)], []),
    )
    cache.data.fill_(2e-38)
    x = torch.zeros(8, width)
    x[0, -2] = 2000
    operation(plan, x, cache)
    assert not ((cache.data > 0) & (cache.data < torch.finfo().smallest_normal)).any()
    assert not cache.data[0, 0, -16 * 32 :][:4].any()  # The matrix comes last.
    assert torch.tensor(2e-38) / 8 > 0


@pytest.mark.parametrize("layer", ["depthwise", "delta, odd"])
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [(5, 0, "source slot 5"), (-2, 0, "source slot -2"), (0, NOWHERE, "target slot -1")],
)
def test_a_slot_out_of_range_is_named(layer, source, target, message):
    state, operation, width = LAYERS[layer]
    with pytest.raises(ValueError, match=message):
        through(native("portable"), state, [[(1, source, target)]], operation, noise(1, width))


@arm_cases(
    (test_state_passes_between_slots_as_in_the_reference, "depthwise"),
    (test_state_passes_between_slots_as_in_the_reference, "groups of 3"),
    (test_state_passes_between_slots_as_in_the_reference, "delta, odd"),
    (test_state_passes_between_slots_as_in_the_reference, "mamba, odd"),
)
def test_on_arm(check, arguments):
    check(ARM, *arguments)
