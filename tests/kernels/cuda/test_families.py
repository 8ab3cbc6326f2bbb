"""Whole models on the GPU back end: over the stand-in and the interpreter, and on a real card."""

from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda.attention import PlannedImages
from tailrace.kernels.cuda.backend import FlashInferBackend, FlashInferUnavailable
from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, PagedKV, Recurrent, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import expected_logits, our_logits, random_tokens

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
# The interpreter is slow, and these use every Triton kernel of a forward pass between them.
INTERPRETED = ["glm_moe_dsa", "nemotron_h", "qwen3_5_moe_text", "gpt_oss", "gemma4_text"]
FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "qwen3_next", "qwen3_5_text", "zaya"]
FAMILIES += ["nemotron-nas", "gemma3_text", "gemma4_unified_text"]
FAMILIES += ["glm4_moe", "minimax_m2", "qwen3_vl", "qwen3_vl_moe"]
FAMILIES += ["deepseek_v32"]
CHANGES = {
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 2, "mamba_head_dim": 16},
    "gemma3_text": {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma4_text": {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "global_head_dim": 128}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "gemma4_unified_text": {"head_dim": 256, "global_head_dim": 512},
    "qwen3_5_moe_text": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_value_head_dim": 16,
    },
}


def cases(interpreted):
    real = [pytest.param("cuda", name, marks=pytest.mark.cuda) for name in INTERPRETED + FAMILIES]
    return pytest.mark.parametrize(("place", "family"), [*real, *(("cpu", n) for n in interpreted)])


@pytest.fixture
def backend(place, monkeypatch):
    if place == "cpu":
        flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (1,), "PROMPT_SIZES": (28,)})
    return FusedBackend(CPU if place == "cpu" else torch.device("cuda", 0), torch.float16, [])


@pytest.fixture
def folder(tmp_path, family):
    return tiny_checkpoint(tmp_path, family, **{"head_dim": 64} | CHANGES.get(family, {}))


@cases(INTERPRETED)
def test_family_equals_the_reference_and_is_captured(backend, folder):
    sequences = random_tokens(*((28,) if backend.device == CPU else (70, 21, 45)))
    chunks = (26, 1, 1) if backend.device == CPU else (19, 1, 1, 1, 1, 1, 1)
    with capture_logs() as logs:
        actual = torch.cat(our_logits(folder, backend, sequences, chunks))
    assert not [entry for entry in logs if "graphs" in entry["event"]]
    reference = ReferenceBackend(CPU, torch.float32)
    errors = (
        (actual - torch.cat(our_logits(folder, reference, sequences, chunks))).abs().amax(dim=1)
    )
    # Rounding may turn a close choice of experts, and with it a few rows.
    assert errors.quantile(0.8) < 0.15
    assert actual.isfinite().all()


