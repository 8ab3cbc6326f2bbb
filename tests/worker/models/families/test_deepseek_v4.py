"""DeepSeek V4 with its real strides, from the layouts in which it is published."""

import functools
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tailrace.kernels.interface.packed import quantize_matrix
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.build import build_engine
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.families.deepseek_v4 import DeepseekV4Config
from tailrace.worker.models.loader import load_model, memory_need
from tailrace.worker.models.paged import footprint_of
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.utils import devices
from tests.support.checkpoints import auto_model
from tests.support.deepseek_v4 import RELEASES, UNPACKED, plain_checkpoint, released
from tests.worker.engine.support import Bench, finish, open_model, sequence
from tests.worker.models.running import (
    cpu_backend,
    edit_weights,
    expected_logits,
    our_logits,
    random_tokens,
)

SEQUENCES = random_tokens(270, 131)
CHUNKS = (126, 1, 1, 1, 7, 61)
FLASH = {
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return plain_checkpoint(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def release(plain, tmp_path_factory):
    @functools.cache
    def write(name):
        root = tmp_path_factory.mktemp(name)
        return released(plain, root / "packed", name, root / "twin"), root / "twin"

    return write


def logits(folder, kernels="native", **options):
    return our_logits(folder, cpu_backend(kernels), SEQUENCES, CHUNKS, **options)


@pytest.mark.parametrize("name", RELEASES)
def test_release_equals_transformers_on_its_dequantized_weights(release, name):
    folder, twin = release(name)
    packed = Checkpoint.open(str(folder)).weights.packed
    codes = {(".experts." in name, matrix.packing.codes) for name, matrix in packed.items()}
    assert codes == {(False, "fp8"), (True, "fp8" if name == "sgl" else "fp4")}
    expected = expected_logits(twin, SEQUENCES)
    for kernels in ("reference", "native"):
        assert_close(logits(folder, kernels), expected, atol=1e-3, rtol=0)


def test_tensors_may_have_the_names_of_transformers_modules(plain, tmp_path):
    shutil.copy(plain / "config.json", tmp_path)
    save_file(auto_model(None).from_pretrained(plain).state_dict(), tmp_path / "model.safetensors")
    assert_close(logits(tmp_path), logits(plain), atol=0, rtol=0)


def first_change(ours, others):
    return int((ours[0] != others[0]).any(dim=1).nonzero()[0])


def test_indexer_drops_entries_once_there_are_more_than_it_takes(plain):
    taken = Checkpoint.open(str(plain)).config.index_topk
    every_entry = logits(plain, overrides={"index_topk": 128})
    assert first_change(logits(plain), every_entry) == 4 * (taken + 1) - 1


@pytest.mark.parametrize(("layer", "stride"), [(1, 4), (2, 128)])
def test_entry_counts_from_the_last_token_of_its_run(plain, tmp_path, layer, stride):
    with edit_weights(shutil.copytree(plain, tmp_path, dirs_exist_ok=True)) as tensors:
        tensors[f"model.layers.{layer}.attn.compressor.wkv.weight"].neg_()
    assert first_change(logits(plain), logits(tmp_path)) == stride - 1


def test_prefix_is_restored_in_the_middle_of_a_run_or_else_recomputed(plain):
    bench, prompt = Bench(plain, "native"), SEQUENCES[0][:200]
    fork = prompt[:100] + SEQUENCES[1][:40]
    alone = [finish(bench.engine(), sequence(tokens, 8)) for tokens in (prompt, fork)]
    engine, cached = bench.engine(), []
    for index in (0, 0, 1):
        request = sequence((prompt, fork)[index], 8)
        assert finish(engine, request) == alone[index]
        cached.append(request.cached)
    assert cached == [
        0,
        192,
        0,
    ]  # No step ended where the fork leaves, so no slot holds that state.
    finish(engine, again := sequence([*prompt[:100], 0], 1))
    assert again.cached == 96


def test_expert_cache_serves_a_release_whose_experts_do_not_fit(release, monkeypatch):
    folder, _ = release("deepseek")
    checkpoint, backend = open_model(folder, "native")
    expected = finish(build_engine(checkpoint, backend)[0], sequence(SEQUENCES[1], 8))
    size = 4 * 3 * 64 * 32 * 17 // 32  # Four of its 24 experts.
    room = memory_need(checkpoint, MatrixReader(checkpoint.weights, backend), size).size
    monkeypatch.setattr(devices, "free_memory", lambda device: room)
    with pytest.raises(SetupError, match="fewer experts in memory with --expert-cache"):
        build_engine(checkpoint, backend)
    engine, _ = build_engine(checkpoint, backend, expert_cache=size)
    assert finish(engine, sequence(SEQUENCES[1], 8)) == expected
    assert engine.model.counters()["expert_cache_misses"] > 24


def test_quantize_rounds_what_the_publisher_rounds(plain, tmp_path):
    with edit_weights(shutil.copytree(plain, tmp_path, dirs_exist_ok=True)) as tensors:
        for name, x in tensors.items():
            if x.ndim == 2 and name.endswith(".weight") and not re.search(UNPACKED, name):
                tensors[name] = quantize_matrix(x, "int8").unpack()
    assert_close(logits(plain, "reference", quantize="int8"), logits(tmp_path), atol=1e-3, rtol=0)


def test_cache_of_the_real_model_is_compressed():
    backend = cpu_backend("native", torch.bfloat16)
    footprint = footprint_of(DeepseekV4Config.parse(FLASH).state, backend)
    # A page has room for one entry even where the stride is longer than the page.
    assert footprint.page == 2 * (21 * 4 * (512 + 128) + 20 * 512)
    assert (footprint.window, footprint.window_page) == (128, 2 * 43 * 16 * 512)
    assert footprint.slot == 4 * 3 * (21 * 2 * (512 + 128) + 20 * 512)


@pytest.mark.parametrize(
    ("fields", "factor"),
    [({}, 1.5), ({"n_routed_experts": 384}, 2.5), ({"routed_scaling_factor": 2.0}, 2.0)],
)
def test_scaling_that_a_config_omits_is_that_of_the_models_size(fields, factor):
    assert DeepseekV4Config.parse(FLASH | fields).routed_scaling_factor == factor


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"compress_ratios": [0, 4]}, "compress_ratios must name all 43"),
        ({"compress_ratios": [8] * 43}, "compress_ratios"),
        ({"compress_rates": {"heavily_compressed_attention": 24}}, "powers of two"),
        ({"mlp_layer_types": ["moe"]}, "mlp_layer_types must name all 43"),
        ({"o_groups": 7}, r"o_groups \(7\) must divide"),
        ({"index_head_dim": 32}, "room for the 64 elements"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
    ],
)
def test_config_that_cannot_run_is_refused_with_the_cause(fields, cause):
    with pytest.raises(SetupError, match=cause):
        DeepseekV4Config.parse(FLASH | fields)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda table: table + 1, "has values outside 0 to 7"),
        (lambda table: table[:-1], r"is I64 \[255, 2\], where the config implies integers"),
        (torch.Tensor.float, "is F32"),
    ],
)
def test_table_of_experts_is_checked(plain, tmp_path, spoil, cause):
    with edit_weights(shutil.copytree(plain, tmp_path, dirs_exist_ok=True)) as tensors:
        name = "model.layers.0.ffn.gate.tid2eid"
        tensors[name] = spoil(tensors[name])
    with pytest.raises(SetupError, match=f"tid2eid {cause}"):
        load_model(Checkpoint.open(str(tmp_path)), cpu_backend("reference"), 16)
