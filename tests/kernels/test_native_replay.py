import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface import Step
from tailrace.kernels.state import PagedKV, Span
from tests.kernels.native_backends import REFERENCE, every_dtype, every_isa, native, noise

SHAPE = PagedKV(heads=4, kv_heads=2, head_dim=10, scale=0.3)
TOKENS, HIDDEN, INNER, LAYERS, PAGES = 71, 40, 53, 3, 12

STEPS = [
    Step([5], [Span(0, 1, [3])], [0]),
    Step(list(range(40)), [Span(0, 40, [7, 1, 4])], []),
    Step([9, 8, 7, 6], [Span(1, 1, [3]), Span(40, 3, [7, 1, 4])], [0, 3]),
    Step(list(range(70)), [Span(0, 70, [0, 2, 5, 6, 8, 9])], list(range(70))),
    Step([1, 2], [Span(43, 1, [7, 1, 4]), Span(2, 1, [3])], [0, 1]),
]


def small_model(backend, dtype):
    seeds = iter(range(1000))

    def weight(*shape):
        return (noise(*shape, seed=next(seeds), dtype=dtype) / 8).to(backend.dtype)

    vocabulary, table = backend.vocabulary(weight(TOKENS, HIDDEN)), noise(80, 10).cos()
    norm, head_norm = weight(HIDDEN) * 8, weight(10) * 8
    layers = [
        (
            backend.linear(weight(80, HIDDEN), weight(80)),
            backend.linear(weight(HIDDEN, 40)),
            backend.gated_linear(weight(INNER, HIDDEN), weight(INNER, HIDDEN)),
            backend.linear(weight(HIDDEN, INNER)),
        )
        for _ in range(LAYERS)
    ]

    def forward(inputs, caches):
        residual = vocabulary.embed(inputs.tokens)
        x = backend.rms_norm(residual, norm, 1e-5)
        for (qkv, output, up, down), cache in zip(layers, caches, strict=True):
            q, k, v = qkv(x).view(-1, 8, 10).split([4, 2, 2], dim=1)
            k = backend.rms_norm(k, head_norm, 1e-5)
            backend.rope(q, k, inputs.positions, table)
            x = output(inputs.plan.run(q, k, v, cache))
            x = backend.add_rms_norm(x, residual, norm, 1e-5)
            x = backend.add_rms_norm(down(up(x)), residual, norm, 1e-5)
        return vocabulary.logits(backend.rms_norm(backend.select(x, inputs.rows), norm, 1e-5))

    return forward, [backend.allocate(SHAPE, PAGES) for _ in layers]


def eagerly(backend, forward, caches, step):
    return forward(backend.inputs(step, caches), caches)


@every_isa
@every_dtype
def test_replay_equals_eager_calls_and_matches_the_reference(isa, dtype):
    backend = native(isa, dtype)
    replay = backend.executor(*small_model(backend, dtype), max_spans=2)
    reference = REFERENCE.executor(*small_model(REFERENCE, dtype), max_spans=2)
    model = small_model(backend, dtype)
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    for step in STEPS:
        logits = replay(step)
        assert torch.equal(logits, eagerly(backend, *model, step))
        assert_close(logits, reference(step), atol=tolerance, rtol=0)
        logits.fill_(torch.nan)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_the_model_runs_once_and_recording_writes_no_page(mode):
    backend, runs = native("portable"), []
    with mode():
        forward, caches = small_model(backend, torch.float32)
        replay = backend.executor(lambda *args: runs.append(1) or forward(*args), caches, 2)
        assert not any(cache.data.any() for cache in caches)
        assert [len(replay(step)) for step in STEPS] == [len(step.rows) for step in STEPS]
    assert len(runs) == 1


@pytest.mark.parametrize(
    "meddle",
    [lambda x: x * 2, lambda x: x.mul_(2), lambda x: x[1:], lambda x: x[:1].expand(len(x), -1)],
    ids=["arithmetic", "in place", "some rows", "one row repeated"],
)
def test_a_model_that_does_more_than_take_views_is_refused(meddle):
    backend = native("portable")
    vocabulary = backend.vocabulary(noise(5, 4))

    @torch.inference_mode()
    def forward(inputs, caches):
        x = meddle(vocabulary.embed(inputs.tokens))
        return vocabulary.logits(backend.select(x, inputs.rows))

    with pytest.raises(ValueError, match="may only take views"):
        backend.executor(forward, [], 1)
    assert torch.equal(vocabulary.embed(torch.arange(5)), noise(5, 4))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Step([TOKENS], [Span(0, 1, [0])], [0]), "token 71 is out of range"),
        (Step([-1], [Span(0, 1, [0])], [0]), "token -1 is out of range"),
        (Step([0], [Span(0, 1, [PAGES])], [0]), "page 12 is out of range"),
        (Step([0], [Span(80, 1, [0] * 6)], [0]), "position 80 is out of range"),
        (Step([0], [Span(0, 1, [0])], [1]), "row 1 is out of range"),
        (Step([0], [Span(16, 1, [0])], [0]), "1 pages cannot hold 1 tokens after 16"),
        (Step([0, 0], [Span(0, 1, [0])], [0]), "has 2 tokens, but its spans have 1"),
    ],
)
def test_a_bad_step_is_named_and_the_next_one_runs(step, message):
    backend = native("portable")
    replay = backend.executor(*small_model(backend, torch.float32), max_spans=2)
    expected = replay(STEPS[0]).clone()
    with pytest.raises(ValueError, match=message):
        replay(step)
    assert torch.equal(replay(STEPS[0]), expected)
