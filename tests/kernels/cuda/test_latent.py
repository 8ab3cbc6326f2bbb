"""Latent attention on the GPU back end: over the stand-ins, and on a real card."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from structlog.testing import capture_logs
from torch.testing import assert_close

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import mla
from tailrace.kernels.cuda.attention import MlaPath
from tailrace.kernels.cuda.backend import FlashInferBackend, FlashInferUnavailable
from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import Entries, LatentKV, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tests.kernels.cuda import flashinfer_stand_in
from tests.kernels.latent import Case, Source, attend, tokens_of
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import expected_logits, our_logits, random_tokens

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
REFERENCE = ReferenceBackend(CPU, torch.float32)
SMALL = LatentKV(3, 256, 64, 0.09, expanded=(64, 128))
DEEPSEEK = LatentKV(128, 512, 64, 0.07, expanded=(128, 128))
SIZES = {"BATCH_SIZES": (1, 4, 32), "PROMPT_SIZES": (128,)}


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of the time.
    return flashinfer_stand_in.install(monkeypatch, SIZES)


def half(*shapes, place=CPU):
    return FlashInferBackend(place, torch.bfloat16, shapes)


def unprobed(shape, path):
    backend = half()
    backend.options = replace(backend.options, mla={shape: path} if path else {})
    return backend


def by_heads(backend, shape, steps, *, graphs=True, spoilt=None):
    """Each step lists a number of new tokens for each sequence. That one `spoilt` is all NaN."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size, gain=1):
        values = torch.randn(size, generator=generator).mul(gain).bfloat16()
        return values.to(backend.device, backend.dtype)

    key, count = shape.expanded[0], len(steps[0])
    matrices = (
        noise(shape.heads, x, shape.latent, gain=shape.latent**-0.5) for x in shape.expanded
    )
    heads = backend.latent_attention(shape, *matrices)
    queries, entries = noise(38, shape.heads, key + shape.rope), noise(38, shape.width)
    entries[37] = torch.nan
    cache = backend.allocate(shape, 16 * count)
    cache.data.fill_(torch.nan)

    def forward(inputs, caches):
        inputs.plan.append_latent(*entries[inputs.tokens].tensor_split([shape.latent], 1), cache)
        q = queries[inputs.tokens].tensor_split([key], 2)
        return heads(*q, inputs.plan, Entries(cache))[inputs.rows].float()

    def eager(step):
        return forward(backend.inputs(step, [cache]), [cache])

    execute = backend.executor(forward, [cache], count) if graphs else eager
    starts, results = [0] * count, []
    for step in steps:
        spans, tokens, rows = [], [], []
        for i, new in enumerate(step):
            if new:
                pages = list(range(i, 16 * count, count))[::-1]
                spans.append(SequenceMetadata(starts[i], new, pages, key=i))
                tokens += [37 if i == spoilt else (5 * i + starts[i] + j) % 37 for j in range(new)]
                rows += range(len(tokens))[-min(new, 9) :]
                starts[i] += new
        results.append(execute(ForwardBatch(tokens, spans, rows)).cpu().clone())
    return torch.cat(results)


STEPS = [(70, 2, 40), (1, 1, 1), (1, 0, 0), (9, 17, 1), (33, 1, 0), (1, 90, 60), (1, 1, 1)]


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize(
    ("path", "kernels"),
    [
        (MlaPath("fa3", expands=True), {"fa3 mla", "fa3 ragged"}),
        (MlaPath("fa2", expands=False), {"fa2 mla"}),
        (None, set()),
    ],
)
def test_each_path_equals_the_reference(device, path, kernels, graphs):
    actual = by_heads(unprobed(SMALL, path), SMALL, STEPS, graphs=graphs)
    assert_close(actual, by_heads(REFERENCE, SMALL, STEPS), atol=0.04, rtol=0)
    assert set(device.attention) == kernels


@pytest.mark.parametrize("heads", [20, 128])
def test_decodes_and_drafts_are_one_graph_whatever_the_heads(device, heads):
    """Twenty do not divide FlashInfer's tiles, and 128 make its grid depend on the batch."""
    shape = LatentKV(heads, 128, 64, 0.1, expanded=(8, 8))
    steps = [(28, 1), (30, 0), (9, 3), (1, 0), (1, 1)]
    backend = unprobed(shape, MlaPath("fa3", expands=False))
    with mock.patch.object(mla.Absorbed, "run", autospec=True, side_effect=mla.Absorbed.run) as run:
        by_heads(backend, shape, [(1, 1)])
        at_start, before = run.call_count, device.replays
        actual = by_heads(backend, shape, steps)
        assert (run.call_count, device.replays - before) == (2 * at_start, len(steps))
    assert_close(actual, by_heads(REFERENCE, shape, steps), atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("steps", "room", "kernels"),
    [
        ([(100,)], 2**20, ["ragged"]),
        ([(100,)], 100 * 2 * (320 + 256), ["ragged"] * 3),
        ([(100,)], 100 * 2 * (320 + 255), ["mla"]),
        ([(150,), (40,)], 2**20, ["ragged", "mla"]),
    ],
    ids=["all heads", "one head at a time", "no room", "few tokens after many"],
)
def test_a_prompt_is_expanded_where_that_is_cheaper(device, monkeypatch, steps, room, kernels):
    monkeypatch.setattr("tailrace.kernels.cuda.attention._EXPANSION_BYTES", room)
    actual = by_heads(unprobed(SMALL, MlaPath("fa2", expands=True)), SMALL, steps, graphs=False)
    assert_close(actual, by_heads(REFERENCE, SMALL, steps), atol=0.04, rtol=0)
    assert device.attention == [f"fa2 {name}" for name in kernels]


