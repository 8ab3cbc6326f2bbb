"""An indexer on the GPU back end: over the stand-ins, and on a real card."""

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import indexer
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.indexer import choose_entries
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import LatentKV, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tests.kernels.cuda import flashinfer_stand_in

CPU = torch.device("cpu")
REFERENCE = ReferenceBackend(CPU, torch.float32)
SMALL = {"heads": 3, "width": 8, "stride": 2, "count": 3, "steps": [(17, 2), (1, 1), (2, 9)]}


@pytest.fixture
def device(monkeypatch):
    return flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (3,), "PROMPT_SIZES": ()})


def choices(backend, heads, width, stride, count, steps):
    """Of each step's last tokens, for two sequences. Whole numbers make the scores exact."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(-2, 3, (997, heads + 2, width), generator=generator)
    table, pages = table.to(backend.device, backend.dtype), sum(map(sum, steps)) // 16 + 1
    cache = backend.allocate(LatentKV(0, width, 0, 1.0, stride=stride), 2 * pages)
    cache.data.fill_(torch.nan)

    def forward(inputs, caches):
        rows = table[inputs.tokens]
        inputs.plan.append_latent(rows[:, -1], None, cache)
        chosen = inputs.plan.choose_entries(rows[:, :heads], rows[:, -2, :heads], cache, count)
        return chosen[inputs.rows].float()

    execute, starts, results = backend.executor(forward, [cache], 2), [0, 0], []
    for lengths in steps:
        spans = [
            SequenceMetadata(starts[key], length, range(key, 2 * pages, 2)[::-1], key=key)
            for key, length in enumerate(lengths)
        ]
        tokens = [(sum(starts) + index) % len(table) for index in range(sum(lengths))]
        step = ForwardBatch(tokens, spans, list(range(len(tokens)))[-16:])
        results.append(execute(step).to(CPU, copy=True))
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]
    return torch.cat(results)


def test_kernels_choose_inside_a_padded_graph(device, monkeypatch):
    monkeypatch.setattr(indexer, "choose_entries", choose_entries)  # Not the stand-in's twin.
    monkeypatch.setattr(indexer, "_PROGRAMS", 12)
    actual = choices(FlashInferBackend(CPU, torch.float16, []), **SMALL)
    assert torch.equal(actual, choices(REFERENCE, **SMALL))
    assert device.replays == 1


def test_kernels_that_choose_wrongly_give_way_to_torch(device, monkeypatch):
    monkeypatch.setattr(indexer, "choose_entries", lambda q, *_: torch.zeros(len(q), 3).int())
    with capture_logs() as logs:
        actual = choices(FlashInferBackend(CPU, torch.float16, []), **SMALL)
    assert torch.equal(actual, choices(REFERENCE, **SMALL))
    assert [entry["kernel"] for entry in logs if "kernel" in entry] == ["indexer"]
    assert device.replays == 0


@pytest.mark.cuda
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("heads", "stride", "count"), [(64, 1, 2048), (32, 1, 2048), (64, 4, 512)])
def test_kernels_serve_the_published_sizes_on_a_card(heads, stride, count):
    sizes = heads, 128, stride, count, [(2000, 3)] * 5 + [(1, 1), (40, 5), (2, 1)]
    with capture_logs() as logs:
        actual = choices(FlashInferBackend(torch.device("cuda", 0), torch.bfloat16, []), *sizes)
    assert not [entry for entry in logs if entry.get("kernel") == "indexer"]
    assert torch.equal(actual, choices(REFERENCE, *sizes))
