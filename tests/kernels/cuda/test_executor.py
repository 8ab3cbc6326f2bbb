"""Steps of every mix through the graphs, on a model that is nothing but attention."""

import random
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import executor, graphs, page_tables
from tailrace.kernels.cuda.attention import AttentionOptions
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.sampling import NO_TOKEN
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda import flashinfer_stand_in

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
FULL = PagedKV(heads=4, kv_heads=2, head_dim=64, scale=0.125)
WINDOWED = replace(FULL, window=21, sinks=True)
SEQUENCES, PAGES, VOCABULARY = 4, 24, 50  # Each sequence has so many pages.
POISON = VOCABULARY  # A token whose keys and values are NaN.
SIZES = {"BATCH_SIZES": (1, 4, 16, 48), "PROMPT_SIZES": (64, 128)}


@pytest.fixture
def stand_in(monkeypatch):
    return flashinfer_stand_in.install(monkeypatch, SIZES)


@pytest.fixture(params=["stand_in", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    request.getfixturevalue("stand_in")
    return CPU


class Model:
    """Each layer's queries depend on the layer before, and the first's on tokens and places."""

    def __init__(self, backend, shapes):
        table = torch.randn(VOCABULARY + 1, 8, 64, generator=torch.Generator().manual_seed(0))
        table[POISON] = torch.nan
        self.table = table.half().to(backend.device, backend.dtype)
        self.sinks = torch.linspace(-1, 3, 4, device=backend.device)
        self.caches = [backend.allocate(shape, SEQUENCES * PAGES) for shape in shapes]
        for cache in self.caches:
            cache.data.fill_(torch.nan)
        self.passes = 0
        self.execute = backend.executor(self.forward, self.caches, SEQUENCES)
        self.passes = 0

    def forward(self, inputs, caches):
        self.passes += 1
        q, k, v = self.table[inputs.tokens].split([4, 2, 2], dim=1)
        q = q + self.table[(inputs.positions + inputs.places[:, 1]) % VOCABULARY, :4]
        for cache in caches:
            sinks = self.sinks if cache.shape.sinks else None
            q = (q + inputs.plan.attend(q, k, v, cache, sinks).view(q.shape)) / 2
        return q[inputs.rows].flatten(1).float()


def span_of(key, start, length):
    pages = list(range(key, SEQUENCES * PAGES, SEQUENCES))
    return SequenceMetadata(start, length, pages, pages, key=key)


def step_of(*spans, token=1):
    tokens = [token] * sum(span.length for span in spans)
    return ForwardBatch(tokens, list(spans), [len(tokens) - 1])


def random_steps(seed, count):
    """Decodes, drafts of which some tokens are refused, and prompts, in any order."""
    rng, starts = random.Random(seed), [0] * SEQUENCES
    for _ in range(count):
        spans = []
        for key in rng.sample(range(SEQUENCES), rng.randint(1, SEQUENCES)):
            length = rng.choice([1, 1, 1, 1, 2, 5, 11] + [32, 33, 41] * (len(spans) < 2))
            spans.append(span_of(key, starts[key], length))
            starts[key] += rng.choice([1, length, length])
        total = sum(span.length for span in spans)
        tokens = rng.choices(range(VOCABULARY), k=total)
        step = ForwardBatch(tokens, spans, sorted(rng.sample(range(total), min(total, 9)))[1:])
        if rng.random() < 0.3:
            step.places = rng.choices(range(99), k=3 * total)
        step.sampled = torch.tensor([NO_TOKEN, *rng.choices(range(VOCABULARY), k=3)])
        for at in rng.sample(range(total), min(total, rng.randint(0, 3))):
            tokens[at], step.pending[at] = 0, rng.randrange(4)
        yield step


def check(backend, shapes, steps):
    """Runs the steps back to back, then beside the reference. Returns the passes with no graph."""
    in_fp8 = backend.page_dtype == torch.float8_e4m3fn
    tolerance = 0.08 if in_fp8 else 0.02  # A card may round to the next code of FP8.
    ours = Model(backend, shapes)
    theirs = Model(
        ReferenceBackend(CPU, torch.float32, backend.page_dtype if in_fp8 else None), shapes
    )
    moved = [replace(x, sampled=x.sampled.to(backend.device)) if x.pending else x for x in steps]
    results = [ours.execute(step).clone() for step in moved]
    for step, actual in zip(steps, results, strict=True):
        expected = theirs.execute(step)
        torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=0, equal_nan=True)
    for a, b in zip(ours.caches, theirs.caches, strict=True):
        torch.testing.assert_close(
            a.data[:-1].cpu().float(), b.data.float(), atol=0.01, rtol=in_fp8 / 7, equal_nan=True
        )
    return ours.passes


@pytest.mark.parametrize(
    ("page_dtype", "options"),
    [
        (None, {}),
        (None, {"fa3_fill": 0}),
        (None, {"short_rows": False, "kept_tables": False}),
        (torch.float8_e4m3fn, {}),
    ],
)
def test_any_mix_of_spans_is_replayed_and_equals_the_reference(device, page_dtype, options):
    shapes = [FULL, FULL] if page_dtype else [FULL, WINDOWED, FULL]
    with capture_logs() as logs:
        backend = FlashInferBackend(device, torch.float16, shapes, page_dtype)
    assert not [entry for entry in logs if "reason" in entry]
    backend.options = replace(backend.options, **options)
    assert check(backend, shapes, list(random_steps(len(options), 14))) == 0


def test_steps_that_no_graph_holds_run_eagerly_among_those_that_one_does(stand_in, monkeypatch):
    monkeypatch.setattr(executor, "MAX_TABLE_PAGES", 14)
    steps = [
        step_of(span_of(0, 0, 140), span_of(1, 0, 3)),  # Too many tokens.
        step_of(span_of(0, 140, 1), span_of(1, 3, 1)),
        replace(step_of(span_of(2, 0, 99)), rows=list(range(99))),  # Too many rows.
        step_of(span_of(0, 141, 1), span_of(2, 99, 1)),  # Too many pages.
        step_of(span_of(0, 142, 1)),
    ]
    steps[3].pending, steps[3].sampled = {1: 0}, torch.tensor([7])
    assert check(FlashInferBackend(CPU, torch.float16, []), [FULL], steps) == 3
    assert stand_in.replays == 2


def test_nan_stays_with_its_sequence(device):
    steps = [
        step_of(span_of(0, 0, 9), span_of(1, 0, 40), token=POISON),
        step_of(span_of(2, 0, 35)),
        step_of(span_of(0, 9, 3), span_of(1, 40, 1)),
        step_of(span_of(0, 12, 1), span_of(2, 35, 2)),
    ]
    ours = Model(FlashInferBackend(device, torch.float16, []), [FULL, WINDOWED])
    finite = [bool(ours.execute(step).isfinite().all()) for step in steps]
    assert finite == [False, True, False, True]


def test_short_spans_are_one_graph_and_a_prompt_adds_two_calls_a_layer(stand_in):
    model = Model(FlashInferBackend(CPU, torch.float16, []), [FULL] * 3)
    model.execute(step_of(span_of(0, 0, 32), span_of(1, 0, 1), span_of(2, 0, 5)))
    assert stand_in.replays == 1
    stand_in.attention.clear()
    model.execute(step_of(span_of(3, 0, 50), span_of(1, 1, 1)))
    assert stand_in.replays == 1 + 4
    assert len(stand_in.attention) == 3
    assert model.passes == 0


@pytest.mark.parametrize(
    ("capability", "length", "kernels"),
    [((9, 0), 129, "fa3"), ((9, 0), 40, "fa2"), ((8, 0), 129, "fa2")],
)
def test_prompts_that_fill_a_hopper_card_take_fa3(stand_in, capability, length, kernels):
    stand_in.capability, stand_in.sms = capability, 8
    model = Model(FlashInferBackend(CPU, torch.float16, [FULL]), [FULL])
    model.execute(step_of(span_of(0, 0, 1), span_of(1, 0, length)))
    assert stand_in.attention[-1] == kernels


def spoil_attention(monkeypatch, applies):
    run = flashinfer_stand_in.Prefill.run

    def spoilt(self, q, cache, **options):
        run(self, q * 0 if applies(self) else q, cache, **options)

    monkeypatch.setattr(flashinfer_stand_in.Prefill, "run", spoilt)


@pytest.mark.parametrize(
    ("path", "spoil"),
    [
        ("fa3", lambda patch: spoil_attention(patch, lambda x: x.options.backend == "fa3")),
        ("short_rows", lambda patch: patch.setattr(flashinfer_stand_in, "decode", lambda *_: None)),
        ("kept_tables", lambda patch: patch.setattr(page_tables, "splice", lambda *_: None)),
        ("graphs", lambda patch: patch.setattr(graphs, "borrowed", torch.zeros_like)),
    ],
)
def test_path_that_differs_at_start_gives_way(stand_in, monkeypatch, path, spoil):
    spoil(monkeypatch)
    with capture_logs() as logs:
        backend = FlashInferBackend(CPU, torch.float16, [FULL])
    assert logs[-1]["kernel"] == path
    assert backend.options == replace(
        AttentionOptions(fa3=frozenset([FULL])), **{path: getattr(backend.options, path)}
    )
    assert not getattr(backend.options, path)
    check(backend, [FULL], list(random_steps(0, 3)))


def test_ranks_pad_alike_when_one_has_lost_a_path(stand_in):
    def sizes(short_rows, votes):
        backend, seen = FlashInferBackend(CPU, torch.float16, []), []
        backend.options = replace(backend.options, short_rows=short_rows)

        def forward(inputs, caches):
            seen.append((len(inputs.tokens), len(inputs.rows), inputs.plan.pieces is None))
            return inputs.tokens[:, None].float()

        backend.executor(forward, [backend.allocate(FULL, 1)], 2, lambda yes: next(votes, yes))
        return seen

    assert sizes(True, iter([True, False])) == sizes(False, iter([])) != sizes(True, iter([]))
