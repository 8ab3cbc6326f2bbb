import pytest
import torch
from torch.testing import assert_close

from tailrace.kernels.interface.backend import Convolution, Decay, ForwardBatch
from tailrace.kernels.interface.experts import Expert, ExpertShape, Router
from tailrace.kernels.interface.state import NOWHERE, PagedKV, Recurrent, SequenceMetadata
from tests.kernels.native_backends import REFERENCE, every_dtype, every_isa, native, noise

SHAPE = PagedKV(heads=4, kv_heads=2, head_dim=10, scale=0.3)
TOKENS, HIDDEN, INNER, LAYERS, PAGES = 71, 40, 53, 3, 12

STEPS = [
    ForwardBatch([5], [SequenceMetadata(0, 1, [3])], [0]),
    ForwardBatch(list(range(40)), [SequenceMetadata(0, 40, [7, 1, 4])], []),
    ForwardBatch(
        [9, 8, 7, 6], [SequenceMetadata(1, 1, [3]), SequenceMetadata(40, 3, [7, 1, 4])], [0, 3]
    ),
    ForwardBatch(list(range(70)), [SequenceMetadata(0, 70, [0, 2, 5, 6, 8, 9])], list(range(70))),
    ForwardBatch([1, 2], [SequenceMetadata(43, 1, [7, 1, 4]), SequenceMetadata(2, 1, [3])], [0, 1]),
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
            x = output(inputs.plan.attend(q, k, v, cache))
            x = backend.add_rms_norm(x, residual, norm, 1e-5)
            x = backend.add_rms_norm(down(up(x)), residual, norm, 1e-5)
        return vocabulary.logits(backend.rms_norm(backend.select(x, inputs.rows), norm, 1e-5))

    return forward, [backend.allocate(SHAPE, PAGES) for _ in layers]


def hybrid_model(backend):
    """Uses every operation that `small_model` does not."""
    vocabulary, project = backend.vocabulary(noise(TOKENS, 12)), backend.linear(noise(40, 12) / 3)
    bank, router = backend.expert_bank(ExpertShape(12, 9), 3), Router(3, 2, normalize=True)
    for slot in range(3):
        gate, up, down = noise(3, 9, 12, seed=slot) / 3
        bank.load(slot, Expert(gate, up, down.T))
    convolution, decay = Convolution(noise(3, 1, 40) / 2), Decay(torch.ones(2), noise(2))
    table, axes = noise(80, 6).cos(), torch.tensor([2, 0, 1])
    states = [
        Recurrent.of_convolution(40, 3),
        Recurrent.of_delta_rule(2, 6, 6),
        PagedKV(2, 2, 6, scale=0.3, window=9, sinks=True),
    ]

    def forward(inputs, caches):
        x = vocabulary.embed(inputs.tokens, inputs.embeddings)
        mixed = inputs.plan.convolve(project(x), convolution, caches[0])
        q, k, v = mixed[:, :36].view(-1, 6, 6).split(2, dim=1)
        y = inputs.plan.delta_rule(q, k, v, mixed[:, 36:38], mixed[:, 38:], decay, caches[1])
        y = backend.mix_heads(backend.gate(y, v, "silu"), noise(2, 2))
        backend.rope(q, k, inputs.places, table, axes)
        x = backend.add(x, inputs.plan.attend(q, k, y, caches[2], noise(2)))
        x = backend.activate(backend.affine(x, noise(12), noise(12, seed=1)), "gelu")
        routing = backend.route(mixed[:, :4], router)
        x = backend.mix_experts(bank(x, routing.experts), routing)
        return vocabulary.logits(backend.select(x, inputs.rows))

    return forward, [backend.allocate(state, 4) for state in states]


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


@every_isa
def test_one_recording_serves_steps_with_and_without_images(isa):
    backend, places = native(isa), [place * 7 % 80 for place in range(90)]
    replay = backend.executor(*hybrid_model(backend), max_spans=2)
    reference = REFERENCE.executor(*hybrid_model(REFERENCE), max_spans=2)
    model = hybrid_model(backend)
    prompt = SequenceMetadata(0, 30, (), [2, 0], NOWHERE, 1)
    answer = SequenceMetadata(30, 1, (), [NOWHERE, 0], 1, 1)
    for step in [
        ForwardBatch(list(range(-5, 25)), [prompt], list(range(30)), places, noise(5, 12)),
        ForwardBatch([3, 4, 5], [answer, SequenceMetadata(0, 2, (), [1], NOWHERE, 0)], [0, 2]),
        ForwardBatch([-2], [SequenceMetadata(2, 1, (), [1], 0, 3)], [0], None, noise(12, 2).T),
    ]:
        logits = replay(step)
        assert torch.equal(logits, eagerly(backend, *model, step))
        assert_close(logits, reference(step), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("token", "page", "places", "embeddings", "message"),
    [
        (-3, 0, None, noise(2, 12), "embedding 2 is out of range"),
        (-1, 0, None, None, "token -1 is out of range"),
        (-1, 0, None, noise(2, 6), r"embeddings must be .*\[any, 12\]"),
        (0, 0, [0, 0], None, "3 places each"),
        (0, 0, [0, 0, 80], None, "position 80 is out of range"),
        (0, NOWHERE, None, None, "page -1 is out of range"),
    ],
)
def test_a_bad_image_or_window_is_named(token, page, places, embeddings, message):
    backend = native("portable")
    replay = backend.executor(*hybrid_model(backend), max_spans=1)
    with pytest.raises(ValueError, match=message):
        replay(
            ForwardBatch(
                [token], [SequenceMetadata(0, 1, (), [page], NOWHERE, 0)], [0], places, embeddings
            )
        )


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
        (ForwardBatch([TOKENS], [SequenceMetadata(0, 1, [0])], [0]), "token 71 is out of range"),
        (ForwardBatch([-1], [SequenceMetadata(0, 1, [0])], [0]), "token -1 is out of range"),
        (ForwardBatch([0], [SequenceMetadata(0, 1, [PAGES])], [0]), "page 12 is out of range"),
        (ForwardBatch([0], [SequenceMetadata(80, 1, [0] * 6)], [0]), "position 80 is out of range"),
        (ForwardBatch([0], [SequenceMetadata(0, 1, [0])], [1]), "row 1 is out of range"),
        (
            ForwardBatch([0], [SequenceMetadata(16, 1, [0])], [0]),
            "1 pages cannot hold 1 tokens after 16",
        ),
        (
            ForwardBatch([0, 0], [SequenceMetadata(0, 1, [0])], [0]),
            "has 2 tokens, but its spans have 1",
        ),
    ],
)
def test_a_bad_step_is_named_and_the_next_one_runs(step, message):
    backend = native("portable")
    replay = backend.executor(*small_model(backend, torch.float32), max_spans=2)
    expected = replay(STEPS[0]).clone()
    with pytest.raises(ValueError, match=message):
        replay(step)
    assert torch.equal(replay(STEPS[0]), expected)