@cases(["qwen3_5_moe_text"])
def test_graph_equals_an_eager_step_and_padding_touches_no_live_state(backend, folder, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.cuda.graphs.BATCH_SIZES", (4,))
    monkeypatch.setattr("tailrace.kernels.cuda.graphs.PROMPT_SIZES", (8,))
    model = load_model(Checkpoint.open(str(folder)), backend, 64)
    counts = [
        3 if isinstance(shape, Recurrent) else 4 if shape.window is None else 2
        for shape in model.state
    ]
    ours, theirs = (list(map(backend.allocate, model.state, counts)) for _ in range(2))
    for cache in ours + theirs:
        cache.data.fill_(torch.nan)
    execute = backend.executor(model.forward, ours, 4)
    for step in (
        ForwardBatch(
            [5, 6],
            [
                SequenceMetadata(0, 1, [3], [1], NOWHERE, 2),
                SequenceMetadata(0, 1, [0], [0], NOWHERE, 0),
            ],
            [0, 1],
        ),
        ForwardBatch(
            [7, 8],
            [SequenceMetadata(1, 1, [0], [0], 0, 1), SequenceMetadata(1, 1, [3], [1], 2, 2)],
            [1],
            [9, 3, 40] * 2,
        ),
        ForwardBatch([9, 10, 11], [SequenceMetadata(2, 3, [0], [0], 1, 0)], [0, 2]),
        ForwardBatch(
            [1, 2, 3, 4, 5],
            [SequenceMetadata(2, 4, [3], [1], 2, 1), SequenceMetadata(5, 1, [0], [0], 0, 0)],
            [3, 4],
        ),
    ):
        expected = model.forward(backend.inputs(step, theirs), theirs)
        torch.testing.assert_close(execute(step), expected, atol=0.05, rtol=0)
        for a, b in zip(ours, theirs, strict=True):
            torch.testing.assert_close(a.data[:-1], b.data[:-1], atol=0.05, rtol=0, equal_nan=True)


@pytest.mark.cuda
@pytest.mark.parametrize(("place", "family"), [("cuda", "qwen3_moe")])
def test_experts_read_on_demand_equal_resident_ones(backend, folder):
    sequences, expert_bytes = random_tokens(70, 21, 45), 3 * 64 * 32 * 2
    backend.options = replace(backend.options, graphs=False)  # Those on demand have none.
    resident, on_demand = (
        our_logits(folder, backend, sequences, chunks=(19, 7), expert_cache=size)
        for size in (None, 4 * expert_bytes)
    )
    torch.testing.assert_close(on_demand, resident, atol=0, rtol=0)


@pytest.mark.cuda
def test_family_with_no_native_file_equals_transformers(tmp_path):
    folder, sequences = tiny_checkpoint(tmp_path, "olmo2"), random_tokens(40, 21)
    actual = our_logits(folder, ReferenceBackend(torch.device("cuda", 0), torch.float32), sequences)
    torch.testing.assert_close(actual, expected_logits(folder, sequences), atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("head_dim", "window"), [(256, None), (256, 40), (256, 300), (512, None)])
def test_tokens_of_an_image_see_all_of_it(backend, head_dim, window):
    shape = PagedKV(4, 2, head_dim, head_dim**-0.5, window, bidirectional=True)
    qkv = torch.randn(401, 8, head_dim, generator=torch.Generator().manual_seed(0))
    first, second = list(range(25, 0, -1)), [0]
    # Two images in a prompt that has a past, and then a short span, which begins with a third.
    tokens = [1] * 3 + [-1] * 280 + [1] + [-1] * 5 + [-1] * 4 + [1]
    spans = [SequenceMetadata(100, 289, first, first), SequenceMetadata(0, 5, second, second)]
    steps = [
        ForwardBatch([1] * 100, [SequenceMetadata(0, 100, first, first)], [0]),
        ForwardBatch(tokens, spans, list(range(len(tokens))), embeddings=torch.ones(1, 1)),
    ]

    def attended(backend):
        table = qkv.to(backend.device, backend.dtype)

        def forward(inputs, caches):
            q, k, v = table[inputs.positions].split([4, 2, 2], dim=1)
            return inputs.plan.attend(q, k, v, caches[0])[inputs.rows].float()

        cache = backend.allocate(shape, 26)
        cache.data.fill_(torch.nan)
        execute = backend.executor(forward, [cache], 2)
        return [execute(step).cpu() for step in steps][-1]

    expected = attended(ReferenceBackend(CPU, torch.float32))
    torch.testing.assert_close(attended(backend), expected, atol=0.02, rtol=0)


def test_kernels_that_keep_an_image_causal_are_refused_at_start(monkeypatch):
    flashinfer_stand_in.install(monkeypatch)
    shapes = [PagedKV(2, 1, 64, 0.125, 24, bidirectional=True)]
    assert FlashInferBackend(CPU, torch.float16, shapes).options.graphs
    monkeypatch.setattr(PlannedImages, "run", lambda *operands: None)
    with pytest.raises(FlashInferUnavailable, match="differs from the reference"):
        FlashInferBackend(CPU, torch.float16, shapes)


def test_step_with_embeddings_is_not_replayed(monkeypatch):
    flashinfer_stand_in.install(monkeypatch)
    backend = FusedBackend(CPU, torch.float16, [])
    table = backend.vocabulary(torch.zeros(4, 8))

    def forward(inputs, caches):
        return table.embed(inputs.tokens, inputs.embeddings)

    execute = backend.executor(forward, [backend.allocate(PagedKV(1, 1, 64, 1.0), 1)], 1)
    assert execute(
        ForwardBatch([-1], [SequenceMetadata(0, 1, [0])], [0], embeddings=torch.ones(1, 8))
    ).all()
