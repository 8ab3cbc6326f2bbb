"""The layouts of the large models' releases, against transformers on the dequantized weights."""

import pytest
import torch

from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.published import LAYOUTS, published_checkpoint
from tests.support.quantized import Fp8, quantized_checkpoint
from tests.worker.models.running import (
    cpu_backend,
    edit_weights,
    expected_logits,
    our_logits,
    random_tokens,
)

SEQUENCES = random_tokens(21)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_release_gives_the_logits_of_its_dequantized_weights(plain, tmp_path, layout):
    folder = published_checkpoint(plain("qwen3_5_moe"), tmp_path / "a", layout, tmp_path / "twin")
    assert Checkpoint.open(str(folder)).weights.packed
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    expected = expected_logits(tmp_path / "twin", SEQUENCES)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


def test_drafting_layer_may_keep_the_fp8_blocks_of_the_release_that_was_converted(plain, tmp_path):
    folder = published_checkpoint(plain("llama"), tmp_path / "a", "nvfp4", tmp_path / "twin")
    expected = our_logits(folder, cpu_backend("native"), SEQUENCES)
    with edit_weights(folder) as tensors:
        name = "model.layers.1.mlp.up_proj.weight"
        tensors[name] = torch.zeros(256, 256).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(2, 2)
    overrides = {"num_nextn_predict_layers": 1}
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES, overrides=overrides)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_keys_and_values_may_have_been_rounded_side_by_side(tmp_path):
    """MiMo-V2-Flash at a quarter of its sizes, where a head's keys end halfway through a block."""
    sizes = {"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 2, "sliding_window": 9}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    plain, twin = tiny_checkpoint(tmp_path / "plain", "mimo_v2_flash", **sizes), tmp_path / "twin"
    folder = quantized_checkpoint(plain, tmp_path / "packed", Fp8([32, 32]), twin)
    keys, values = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "kv")
    with edit_weights(folder) as packed, edit_weights(twin) as unpacked:
        heads = torch.cat([unpacked[x].view(2, -1, 64) for x in (keys, values)], dim=1)
        heads[:, 64:] *= 3  # So that a neighbouring block's scale would be far off.
        padded = torch.nn.functional.pad(heads, (0, 0, 0, 16)).flatten(0, 1)
        parts, exact = Fp8([32, 32]).pack("w.weight", padded)
        for name, rows, blocks in ((keys, slice(48), slice(2)), (values, slice(48, 80), [2])):
            packed[name] = parts["w.weight"].view(2, 96, 64)[:, rows].flatten(0, 1)
            unpacked[name] = exact.view(2, 96, 64)[:, rows].flatten(0, 1)
            scales = parts["w.weight_scale_inv"].view(2, 3, 2)
            packed[f"{name}_scale_inv"] = scales[:, blocks].flatten(0, 1)
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES)
    torch.testing.assert_close(actual, expected_logits(twin, SEQUENCES), atol=5e-4, rtol=0)