def test_a_collective_sees_each_step_between_the_kernels():
    backend, table = native("portable"), noise(5, 4)
    vocabulary = backend.vocabulary(table)

    def forward(inputs, caches):
        turned = backend.blank(inputs.tokens)
        backend.collective(lambda out, tokens: out.copy_(4 - tokens), turned, inputs.tokens)
        x = backend.select(vocabulary.embed(turned), inputs.rows)
        backend.collective(torch.neg_, x)
        return vocabulary.logits(x)

    replay = backend.executor(forward, [], 1)
    for tokens, rows in (([1], [0]), ([0, 3, 2, 4] * 9, [1, 35]), ([2, 2], [])):
        expected = -table[4 - torch.tensor(tokens)][rows] @ table.T
        assert_close(
            replay(ForwardBatch(tokens, [SequenceMetadata(0, len(tokens), [])], rows)), expected
        )


def test_a_collective_that_takes_a_view_is_refused():
    backend = native("portable")
    vocabulary = backend.vocabulary(noise(5, 4))

    def forward(inputs, caches):
        x = backend.select(vocabulary.embed(inputs.tokens), inputs.rows)
        backend.collective(torch.neg_, x[:, :2])
        return vocabulary.logits(x)

    with pytest.raises(ValueError, match="whole activations"):
        backend.executor(forward, [], 1)