def test_nan_stays_with_its_sequence_among_expanded_prompts(device):
    backend = unprobed(SMALL, MlaPath("fa3", expands=True))
    results = by_heads(backend, SMALL, [(50, 50)], graphs=False, spoilt=1)
    assert device.attention == ["fa3 ragged"]
    assert results.isnan().any(1).tolist() == [False] * 9 + [True] * 9


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
def test_a_step_too_large_for_one_plan_takes_several(device, monkeypatch, graphs):
    monkeypatch.setattr(mla, "_MOST_QUERIES", 4 * 25)
    backend, steps = unprobed(SMALL, MlaPath("fa3", expands=False)), [(30, 21, 40, 35)]
    actual = by_heads(backend, SMALL, steps, graphs=graphs)
    assert_close(actual, by_heads(REFERENCE, SMALL, steps), atol=0.04, rtol=0)
    assert set(device.attention) == {"fa3 mla"}
    assert graphs or len(device.attention) == 3 + 3  # For the short spans, and for the prompts.


@pytest.mark.parametrize(
    ("broken", "path"),
    [
        ([], MlaPath("fa3", expands=True)),
        ([mla.Expanded], MlaPath("fa3", expands=False)),
        ([mla.Absorbed], None),
    ],
)
def test_a_path_that_differs_at_start_gives_way(device, monkeypatch, broken, path):
    for kind in broken:
        monkeypatch.setattr(kind, "run", lambda self, *operands: operands[-1][self.tokens].zero_())
    assert half(SMALL).options.mla.get(SMALL) == path


def test_a_card_on_which_no_path_is_right_is_refused(device, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.cuda.executor.attend_latent", lambda *x: x[-2].zero_())
    with pytest.raises(FlashInferUnavailable, match="No kernel for latent attention"):
        half(LatentKV(2, 16, 8, 0.2))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("second", [Source(stride=4, chosen=9), Source(stride=32)])
def test_windows_strides_and_lists_find_their_pages(request, place, second):
    if place == "cpu":
        request.getfixturevalue("device")
    case = Case(LatentKV(2, 16, 0, 0.3), (Source(window=20), second), sinks=True)
    shapes = [replace(case.shape, window=x.window, stride=x.stride) for x in case.sources]
    backend = half(*shapes, place=CPU if place == "cpu" else torch.device("cuda", 0))
    inputs = tokens_of(case, map(sum, zip(*STEPS, strict=True)), torch.bfloat16)
    actual = attend(backend, case, inputs, STEPS, activations=torch.bfloat16, executor=True)
    assert_close(actual, attend(REFERENCE, case, inputs, STEPS), atol=0.04, rtol=0)


def test_a_page_takes_the_bytes_of_its_entries(device):
    backend = half()
    assert backend.page_bytes(DEEPSEEK) == backend.page_size * (512 + 64) * 2
    scratch = 1
    assert backend.allocate(DEEPSEEK, 3).data.nbytes == (3 + scratch) * backend.page_bytes(DEEPSEEK)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_deepseek_v3_equals_transformers_in_graphs(monkeypatch, tmp_path, place):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    sizes |= {"v_head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    if place == "cpu":  # The interpreter is slow, and other families run the experts.
        flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (1,), "PROMPT_SIZES": (36,)})
        sizes["num_hidden_layers"] = 1
    else:
        sizes["kv_lora_rank"] = 512
    folder, sequences = tiny_checkpoint(tmp_path, "deepseek_v3", **sizes), random_tokens(36)
    shapes = Checkpoint.open(str(folder)).shapes
    card = CPU if place == "cpu" else torch.device("cuda", 0)
    backend = FusedBackend(card, torch.float16 if place == "cpu" else torch.bfloat16, shapes)
    with capture_logs() as logs:
        [actual] = our_logits(folder, backend, sequences, (34, 1, 1))
    assert list(backend.options.mla) == shapes[:1]
    assert not [entry for entry in logs if "reason" in entry]
    errors = (actual - expected_logits(folder, sequences)[0]).abs().amax(dim=1)
    assert errors.quantile(0.8) < (0.1 if place == "cpu" else 0.8)


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [128, 20])
def test_flashinfer_serves_deepseeks_sizes_on_a_card(heads):
    shape = replace(DEEPSEEK, heads=heads)
    backend = half(shape, place=torch.device("cuda", 0))
    assert backend.options.mla[shape].expands
    assert_close(
        by_heads(backend, shape, STEPS), by_heads(REFERENCE, shape, STEPS), atol=0.05, rtol=0
    )
