import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.state import Entries, LatentKV, SequenceMetadata
from tests.kernels.latent import Case, Source, attend, tokens_of
from tests.kernels.native_backends import (
    ARM,
    REFERENCE,
    arm_cases,
    every_dtype,
    every_isa,
    native,
    noise,
    rounds_activations,
)

SHAPE, SHARED = LatentKV(7, 24, 6, 0.2), LatentKV(2, 16, 0, 0.3)
CASES = {
    "dense": Case(SHAPE),
    "chosen": Case(SHAPE, (Source(chosen=270),)),
    "window-and-chosen": Case(SHARED, (Source(window=20), Source(stride=4, chosen=9)), sinks=True),
    "window-and-long-stride": Case(SHARED, (Source(window=7), Source(stride=32)), sinks=True),
    "nothing-seen-at-first": Case(SHARED, (Source(stride=8),)),
}
STEPS = [(1, 15, 0), (254, 1, 33), (1, 1, 1), (14, 0, 1), (1, 0, 0)]
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def inputs_for(case, steps, dtype=torch.float32):
    return tokens_of(case, map(sum, zip(*steps, strict=True)), dtype)


def test_the_reference_is_attention_with_one_head_of_keys():
    [x] = inputs_for(Case(SHAPE), [(40,)])
    q, k = x[:, :-1].transpose(0, 1), x[:, -1]
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, k[:, : SHAPE.latent], is_causal=True, scale=SHAPE.scale
    )
    [attended] = attend(REFERENCE, Case(SHAPE), [x], [(17,), (1,), (22,)])
    assert_close(attended, expected.transpose(0, 1).flatten(1))


@every_case
def test_the_reference_holds_few_of_a_prompts_logits_at_once(monkeypatch, case):
    inputs, most = inputs_for(case, STEPS), 4000
    expected = attend(REFERENCE, case, inputs, STEPS)
    monkeypatch.setattr("tailrace.kernels.reference.latent._LOGITS_AT_ONCE", most)
    sizes = []

    def softmax(logits, axis):
        sizes.append(logits[..., :-1].numel())  # Without the sinks.
        return torch.softmax(logits, axis)

    monkeypatch.setattr(torch.Tensor, "softmax", softmax)
    assert_close(attend(REFERENCE, case, inputs, STEPS), expected)
    assert most / 2 < max(sizes) <= most


@every_case
@every_isa
@every_dtype
def test_mixed_steps_match_the_reference(isa, dtype, case):
    backend, inputs = native(isa, dtype), inputs_for(case, STEPS, dtype)
    tolerance = 3e-2 if rounds_activations(backend) else 1e-5
    expected = attend(REFERENCE, case, inputs, STEPS)
    assert_close(attend(backend, case, inputs, STEPS), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", ["dense", "window-and-chosen"])
@every_isa
@every_dtype
def test_result_does_not_depend_on_chunks_batch_or_threads(isa, dtype, case):
    case, inputs = CASES[case], inputs_for(CASES[case], STEPS, dtype)
    [whole] = attend(native(isa, dtype, threads=1), case, inputs[:1], [(len(inputs[0]),)])
    assert torch.equal(attend(native(isa, dtype), case, inputs, STEPS)[0], whole)


@every_isa
def test_threads_share_a_context_of_several_waves(isa):
    shape, length = LatentKV(2, 8, 2, 0.3), 3400
    entries, q = noise(length, 10), noise(1, 2, 10, seed=1)

    def attended(backend):
        cache, pages = backend.allocate(shape, 213), range(213)
        plan = backend.plan([SequenceMetadata(0, length, pages)], [cache])
        plan.append_latent(*entries.split([8, 2], 1), cache)
        plan = backend.plan([SequenceMetadata(length - 1, 1, pages)], [cache])
        return plan.attend_latent(*q.split([8, 2], 2), [Entries(cache)])

    assert_close(attended(native(isa)), attended(REFERENCE))


@every_isa
@every_dtype
def test_nan_reaches_neither_other_sequences_nor_earlier_tokens(isa, dtype):
    backend, case, steps = native(isa, dtype), Case(SHAPE), [(5, 20, 3), (1, 1, 1)]
    inputs = inputs_for(case, steps, dtype)
    expected = attend(backend, case, inputs, steps)
    inputs[1][7, -1] = torch.nan
    expected[1][7:] = torch.nan
    assert_close(attend(backend, case, inputs, steps), expected, atol=0, rtol=0, equal_nan=True)


def test_a_page_outside_the_cache_is_refused():
    backend = native("portable")
    cache = backend.allocate(SHARED, 2)
    plan = backend.plan([SequenceMetadata(0, 1, [2])], [cache])
    with pytest.raises(ValueError, match="page 2 is out of range"):
        plan.append_latent(noise(1, 16), None, cache)
    with pytest.raises(ValueError, match="page 2 is out of range"):
        plan.attend_latent(noise(1, 2, 16), None, [Entries(cache)])


@pytest.mark.parametrize("tokens", [1, 53])
@every_isa
@every_dtype
def test_each_head_takes_its_own_product(isa, dtype, tokens):
    weight, x = noise(3, 37, 21, dtype=dtype), noise(tokens, 3, 30, dtype=dtype)[..., 4:25]
    actual = native(isa, dtype).head_linear(weight.to(dtype))(x)
    assert_close(actual, torch.einsum("thi,hoi->tho", x, weight), atol=1e-4, rtol=1e-4)


@every_dtype
@arm_cases(
    (test_mixed_steps_match_the_reference, CASES["window-and-chosen"]),
    (test_each_head_takes_its_own_product, 5),
)
def test_on_arm(check, arguments, dtype):
    check(ARM, dtype, *arguments)
