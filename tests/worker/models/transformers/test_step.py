"""Step 3.7, whose release has one stack for its experts' gates and one for their up matrices."""

import pytest
import torch
from structlog.testing import capture_logs

from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import auto_model, mean_and_spread
from tests.support.quantized import Fp8, quantized_checkpoint
from tests.worker.models.running import cpu_backend, expected_logits, our_logits, random_tokens

SEQUENCES = random_tokens(40, 3)
TEXT = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_sliding_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "sliding_window": 24,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "share_expert_dim": 32,
    "moe_router_scaling_factor": 3.0,
}
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}


class StackedFp8(Fp8):
    def takes(self, name, weight):
        return ".moe." in name and weight.ndim == 3


def tiny_step(folder, **fields):
    from transformers import AutoConfig

    config = AutoConfig.for_model("step3p7", text_config=TEXT | fields, vision_config=dict(TOWER))
    model, generator = auto_model(config).from_config(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():  # Its norms are centred, as Qwen3-Next's are.
            weight.normal_(*mean_and_spread("qwen3_next", name, weight), generator=generator)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("limits", [None, [0, 0, 1.0]], ids=["banked", "clamped"])
def test_experts_stay_in_fp8_and_give_the_logits_of_the_dequantized_weights(tmp_path, limits):
    plain, twin = tiny_step(tmp_path / "plain", swiglu_limits=limits), tmp_path / "twin"
    folder = quantized_checkpoint(plain, tmp_path / "fp8", StackedFp8([32, 32]), twin)
    assert len(Checkpoint.open(str(folder)).weights.packed) == 6
    size = None if limits else 30_000  # Four experts in FP8, and only one in float32.
    with capture_logs() as logs:
        actual = our_logits(folder, cpu_backend("native"), SEQUENCES, expert_cache=size)
    torch.testing.assert_close(actual, expected_logits(twin, SEQUENCES), atol=5e-4, rtol=0)
    assert [x["cached"] for x in logs if "cached" in x] == ([] if limits else [4])
