import os
import shutil

import pytest
import torch
from structlog.testing import capture_logs

from tailrace.kernels.interface.experts import NO_EXPERT, ExpertShape
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.build import build_engine
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.experts.cache import ExpertCache
from tailrace.worker.models.experts.stored import StoredExperts
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.weights.reader import MatrixReader, Weights
from tailrace.worker.utils import devices
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.engine.support import finish, sequence
from tests.worker.models.running import cpu_backend, edit_weights, our_logits, random_tokens

SEQUENCES = random_tokens(40, 3, 25)
SHAPE = ExpertShape(hidden=64, inner=32)
EXPERT_BYTES = 3 * 64 * 32 * 4


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = ("qwen3_moe", "gpt_oss", "zaya")
    return {name: tiny_checkpoint(tmp_path_factory.mktemp(name), name) for name in families}


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders["qwen3_moe"], tmp_path / "copy")


def load(folder, expert_cache):
    return load_model(Checkpoint.open(str(folder)), cpu_backend("reference"), 16, expert_cache)


class Cached:
    """A cache over two layers of eight experts, whose every answer is checked."""

    def __init__(self, folder, slots, kernels="reference"):
        backend = cpu_backend(kernels)
        matrices = MatrixReader(Weights.open(folder), backend)
        self.layers = [
            StoredExperts(matrices, f"model.layers.{layer}.mlp.experts", SHAPE, 8)
            for layer in (0, 1)
        ]
        self.cache = ExpertCache(backend, self.layers, slots)
        self.banks = [backend.expert_bank(SHAPE, 8) for _ in self.layers]
        for bank, layer in zip(self.banks, self.layers, strict=True):
            for index in range(8):
                bank.load(index, layer.read(index))

    def run(self, layer, *experts):
        """Returns the hits and the misses."""
        before = self.cache.counters()
        x = torch.randn(len(experts), 64, generator=torch.Generator().manual_seed(0))
        picks = torch.tensor(experts, dtype=torch.int32)[:, None]
        used = picks != NO_EXPERT
        assert torch.equal(self.cache.run(layer, x, picks)[used], self.banks[layer](x, picks)[used])
        hits, misses, copied = (now - before[key] for key, now in self.cache.counters().items())
        assert copied >= misses * EXPERT_BYTES
        return hits, misses


@pytest.mark.parametrize("kernels", ["reference", "native"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "zaya"])
def test_logits_are_identical_with_a_cache(folders, family, dtype, kernels):
    backend = cpu_backend(kernels, dtype)
    expected = our_logits(folders[family], backend, SEQUENCES)
    with capture_logs() as logs:
        actual = our_logits(folders[family], backend, SEQUENCES, expert_cache=4 * EXPERT_BYTES)
    assert [log["cached"] <= 8 for log in logs] == [True]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_least_recently_used_expert_goes(folder):
    cached = Cached(folder, slots=3)
    assert cached.run(0, 5, 6, 7, 7) == (0, 3)
    assert cached.run(0, 5) == (1, 0)
    assert cached.run(1, 5) == (0, 1)
    assert cached.run(0, 5, 7) == (2, 0)
    assert cached.run(0, 6) == (0, 1)


@pytest.mark.parametrize("kernels", ["reference", "native"])
@pytest.mark.parametrize("slots", [1, 3])
def test_step_that_needs_more_than_fit_uses_the_resident_ones_first(folder, slots, kernels):
    cached = Cached(folder, slots, kernels)
    cached.run(1, *range(8 - slots, 8))
    assert cached.run(1, *range(8), NO_EXPERT, 0) == (slots, 8 - slots)


@pytest.mark.parametrize("kernels", ["reference", "native"])
def test_step_that_needs_no_expert_reads_none(folder, kernels):
    assert Cached(folder, 2, kernels).run(0, NO_EXPERT, NO_EXPERT) == (0, 0)


def test_failed_load_leaves_no_slot_mislabelled(folder):
    cached = Cached(folder, slots=2)
    cached.run(0, 3, 4)
    read = cached.layers[0].read
    # The gate is copied over the evicted expert's before this fails.
    cached.layers[0].read = lambda index: read(index)._replace(down=torch.zeros(3))
    with pytest.raises(RuntimeError):
        cached.run(0, 5)
    cached.layers[0].read = read
    assert cached.run(0, 3, 4) == (1, 1)
    assert cached.run(0, 3, 4) == (2, 0)
    assert cached.run(0, 5) == (0, 1)


def test_checkpoint_that_changes_is_never_mixed_in(folder):
    cached = Cached(folder, slots=2)
    os.utime(folder / "model.safetensors", (1, 1))
    with pytest.raises(SetupError, match="changed while in use"):
        cached.run(0, 7)


def test_checkpoint_that_changes_stops_the_worker_and_fails_no_request(folder):
    checkpoint, backend = Checkpoint.open(str(folder)), cpu_backend("reference")
    engine, _ = build_engine(
        checkpoint, backend, kv_cache_size=2**20, expert_cache=8 * EXPERT_BYTES
    )
    os.utime(folder / "model.safetensors", (1, 1))
    innocent = sequence(range(100))
    with capture_logs(), pytest.raises(SetupError, match="changed while in use"):
        finish(engine, innocent)
    assert innocent.controller.error is None


def test_missing_expert_is_found_at_start(folder):
    with edit_weights(folder) as tensors:
        del tensors["model.layers.1.mlp.experts.7.up_proj.weight"]
    with pytest.raises(SetupError, match=r"lack the tensor .*experts\.7\.up_proj"):
        load(folder, EXPERT_BYTES)


def test_size_below_one_expert_names_the_least(folder):
    with pytest.raises(SetupError, match=f"--expert-cache .* at least {EXPERT_BYTES} bytes"):
        load(folder, EXPERT_BYTES - 1)


def test_size_that_holds_all_needs_no_cache(folder):
    assert load(folder, 16 * EXPERT_BYTES).counters() == {}
    assert len(load(folder, 16 * EXPERT_BYTES - 1).counters()) == 3


def test_dense_model_says_that_the_flag_does_nothing(tmp_path):
    with capture_logs() as logs:
        assert load(tiny_checkpoint(tmp_path), EXPERT_BYTES).counters() == {}
    assert "has no experts" in logs[0]["event"]


def test_only_the_cache_counts_against_free_memory(folder, monkeypatch):
    free = 4 * Checkpoint.open(str(folder)).parameters - 12 * EXPERT_BYTES
    monkeypatch.setattr(devices, "free_memory", lambda device: free)
    assert load(folder, 4 * EXPERT_BYTES).counters()
    for size in (None, 5 * EXPERT_BYTES):
        with pytest.raises(SetupError, match="fewer experts in memory with --expert-cache"):
            load(folder, size)
