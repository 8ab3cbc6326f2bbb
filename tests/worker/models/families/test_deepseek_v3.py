"""The families of latent attention, against transformers."""

import functools
import shutil

import pytest
import torch

from tailrace.kernels.interface.state import LatentKV
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Chat, ImageRef, Message
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.models.config.parallel import config_share
from tailrace.worker.models.families.deepseek_v3 import DeepseekV3Config
from tailrace.worker.models.loader import memory_need
from tailrace.worker.models.paged import footprint_of
from tailrace.worker.models.weights.reader import MatrixReader
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import published_checkpoint
from tests.support.quantized import quantized_checkpoint
from tests.worker import support as worker
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import (
    adapted_logits,
    cpu_backend,
    edit_config,
    edit_weights,
    expected_logits,
    our_logits,
)

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
FULL_SIZE = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
FULL_SIZE |= {"num_hidden_layers": 61, "num_attention_heads": 128}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.1}),
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7}}),
        ("deepseek_v3", {"rope_parameters": YARN, "q_lora_rank": None, "attention_bias": True}),
        ("glm4_moe_lite", {"q_lora_rank": 24, "mlp_layer_types": ["sparse", "dense"]}),
    ],
)
def test_variant_equals_transformers(tmp_path, family, config):
    expected = expected_logits(tiny_checkpoint(tmp_path, family, **config), SEQUENCES)
    for kernels in ("reference", "native"):
        assert_same(our_logits(tmp_path, cpu_backend(kernels), SEQUENCES), expected)


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("kernels", ["reference", "native"])
def test_a_token_takes_the_bytes_of_its_latent_and_its_rope_key(kernels, ranks):
    backend = cpu_backend(kernels, torch.bfloat16)
    state = config_share(DeepseekV3Config.parse(FULL_SIZE), ranks).state
    assert footprint_of(state, backend).page == backend.page_size * 61 * (512 + 64) * 2
    odd = backend.allocate(LatentKV(3, 21, 6, 1.0), 5)
    assert (odd.data.nbytes, odd.scales) == (5 * backend.page_size * 27 * 2, None)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", "fp8-blocks"),
        ("deepseek_v3", "nvfp4"),
        ("kimi_k25", "int4-experts"),
        ("kimi_k25", "nvfp4-experts"),
        ("glm4_moe_lite", "fp8-blocks"),
    ],
)
def test_release_equals_its_dequantized_weights(plain, tmp_path, family, layout):
    folder = published_checkpoint(plain(family), tmp_path / "a", layout, tmp_path / "twin")
    packed = Checkpoint.open(str(folder)).weights.packed
    assert any("kv_b_proj" in x for x in packed) == (not layout.endswith("experts"))
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(tmp_path / "twin", SEQUENCES))


@pytest.mark.parametrize("form", ["w4a16", "w4a16-asymmetric"])
def test_the_heads_matrices_may_be_four_bit_integers(plain, tmp_path, form):
    folder = quantized_checkpoint(plain("deepseek_v3"), tmp_path / "a", form, tmp_path / "twin")
    assert any("kv_b_proj" in x for x in Checkpoint.open(str(folder)).weights.packed)
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(tmp_path / "twin", SEQUENCES))


@pytest.mark.parametrize("layout", [None, "fp8-blocks"])
def test_the_heads_matrices_are_sized_unpacked(plain, tmp_path, layout):
    folder, name = plain("deepseek_v3"), "model.layers.0.self_attn.kv_b_proj.weight"
    if layout:
        folder = published_checkpoint(folder, tmp_path / "a", layout, None)
    checkpoint = Checkpoint.open(str(folder))
    matrices = MatrixReader(checkpoint.weights, cpu_backend("reference"), "int8")
    whole, count = memory_need(checkpoint, matrices, None).size, checkpoint.counts[name]
    del checkpoint.weights.stored[name]
    assert whole - memory_need(checkpoint, matrices, None).size == count * torch.float32.itemsize


def test_kimi_k2_and_a_layer_that_drafts_change_nothing(plain, tmp_path):
    folder = shutil.copytree(plain("deepseek_v3"), tmp_path / "kimi")
    with edit_config(folder) as fields, edit_weights(folder) as tensors:
        fields |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 1}
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(64, 128)
    assert isinstance(Checkpoint.open(str(folder)), NativeCheckpoint)
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_same(actual, expected_logits(plain("deepseek_v3"), SEQUENCES))


def test_kimi_k25_under_its_publishers_names_serves_text_and_refuses_images(tmp_path, reciter):
    folder = tiny_checkpoint(tmp_path, "kimi_k25", tokenizer=reciter)
    with edit_config(folder) as fields, edit_weights(folder) as tensors:
        fields["architectures"] = ["KimiK25ForConditionalGeneration"]
        fields["text_config"]["model_type"] = "kimi_k2"
        for name in [x for x in tensors if x.startswith("language_model.model.blocks.")]:
            tensors[name.replace(".blocks.", ".layers.")] = tensors.pop(name)
        assert "language_model.model.layers.0.self_attn.kv_b_proj.weight" in tensors
    bench = worker.Bench(folder)
    assert len(bench.run(worker.chat("Hello"), max_tokens=3, ignore_eos=True).tokens()) == 3
    image = ImageRef("hash", "messages[0]")
    failure = bench.prepare(worker.task(Chat((Message("user", "What is it?", images=(image,)),))))
    assert (failure.status, "the model takes text only" in failure.message) == (400, True)


def test_quantize_and_an_expert_cache_apply(plain):
    folder, backend = plain("deepseek_v3"), cpu_backend("native")
    rounded = our_logits(folder, backend, SEQUENCES, quantize="int8")
    exact = torch.cat(expected_logits(folder, SEQUENCES))
    assert 1e-3 < (torch.cat(rounded) - exact).abs().median() / exact.std() < 0.1
    cached = our_logits(folder, backend, SEQUENCES, quantize="int8", expert_cache=30_000)
    torch.testing.assert_close(cached, rounded, atol=0, rtol=0)


def test_an_eight_bit_cache_is_refused_with_the_cause(tmp_path, reciter):
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", tokenizer=reciter)
    with pytest.raises(SetupError, match="compressed latents"):
        worker.Bench(folder, kv_cache_dtype="int8")


def test_an_adapter_of_the_heads_matrices_is_refused(plain, tmp_path):
    adapter = save_adapter(plain("deepseek_v3"), tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(SetupError, match=r"It adapts \S+kv_b_proj"):
        adapted_logits(plain("deepseek_v3"), cpu_backend("native"), [adapter], SEQUENCES[:1])
